"""read_checkpoint, on layouts that are built here as their writers' source describes them."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import paddle_custom_ops as pco
from paddle_custom_ops.quantization import read_checkpoint
from support import assert_same_bits, bfloat16

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def opened(folder, tensors, scheme=FP8, **config):
    stored = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme, **config}))
    return read_checkpoint(folder)


def draw(rng, bits, shape, block, scales_dtype=np.float32):
    """Codes and scales as they are stored, and the values that they stand for."""
    if bits == 8:
        codes = numbers = rng.standard_normal(shape).astype(E4M3)
    else:
        nibbles = rng.integers(0, 16, shape, np.uint8)
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).view(np.int8)
        numbers = nibbles.view(ml_dtypes.float4_e2m1fn)
    rows, columns = (np.arange(size) // step for size, step in zip(shape[-2:], block))
    scales = rng.uniform(0.01, 9, (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    scales = scales.astype(E8M0 if scales_dtype is np.uint8 else scales_dtype)
    values = numbers.astype(np.float32) * scales.astype(np.float32)[..., rows, :][..., columns]
    return codes, scales.view(scales_dtype), values


def check(q, format, values):
    assert q.format == format
    assert_same_bits(pco.dequantize(q, "float32"), values)


@pytest.mark.parametrize("scales_dtype", [E8M0, np.uint8, np.float32])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("suffix", ["scale", "weight_scale_inv"])
def test_deepseek_v4(device, rng, tmp_path, suffix, bits, scales_dtype):
    block = (128, 128) if bits == 8 else (1, 32)
    codes, scales, values = draw(rng, bits, (130, 288), block, scales_dtype)
    norm = np.ones(3, np.float32)
    tensors = {"w1.weight": codes, f"w1.{suffix}": scales, "norm.weight": norm, "norm.scale": norm}
    checkpoint = opened(tmp_path, tensors, {**FP8, "scale_fmt": "ue8m0"})
    assert list(checkpoint) == ["norm.scale", "norm.weight", "w1.weight"]
    fp4 = "fp4_e2m1" if scales_dtype is np.float32 else "mxfp4"
    check(checkpoint["w1.weight"], "fp8_e4m3" if bits == 8 else fp4, values)


# In the first two, one of the matrices is square.
SIZES = pytest.mark.parametrize(("hidden", "width"), [(256, 128), (256, 256), (384, 128)])


def experts(rng, bits, hidden, width, block, scales_dtype=np.float32):
    shapes = {"gate_up_proj": (2, 2 * width, hidden), "down_proj": (2, hidden, width)}
    return {f"experts.{n}": draw(rng, bits, s, block, scales_dtype) for n, s in shapes.items()}


@SIZES
@pytest.mark.parametrize("scales_dtype", [E8M0, np.uint8, np.float32])
def test_transformers_stacked_fp4_experts(device, rng, tmp_path, hidden, width, scales_dtype):
    stacks, tensors = experts(rng, 4, hidden, width, (1, 32), scales_dtype), {}
    for name, (codes, scales, _) in stacks.items():
        tensors |= {name: codes, f"{name}_scale_inv": scales}
    checkpoint = opened(tmp_path, tensors, {**FP8, "expert_dtype": "fp4"})
    assert checkpoint.keys() == stacks.keys()
    for name, (*_, values) in stacks.items():
        check(checkpoint[name], "fp4_e2m1" if scales_dtype is np.float32 else "mxfp4", values)


@SIZES
@pytest.mark.parametrize("axes", [(0, 2, 1), (0, 1, 2)], ids=["published", "saved again"])
def test_qwen3_vls_experts_in_either_order(device, rng, tmp_path, hidden, width, axes):
    stacks, tensors = experts(rng, 8, hidden, width, (128, 128)), {}
    for name, (codes, scales, _) in stacks.items():
        tensors |= {name: codes.transpose(axes), f"{name}_scale_inv": scales.transpose(axes)}
    checkpoint = opened(tmp_path, tensors, model_type="qwen3_vl_moe")
    for name, (*_, values) in stacks.items():
        check(checkpoint[name], "fp8_e4m3", values)


@pytest.mark.parametrize(("model", "axes"), [("qwen3_vl_moe", (0, 2, 1)), ("qwen3_moe", (0, 1, 2))])
def test_a_lone_stack_has_the_order_of_its_model(rng, tmp_path, model, axes):
    codes, scales, values = draw(rng, 8, (2, 256, 256), (128, 128))
    tensors = {"down_proj": codes.transpose(axes), "down_proj_scale_inv": scales.transpose(axes)}
    check(opened(tmp_path, tensors, model_type=model)["down_proj"], "fp8_e4m3", values)


@SIZES
def test_fbgemms_experts_have_a_row_and_a_column_of_scales(device, rng, tmp_path, hidden, width):
    stacks, tensors = experts(rng, 8, hidden, width, (1, 1000)), {}
    for name, (codes, scales, _) in stacks.items():
        scales = scales.swapaxes(1, 2) if "gate_up" in name else scales
        tensors |= {name: codes.swapaxes(1, 2), f"{name}_scale": scales}
    checkpoint = opened(tmp_path, tensors, {"quant_method": "fbgemm_fp8"})
    for name, (*_, values) in stacks.items():
        check(checkpoint[name], "fp8_e4m3", values)


@pytest.mark.parametrize("block", [(200, 200), (64, 32)], ids=["one scale", "blocks"])
def test_mistrals_own_files(device, rng, tmp_path, block):
    codes, scales, values = draw(rng, 8, (130, 96), block, bfloat16)
    tensors = {"wq.weight": codes, "wq.qscale_weight": scales, "wq.qscale_act": scales[0]}
    save_file(tensors, tmp_path / "consolidated.safetensors")
    scheme = {"qformat_weight": "fp8_e4m3", "block_size_out": 64, "block_size_in": 32}
    (tmp_path / "params.json").write_text(json.dumps({"quantization": scheme}))
    checkpoint = read_checkpoint(tmp_path)
    assert list(checkpoint) == ["wq.qscale_act", "wq.weight"]
    check(checkpoint["wq.weight"], "fp8_e4m3", values)


def groups(block):
    return {"config_groups": {"group_0": {"weights": {"type": "FLOAT", "block_structure": block}}}}


SPELLINGS = {
    "a block as text": {"quant_method": "compressed-tensors", **groups("128x128")},
    "an underscore": {"quant_method": "compressed_tensors", **groups([128, 128])},
    "nested": {"quant_method": "sparseml", "quantization_config": groups("128x128")},
    "a preset": {"quant_method": "compressed-tensors", "config_groups": {"FP8_BLOCK": ["Linear"]}},
    "capitals": {"quant_method": "FP8"},
    "FP8_PB": {"quant_method": "modelopt", "quant_algo": "FP8_PB"},
    "fp8_pb_wo": {"quant_method": "modelopt_fp8", "quant_algo": "fp8_pb_wo"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_fp8_blocks(rng, tmp_path, spelling):
    codes, scales, values = draw(rng, 8, (130, 260), (128, 128))
    tensors = {"a.weight": codes, "a.weight_scale": scales}
    check(opened(tmp_path, tensors, SPELLINGS[spelling])["a.weight"], "fp8_e4m3", values)
