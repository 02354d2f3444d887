"""Writes the tiny checkpoints of this folder with the libraries that write the published ones.

Each also gets `values.safetensors`: its quantized weights, as that library dequantizes them.

    pip install torch==2.13.0 transformers==5.27.1 accelerate compressed-tensors==0.21.0 \
        nvidia-modelopt==0.49.0 amd-quark==0.13
    python tests/quantization/checkpoints/make.py [name ...]
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import modelopt.torch.quantization as mtq
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from quark.torch import (
    LLMTemplate,
    ModelQuantizer,
    export_safetensors,
    import_model_from_safetensors,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

HERE = Path(__file__).parent
TINY = {
    "vocab_size": 3,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 2,
    "tie_word_embeddings": True,
}


def llama(dtype=torch.bfloat16):
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=6, architectures=["LlamaForCausalLM"], **TINY
    )
    model = transformers.LlamaForCausalLM(config).to(dtype).requires_grad_(False)
    for weight in model.parameters():  # So that neighbouring groups get different scales.
        weight.copy_(torch.randn(weight.shape) * torch.randn(weight.shape).exp())
    return model


def tiny_gpt_oss():
    config = transformers.GptOssConfig(
        hidden_size=32,
        intermediate_size=32,
        num_local_experts=2,
        num_experts_per_tok=2,
        architectures=["GptOssForCausalLM"],
        **TINY,
    )
    return transformers.GptOssForCausalLM(config).to(torch.bfloat16).requires_grad_(False)


def calibrate(layer, args):
    """Set the scales of a layer for compressed-tensors, from each group's largest magnitude."""
    size = layer.weight.abs()[None].float()
    height, width = layer.weight.shape
    block = args.block_structure or [
        height if args.strategy == "tensor" else 1,
        args.group_size or width,
    ]
    amax = torch.nn.functional.max_pool2d(size, block, ceil_mode=True)[0].to(layer.weight.dtype)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(generate_gparam(-amax.max(), amax.max()))
    scale, _ = calculate_qparams(-amax, amax, args, global_scale)
    layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))


def compressed_tensors(folder, groups, dtype=torch.bfloat16, shard_size="1GB", **options):
    """`groups` maps the end of a layer's name to a preset, or to the arguments of FP8 weights."""
    model, schemes = llama(dtype), {}
    for name, scheme in groups.items():
        targets = [f"re:.*{name}$"]
        schemes[name] = (
            ct.preset_name_to_scheme(scheme, targets)
            if isinstance(scheme, str)
            else ct.QuantizationScheme(targets=targets, weights={"type": "float", **scheme})
        )
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=schemes, **options))
    for name, value in model.named_parameters():
        if name.endswith("_scale"):
            value.fill_(0.5)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        calibrate(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight for name, layer in layers.items()}


def modelopt(folder, preset):
    model = llama()
    only_mlp = [
        {"quantizer_name": pattern, "enable": False} for pattern in ("*self_attn*", "*down_proj*")
    ]
    config = {**preset, "quant_cfg": [*preset["quant_cfg"], *only_mlp]}
    mtq.quantize(model, config, lambda model: model(torch.arange(3)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, values = load_file(folder / "model.safetensors"), {}
    for name in ("model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"):
        scales = {"scale": stored[f"{name}_scale"]}
        kind = FP8QTensor
        if f"{name}_scale_2" in stored:
            kind = NVFP4QTensor
            scales.update(double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16})
        values[name] = kind(torch.Size([6, 64]), torch.float32, stored[name]).dequantize(**scales)
    return values


def modelopt_stacked(folder, preset):
    """gpt-oss, whose experts it stores as [experts, inputs, outputs]."""
    model = tiny_gpt_oss()
    only_experts = [{"quantizer_name": name, "enable": False} for name in ("*attn*", "*router*")]
    config = {**preset, "quant_cfg": [*preset["quant_cfg"], *only_experts]}
    mtq.quantize(model, config, lambda model: model(torch.arange(3)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, values = load_file(folder / "model.safetensors"), {}
    for role in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{role}"
        codes, scale = stored[name].mT.contiguous(), stored[f"{name}_weight_scale"]
        kind, scales = FP8QTensor, {"scale": scale}
        if codes.dtype == torch.uint8:
            kind, outer = NVFP4QTensor, stored[f"{name}_weight_scale_2"]
            scales = {
                "scale": scale.mT.contiguous(),
                "double_scale": outer,
                "block_sizes": {-1: 16},
            }
        values[name] = kind(torch.Size([*codes.shape[:2], 32]), torch.float32, codes).dequantize(
            **scales
        )
    return values


def quark(folder, scheme):
    model = llama()
    skipped = ["*self_attn*", "*down_proj", "*gate_proj", "lm_head"]
    config = LLMTemplate.get("llama").get_config(scheme, exclude_layers=skipped)
    quantizer = ModelQuantizer(config)
    batches = torch.utils.data.DataLoader(torch.arange(3)[None])
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, batches)), folder)
    layer = import_model_from_safetensors(llama(), folder).model.layers[0].mlp.up_proj
    return {"model.layers.0.mlp.up_proj.weight": layer._get_qweight(layer.weight).bfloat16()}


def reopened(folder, model, quantized, config):
    """Save `model` with these tensors in it, and let transformers load and dequantize that."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {
        k: v for k, v in tensors.items() if f"{k}_blocks" not in quantized
    } | quantized  # gpt-oss stores its codes under a new name.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = config.to_dict()
    model.config.save_pretrained(folder)
    config.dequantize = True
    return type(model).from_pretrained(folder, quantization_config=config, dtype=model.dtype)


def fp8_blocks(folder):
    """As DeepSeek and Qwen publish it, with smaller blocks."""
    model = llama(torch.float32)
    config = transformers.FineGrainedFP8Config(weight_block_size=(2, 16))
    weights = {k: v for k, v in model.state_dict().items() if "gate_proj" in k or "up_proj" in k}
    quantized = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)
    state = reopened(folder, model, quantized, config).state_dict()
    return {name: state[name] for name in weights}


def gpt_oss(folder):
    """Random codes, as transformers quantizes to this layout only on a GPU."""
    model = tiny_gpt_oss()
    prefix, quantized = "model.layers.0.mlp.experts.", {}
    for name, height in (("gate_up_proj", 64), ("down_proj", 32)):
        model.get_parameter(f"{prefix}{name}_bias").normal_()
        quantized[f"{prefix}{name}_blocks"] = torch.randint(256, (2, height, 1, 16)).byte()
        quantized[f"{prefix}{name}_scales"] = torch.randint(123, 127, (2, height, 1)).byte()
    mlp = reopened(folder, model, quantized, transformers.Mxfp4Config()).model.layers[0].mlp
    values = {
        prefix + name: getattr(mlp.experts, name).mT for name in ("gate_up_proj", "down_proj")
    }
    x = torch.randn(1, 3, 32)
    save_file({"x": x[0], "y": mlp.float()(x)[0][0].detach()}, folder / "mlp.safetensors")
    return values


FP8_SCALES = {
    "q_proj": "FP8",
    "k_proj": "FP8_DYNAMIC",
    "gate_proj": {"strategy": "block", "block_structure": [4, 48]},
    "v_proj": {"strategy": "group", "group_size": 16},
}
KV_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor"}
CHECKPOINTS = {
    "compressed-tensors-fp8": lambda folder: compressed_tensors(
        folder, FP8_SCALES, shard_size=2000, kv_cache_scheme=KV_CACHE
    ),
    "compressed-tensors-mxfp4": lambda folder: compressed_tensors(folder, {"up_proj": "MXFP4"}),
    "compressed-tensors-nvfp4": lambda folder: compressed_tensors(folder, {"up_proj": "NVFP4"}),
    "compressed-tensors-mixed": lambda folder: compressed_tensors(
        folder, {"q_proj": "MXFP8", "k_proj": "NVFP4A16", "v_proj": "FP8_BLOCK"}
    ),
    "modelopt-nvfp4": lambda folder: modelopt(folder, mtq.NVFP4_DEFAULT_CFG),
    "modelopt-fp8": lambda folder: modelopt(folder, mtq.FP8_DEFAULT_CFG),
    "modelopt-nvfp4-stacked": lambda folder: modelopt_stacked(folder, mtq.NVFP4_DEFAULT_CFG),
    "modelopt-fp8-stacked": lambda folder: modelopt_stacked(folder, mtq.FP8_DEFAULT_CFG),
    "quark-fp8": lambda folder: quark(folder, "fp8"),
    "quark-mxfp4": lambda folder: quark(folder, "mxfp4"),
    "fp8-blocks": fp8_blocks,
    "gpt-oss": gpt_oss,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        torch.manual_seed(0)
        folder = HERE / name
        shutil.rmtree(folder, ignore_errors=True)
        values = {k: v.detach().contiguous() for k, v in CHECKPOINTS[name](folder).items()}
        save_file(values, folder / "values.safetensors")
        (folder / "generation_config.json").unlink()
        for path in folder.glob("*.json"):  # On one line, they take half the space.
            path.write_text(json.dumps(json.loads(path.read_text())) + "\n")
