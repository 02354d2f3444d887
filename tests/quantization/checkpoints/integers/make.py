"""Writes this folder's tiny models with the code that packs the published ones.

Each also gets `values.safetensors`: its quantized weights as that code dequantizes them, and the
logits that transformers computes in float32 with those weights.

    pip install torch==2.13.0 transformers==5.27.1 accelerate compressed-tensors==0.21.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
    python tests/quantization/checkpoints/integers/make.py
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
IDS = [3, 1, 0, 7, 7, 2]
GROUP = 16


def imported(name):
    """Without its packages' `__init__`, which need an older transformers."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = ".".join(parts[:count])
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def tiny(model_type, dtype, **options):
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=8,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.copy_(torch.randn(weight.shape) / 4 + ("norm" in name))
    return model


def grid(weight, groups, bits, is_symmetric):
    """The scale and the zero point of each group, as `[outputs, groups]`."""
    columns = torch.stack([weight[:, groups == group] for group in groups.unique()], 1).float()
    low, high = columns.amin(2), columns.amax(2)
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 3)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (1 - low / scales).round()
    return scales, zeros


def gptq(weight, bits=4, reorders=False, is_symmetric=False):
    height, width = weight.shape
    groups = (torch.randperm(width) if reorders else torch.arange(width)).int() // GROUP
    kind = imported("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = kind(bits, GROUP, width, height, True)
    linear = torch.nn.Linear(width, height, False)
    linear.weight.data = weight
    layer.pack(linear, *grid(weight, groups, bits, is_symmetric), groups)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.scales = layer.scales.float()
    return tensors, layer(torch.eye(width)).T


def awq(weight):
    height, width = weight.shape
    scales, zeros = (t.T.contiguous() for t in grid(weight, torch.arange(width) // GROUP, 4, False))
    linear = torch.nn.Linear(width, height, False)
    linear.weight.data = weight
    module = imported("awq.modules.linear.gemm")
    layer = module.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales, zeros=zeros)
    values = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    return layer.state_dict(), values.T


def packed_by(folder, model, pack, scheme):
    model.save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, values[name] = pack(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: t for key, t in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if "quant_method" in scheme:
        model.config.quantization_config = scheme
        model.config.save_pretrained(folder)
    else:
        (folder / "quantize_config.json").write_text(json.dumps(scheme))
    return values


def compressed_tensors(folder, model, groups):
    schemes = {
        name: ct.QuantizationScheme(targets=[f"re:.*{name}$"], **scheme)
        for name, scheme in groups.items()
    }
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=schemes))
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        args = layer.quantization_scheme.weights
        grouped = layer.weight.reshape(*layer.weight_scale.reshape(-1, 1, 1).shape[:2], -1)
        scale, zero = calculate_qparams(grouped.amin(2), grouped.amax(2), args)
        layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
        layer.weight_zero_point.copy_(zero.reshape(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for layer in layers.values():  # So that the values are not rounded.
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight for name, layer in layers.items()}


def logits(folder, values):
    tensors = load_file(folder / "model.safetensors")
    layers = tuple(name.removesuffix("weight") for name in values)
    tensors = {name: t for name, t in tensors.items() if not name.startswith(layers)} | values
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as floats:
        save_file(tensors, Path(floats, "model.safetensors"), {"format": "pt"})
        Path(floats, "config.json").write_text(json.dumps(config))
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            floats, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model(torch.tensor([IDS])).logits[0].detach()


def weights(bits, strategy="group", **options):
    size = {"group_size": GROUP} if strategy == "group" else {}
    return {"weights": {"num_bits": bits, "strategy": strategy, **size, **options}}


MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
W8A8 = {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
CHECKPOINTS = {
    "gptq-moe": lambda folder: packed_by(
        folder,
        tiny("qwen3_moe", torch.float16, **MOE),
        lambda weight: gptq(weight, reorders=True),
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True},
    ),
    "gptq-8": lambda folder: packed_by(
        folder,
        tiny("llama", torch.float16),
        lambda weight: gptq(weight, 8, is_symmetric=True),
        {"bits": 8, "group_size": GROUP, "sym": True, "desc_act": True},
    ),
    "awq": lambda folder: packed_by(
        folder,
        tiny("llama", torch.float16),
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    ),
    "compressed-tensors": lambda folder: compressed_tensors(
        folder,
        tiny("llama", torch.bfloat16),
        {
            "q_proj": weights(4),
            "k_proj": weights(4, symmetric=False),
            "v_proj": weights(8, "channel"),
            "o_proj": weights(8, symmetric=False),
            "gate_proj": weights(8, "channel") | W8A8,
            "up_proj": weights(8, "tensor", symmetric=False) | W8A8,
            "down_proj": weights(4, "channel", symmetric=False),
        },
    ),
}

if __name__ == "__main__":
    for name, write in CHECKPOINTS.items():
        torch.manual_seed(0)
        folder = HERE / name
        shutil.rmtree(folder, ignore_errors=True)
        values = {k: v.detach().float().contiguous() for k, v in write(folder).items()}
        save_file(values | {"logits": logits(folder, values)}, folder / "values.safetensors")
        (folder / "generation_config.json").unlink()
        for path in folder.glob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_text())) + "\n")
