"""The quantization schemes, the quantized tensor, its ops, and the layers that hold one."""
