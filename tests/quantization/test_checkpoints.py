"""read_checkpoint, on what other libraries wrote and on folders made by hand."""

import itertools
import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import paddle_custom_ops as pco
from paddle_custom_ops.quantization import read_checkpoint
from support import assert_same_bits, bfloat16, manual, numpy, programs, random_bits, tensor

FIXTURES = Path(__file__).parent / "checkpoints"
INDEX = "model.safetensors.index.json"
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

# The format and the group size of each quantized weight.
PUBLISHED = {
    "compressed-tensors-fp8": {
        "q_proj": ("fp8_e4m3", 64),
        "k_proj": ("fp8_e4m3", 64),
        "v_proj": ("fp8_e4m3", 16),
        "gate_proj": ("fp8_e4m3", (4, 48)),
    },
    "compressed-tensors-mxfp4": {"up_proj": ("mxfp4", 32)},
    "compressed-tensors-nvfp4": {"up_proj": ("nvfp4", 16)},
    "compressed-tensors-mixed": {
        "q_proj": ("mxfp8", 32),
        "k_proj": ("nvfp4", 16),
        "v_proj": ("fp8_e4m3", 64),
    },
    "modelopt-nvfp4": {"gate_proj": ("nvfp4", 16), "up_proj": ("nvfp4", 16)},
    "modelopt-fp8": {"gate_proj": ("fp8_e4m3", 64), "up_proj": ("fp8_e4m3", 64)},
    "modelopt-nvfp4-stacked": {"gate_up_proj": ("nvfp4", 16), "down_proj": ("nvfp4", 16)},
    "modelopt-fp8-stacked": {"gate_up_proj": ("fp8_e4m3", 32), "down_proj": ("fp8_e4m3", 32)},
    "quark-fp8": {"up_proj": ("fp8_e4m3", 64)},
    "quark-mxfp4": {"up_proj": ("mxfp4", 32)},
    "fp8-blocks": {"gate_proj": ("fp8_e4m3", (2, 16)), "up_proj": ("fp8_e4m3", (2, 16))},
    "gpt-oss": {"gate_up_proj": ("mxfp4", 32), "down_proj": ("mxfp4", 32)},
}


def write(folder, tensors, scheme=None):
    save_file(tensors, folder / "model.safetensors")
    if scheme is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return folder


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def groups(*weights):
    numbered = {f"group_{i}": {"weights": {"type": "float", **w}} for i, w in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered}


def stored_bytes(folder):
    files = [deserialize(path.read_bytes()) for path in folder.glob("model*.safetensors")]
    return {name: bytes(entry["data"]) for file in files for name, entry in file}


def values_of(folder, name="a.weight"):
    return numpy(pco.dequantize(read_checkpoint(folder)[name], "float32"))


def ones(shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "compressed-tensors-fp8", tmp_path / "sharded")


def test_every_fixture_is_listed():
    assert {path.parent.name for path in FIXTURES.glob("*/config.json")} == PUBLISHED.keys()


@pytest.mark.parametrize("writer", PUBLISHED)
def test_weights_have_their_writers_values_and_codes(device, writer):
    checkpoint, stored = read_checkpoint(FIXTURES / writer), stored_bytes(FIXTURES / writer)
    weights = {k: v for k, v in checkpoint.items() if isinstance(v, pco.QuantizedTensor)}
    expected = load_file(FIXTURES / writer / "values.safetensors")
    assert weights.keys() == expected.keys()
    for name, q in weights.items():
        layer = name.removesuffix(".weight").rpartition(".")[2]
        assert (q.format, q.group_size) == PUBLISHED[writer][layer]
        assert q.dtype == (paddle.float32 if writer == "fp8-blocks" else paddle.bfloat16)
        assert q.codes.place.is_gpu_place() == q.scales.place.is_gpu_place() == (device == "gpu")
        (codes,) = [stored[name + s] for s in ("", "_packed", "_blocks") if name + s in stored]
        as_stored = numpy(q.codes).swapaxes(1, 2) if "stacked" in writer else numpy(q.codes)
        assert as_stored.tobytes() == codes
        q = pco.QuantizedTensor.from_state_dict(q.state_dict())
        values = numpy(pco.dequantize(q, expected[name].dtype.name))
        assert np.array_equal(values, expected[name])  # Not the bits: ModelOpt turns -0 into 0.


@pytest.mark.parametrize("writer", PUBLISHED)
def test_all_other_tensors_come_as_they_are(device, writer):
    """These are the ignored layers, the norms, and the scales of activations and of the cache."""
    checkpoint, stored = read_checkpoint(FIXTURES / writer), stored_bytes(FIXTURES / writer)
    weights = load_file(FIXTURES / writer / "values.safetensors")
    kept = ("_bias", "input_scale")
    others = {n for n in stored if n.endswith(kept) or not n.startswith(tuple(weights))}
    assert checkpoint.keys() - weights.keys() == others
    for name in others:
        assert numpy(checkpoint[name]).tobytes() == stored[name]


@pytest.mark.parametrize("config", [None, {}], ids=["no config", "no scheme"])
def test_a_float_checkpoint(device, rng, tmp_path, config):
    kinds = [np.float32, np.float64, np.float16, bfloat16, np.int64, np.int32, np.int16]
    arrays = {
        f"{np.dtype(dtype).name}{shape}": random_bits(rng, shape, dtype)
        for dtype in [*kinds, np.int8, np.uint8, np.bool_]
        for shape in [(), (0, 3), (3, 5)]
    }
    checkpoint = read_checkpoint(str(write(tmp_path, arrays, config)))
    assert list(checkpoint) == sorted(arrays)
    for name, array in arrays.items():
        assert_same_bits(checkpoint[name], array)


def test_it_is_a_read_only_mapping_that_reads_at_each_look_up(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a": ones(3), "b": ones(2)}))
    checkpoint = read_checkpoint(".")
    monkeypatch.chdir(FIXTURES)
    checkpoint["a"].zero_()
    assert checkpoint["a"].tolist() == [1, 1, 1]
    with pytest.raises(TypeError):
        checkpoint["a"] = None
    with pytest.raises(KeyError):
        checkpoint["c"]
    with programs.static_program(), pytest.raises(ValueError, match="only in dygraph"):
        checkpoint["a"]
    (tmp_path / "model.safetensors").unlink()
    assert (len(checkpoint), "a" in checkpoint, checkpoint.get("c")) == (2, True, None)
    with pytest.raises(ValueError, match=r"model\.safetensors is missing"):
        checkpoint["a"]


def test_a_file_that_is_rewritten_after_opening_is_noticed(tmp_path):
    checkpoint = read_checkpoint(write(tmp_path, {"b": ones(3)}))
    write(tmp_path, {"a": 2 * ones(3), "b": ones(3)})
    with pytest.raises(ValueError, match=r"model\.safetensors has changed"):
        checkpoint["b"]


@pytest.mark.parametrize(
    ("codes", "outer", "expected"),
    [("", "_scale_2", 0.046875), ("_packed", "_global_scale", 0.0029296875)],
    ids=["ModelOpt multiplies", "compressed-tensors divides"],
)
def test_nvfp4s_outer_scale(device, tmp_path, codes, outer, expected):
    tensors = {
        f"a.weight{codes}": np.full((1, 8), 0x77, np.uint8),
        "a.weight_scale": np.array([[0x01]], np.uint8).view(E4M3),
        f"a.weight{outer}": np.array([4], np.float32),
    }
    assert values_of(write(tmp_path, tensors)).tolist() == [[expected] * 16]


def test_stacked_nvfp4_experts_have_an_outer_scale_each(device, tmp_path):
    tensors = {
        "up": np.full((2, 1, 8), 0x72, np.uint8),
        "up_scale": ones((2, 1, 1), E4M3),
        "up_scale_2": np.array([1, 3], np.float32),
    }
    assert values_of(write(tmp_path, tensors), "up").tolist() == [[[1, 6] * 8], [[3, 18] * 8]]


def test_gpt_oss_in_its_original_form(device, tmp_path):
    tensors = {
        "mlp1_weight.blocks": np.full((1, 3, 1, 16), 0x72, np.uint8),
        "mlp1_weight.scales": np.array([[[0], [134], [252]]], np.uint8),
    }
    expected = np.outer([2.0**-127, 128, 2.0**125], [1, 6] * 16)[None]
    np.testing.assert_array_equal(values_of(write(tmp_path, tensors), "mlp1_weight"), expected)


def test_a_short_last_block_has_its_own_scale(device, tmp_path):
    tensors = {"a.weight": ones((1, 130), E4M3), "a.weight_scale_inv": np.float32([[1, 2]])}
    q = read_checkpoint(write(tmp_path, tensors, FP8))["a.weight"]
    layer = pco.quantization.QuantizedLinear.from_quantized(q)
    assert numpy(layer(tensor(ones((1, 130))))).tolist() == [[132]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, E8M0])
@pytest.mark.parametrize(
    ("shape", "scales_shape", "block"),
    [
        ((130, 260), (), (130, 260)),
        ((130, 260), (1,), (130, 260)),
        ((130, 260), (130,), (1, 260)),
        ((130, 260), (130, 1), (1, 260)),
        ((130, 260), (2, 3), (128, 128)),
        ((130, 260), (2, 1, 3, 1), (128, 128)),
        ((3, 130, 260), (), (130, 260)),
        ((3, 130, 260), (3,), (130, 260)),
        ((3, 130, 260), (3, 1, 1), (130, 260)),
        ((3, 130, 260), (3, 130, 1), (1, 260)),
        ((3, 130, 260), (3, 2, 3), (128, 128)),
    ],
)
def test_each_shape_of_fp8_scales(device, rng, tmp_path, shape, scales_shape, block, dtype):
    codes = rng.standard_normal(shape).astype(E4M3)
    scales = np.asarray(rng.uniform(0.01, 100, scales_shape), np.float32).astype(dtype)
    write(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scales}, FP8)
    rows, columns = np.arange(130) // block[0], np.arange(260) // block[1]
    grid = scales.astype(np.float32).reshape(-1, rows[-1] + 1, columns[-1] + 1)
    expected = codes.astype(np.float32) * grid[:, rows][:, :, columns]
    assert_same_bits(values_of(tmp_path), expected.reshape(shape))


@pytest.mark.parametrize(
    ("codes", "suffix", "expected"),
    [
        (ones((1, 64), E4M3), "_scale_inv", [1, 1]),
        (np.full((1, 32), 0x72, np.uint8), "_scale", [1, 6]),
    ],
    ids=["transformers' MXFP8", "ModelOpt's MXFP4"],
)
def test_bytes_as_scales_are_exponents(device, tmp_path, codes, suffix, expected):
    write(tmp_path, {"a.weight": codes, f"a.weight{suffix}": np.uint8([[127, 129]])})
    assert values_of(tmp_path).tolist() == [expected * 16 + [4 * value for value in expected] * 16]


def test_zero_points_are_dropped_only_if_the_scheme_is_symmetric(tmp_path):
    tensors = {"a.weight": ones((2, 4), E4M3), "a.weight_scale": ones(1)}
    tensors |= {f"a.{name}_zero_point": np.zeros(1, E4M3) for name in ("weight", "input")}
    assert list(read_checkpoint(write(tmp_path, tensors, groups({})))) == ["a.weight"]
    with pytest.raises(ValueError, match="zero_point"):
        values_of(write(tmp_path, tensors, FP8))


def test_older_modelopt_names_its_scheme_only_in_its_own_file(tmp_path):
    folder = shutil.copytree(FIXTURES / "modelopt-nvfp4", tmp_path / "copy")
    edit(folder / "config.json", lambda config: config.pop("quantization_config"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert np.array_equal(values_of(folder, name), load_file(folder / "values.safetensors")[name])
    edit(
        folder / "hf_quant_config.json", lambda c: c["quantization"].update(quant_algo="W4A16_AWQ")
    )
    with pytest.raises(ValueError, match=r"hf_quant_config\.json has the quant_algo 'W4A16_AWQ'"):
        read_checkpoint(folder)


def test_the_scheme_and_the_dtype_may_be_those_of_a_text_model(tmp_path):
    write(tmp_path, {"a.weight": ones((4, 4), E4M3), "a.weight_scale_inv": ones((2, 2))})
    text = {"torch_dtype": "float16", "quantization_config": {**FP8, "weight_block_size": [3, 2]}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, "torch_dtype": None}))
    q = read_checkpoint(tmp_path)["a.weight"]
    assert (q.dtype, q.group_size) == (paddle.float16, (3, 2))


@pytest.mark.parametrize("name", ["torch.bfloat16", "bf16", "bfloat17"])
def test_other_spellings_of_the_dtype(tmp_path, name):
    write(tmp_path, {"a.weight": ones((2, 2), E4M3), "a.weight_scale": ones(1)})
    (tmp_path / "config.json").write_text(json.dumps({"torch_dtype": name}))
    if name == "bfloat17":
        with pytest.raises(ValueError, match="unknown dtype 'bfloat17'"):
            read_checkpoint(tmp_path)
    else:
        assert read_checkpoint(tmp_path)["a.weight"].dtype == paddle.bfloat16


def fp4(scale, dtype, **others):
    scales = np.full((1, 2 if dtype is E4M3 else 1), scale, np.uint8).view(dtype)
    return {"a.weight_packed": np.full((1, 16), 0x77, np.uint8), "a.weight_scale": scales, **others}


def nvfp4(scale, divisor):
    return fp4(scale, E4M3, **{"a.weight_global_scale": np.float32([divisor])})


def fp8(code, scale):
    return {"a.weight": np.uint8([[0, code]]).view(E4M3), "a.weight_scale": np.float32([scale])}


NOT_FINITE = {
    "an e4m3 NaN": (nvfp4(0x7F, 1), "a.weight_scale"),
    "a negative one": (nvfp4(0xFF, 1), "a.weight_scale"),
    "a divisor of 0": (nvfp4(0x38, 0), "a.weight_global_scale"),
    "a divisor of NaN": (nvfp4(0x38, np.nan), "a.weight_global_scale"),
    "an E8M0 NaN": (fp4(255, np.uint8), "a.weight_scale"),
    "an exponent that overflows": (fp4(254, np.uint8), "a.weight_scale"),
    "an infinite float": (fp8(0x38, np.inf), "a.weight_scale"),
    "a float that overflows": (fp8(0x7E, 1e37), "a.weight_scale"),
    "a code of NaN": (fp8(0x7F, 1), "a.weight"),
    "a negative code of NaN": (fp8(0xFF, 1), "a.weight"),
}


@pytest.mark.parametrize("case", NOT_FINITE)
def test_a_weight_that_is_not_finite_is_named(device, tmp_path, case):
    tensors, name = NOT_FINITE[case]
    with pytest.raises(ValueError, match=f"read_checkpoint: '{name}' in"):
        values_of(write(tmp_path, tensors))


def test_a_huge_scale_of_small_codes_is_no_fault(device, tmp_path):
    assert_same_bits(values_of(write(tmp_path, fp8(0x38, 1e37))), np.float32([[0, 1e37]]))


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ({"a": 1, "c": 2}, "1-of-2.safetensors has 'b', which the index lacks"),
        ({"a": 1, "b": 1}, "2-of-2.safetensors has '[bc]', which the index"),
        ({"a": 1, "b": 2, "c": 2}, "1-of-2.safetensors has 'b', which the index puts into"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(tmp_path, listed, words):
    for number, names in ((1, "ab"), (2, "bc")):
        save_file(dict.fromkeys(names, ones(1)), tmp_path / f"model-{number}-of-2.safetensors")
    files = {name: f"model-{number}-of-2.safetensors" for name, number in listed.items()}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ValueError, match=words):
        read_checkpoint(tmp_path)


def test_a_snapshot_in_the_hugging_face_cache(tmp_path, sharded):
    snapshot = tmp_path / "snapshots/0123abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(tmp_path / f"blobs/{number}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    name = "model.layers.0.mlp.gate_proj.weight"
    expected = load_file(snapshot / "values.safetensors")[name]
    assert_same_bits(pco.dequantize(read_checkpoint(snapshot)[name]), expected)


@pytest.mark.parametrize("shard", ["../model.safetensors", "a/../../model.safetensors", "absolute"])
def test_a_shard_outside_the_folder_is_refused(tmp_path, sharded, shard):
    write(tmp_path, {"a": ones(1)})
    (sharded / "a").mkdir()
    shard = str(tmp_path / "model.safetensors") if shard == "absolute" else shard
    edit(sharded / INDEX, lambda index: index["weight_map"].update(a=shard))
    with pytest.raises(ValueError, match="a shard must be a file inside"):
        read_checkpoint(sharded)


def replace_by_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def claim(shape, nbytes, dtype="F32"):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, nbytes]}})
    return lambda path: path.write_bytes(struct.pack("<Q", len(header)) + header.encode())


DAMAGES = {
    "missing": Path.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "cut in the header": lambda path: os.truncate(path, 40),
    "one byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "one byte long": lambda path: os.truncate(path, path.stat().st_size + 1),
    "a pickle": lambda path: path.write_bytes(pickle.dumps({"a": ones(3)})),
    "a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "a pipe": replace_by_a_pipe,
    "a terabyte claimed": claim([2**38], 2**40),
    "huge and empty": claim([0, 2**62], 0),
    "many axes": claim([0] * 20, 0),
    "another dtype": claim([0], 0, "F8_E5M2"),
    "another shard": lambda path: save_file({"a": ones(1)}, path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_shard_is_named_at_once(sharded, damage):
    shard = sharded / "model-00002-of-00002.safetensors"
    DAMAGES[damage](shard)
    with pytest.raises(ValueError, match=f"read_checkpoint: .*{shard.name}"):
        read_checkpoint(sharded)


def test_a_folder_with_only_pickled_weights_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({"a": ones(3)}))
    with pytest.raises(ValueError, match=r"must hold model\.safetensors"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        *((file, text) for file in (INDEX, "config.json") for text in ("", "{", "[]", "[" * 10**5)),
        (INDEX, "{}"),
        (INDEX, '{"weight_map": {"a": ["b"]}}'),
        ("config.json", '{"quantization_config": "fp8"}'),
        ("config.json", json.dumps({"quantization_config": groups({"num_bits": "8"})})),
        ("config.json", json.dumps({"quantization_config": groups() | {"config_groups": [1]}})),
        *(
            ("config.json", json.dumps({"quantization_config": {**FP8, "weight_block_size": size}}))
            for size in (128, [128], [0, 128], [128, "128"], [2**64, 1])
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_bad_json_is_named(sharded, file, text):
    (sharded / file).write_text(text)
    with pytest.raises(ValueError, match=f"read_checkpoint: .*{file}"):
        read_checkpoint(sharded)


def transform(location):
    return {"transform_config": {"config_groups": {"u": {"apply": [{"location": location}]}}}}


def quark(weight):
    return {"quant_method": "quark", "layer_quant_config": {"*up_proj": {"weight": weight}}}


REFUSED = {
    "'bitsandbytes'": {"quant_method": "bitsandbytes"},
    "'fp3'": {"quant_method": "fp3"},
    "None": {"bits": 4, "group_size": 64},
    "int2": groups({}, {"type": "int", "num_bits": 2}),
    "float6": groups({"num_bits": 6}),
    "asymmetric": groups({"symmetric": False}),
    "sparse-24-bitmask": {**groups({}), "sparsity_config": {"format": "sparse-24-bitmask"}},
    "transform of 'input'": {**groups({}), **transform("input")},
    "'int4'": quark({"dtype": "int4"}),
    "ch_axis 1": quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}),
    "in stages": quark([{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}]),
    "'fake_quantized'": {**quark(None), "export": {"weight_format": "fake_quantized"}},
    "rotation": {**quark(None), "algo_config": [{"name": "rotation", "r4": True}]},
    "'NVFP4_AWQ'": {"quant_algo": "NVFP4_AWQ"},
    "'W8A16'": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "W8A16"}},
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_schemes_are_refused_by_name(tmp_path, name):
    with pytest.raises(ValueError, match=rf"read_checkpoint: .*config\.json has .*{name}"):
        read_checkpoint(write(tmp_path, {"a": ones(1)}, REFUSED[name]))


def test_a_transform_that_is_fused_into_the_weights_does_no_harm(tmp_path):
    scheme = {**groups({}), **transform("weight_input")}
    assert list(read_checkpoint(write(tmp_path, {"a": ones(1)}, scheme))) == ["a"]


CODES, NIBBLES = ones((4, 32), E4M3), ones((4, 16), np.uint8)
NVFP4 = {"weight": NIBBLES, "weight_scale": ones((4, 2), E4M3), "weight_scale_2": ones(())}
MXFP4 = {"weight_packed": NIBBLES, "weight_scale": ones((4, 1), np.uint8)}
MISFITS = {
    "no scale": {"weight": CODES},
    "no codes": {"weight_scale": ones(1)},
    "codes cast to floats": {"weight": ones((4, 32), bfloat16), "weight_scale": ones(1)},
    "int8": {"weight": ones((4, 32), np.int8), "SCB": ones(4)},
    "GPTQ": {"qweight": ones((4, 4), np.int32), "scales": ones((1, 4))},
    "two scales": {"weight": CODES, "weight_scale": ones(1), "weight_scale_inv": ones(1)},
    "floats beside codes": {**MXFP4, "weight": ones((4, 32))},
    "no outer scale": {"weight_packed": NIBBLES, "weight_scale": ones((4, 2), E4M3)},
    "smoothed inputs": {**NVFP4, "pre_quant_scale": ones(32)},
    "reordered groups": {**NVFP4, "weight_g_idx": ones(32, np.int32)},
    "one axis": {"weight": ones(32, E4M3), "weight_scale": ones(1)},
    "empty": {"weight": ones((2**30, 0), E4M3), "weight_scale": ones(1)},
    "blocks of another size": {"weight": CODES, "weight_scale": ones((2, 4))},
    "blocks of either size": {"weight": CODES, "weight_scale": ones((2, 2))},
    "transposed scales": {**NVFP4, "weight_scale": ones((2, 4), E4M3)},
    "too many outer scales": {**NVFP4, "weight_scale_2": ones(3)},
    "groups of 16": {**MXFP4, "weight_scale": ones((4, 2), np.uint8)},
    "blocks of 8 bytes": {
        "up_proj_blocks": ones((4, 2, 8), np.uint8),
        "up_proj_scales": ones((4, 1), np.uint8),
    },
    "int8 with a scale for each row": {"weight": ones((4, 32), np.int8), "scale": ones((4, 1))},
    "a stack without scales": {"up_proj": ones((2, 4, 16), np.int8)},
    "a stack cast to floats": {"up_proj": ones((2, 4, 16)), "up_proj_scale_inv": ones((2, 1, 1))},
}


@pytest.mark.parametrize("case", MISFITS)
def test_tensors_that_make_no_known_weight_spoil_that_weight_alone(tmp_path, case):
    scheme = groups({"block_structure": [2, 16]}, {"block_structure": [3, 16]})
    tensors = {f"layer.{name}": array for name, array in MISFITS[case].items()}
    checkpoint = read_checkpoint(write(tmp_path, tensors | fp8(0x38, 2), scheme))
    (name,) = checkpoint.keys() & {"layer.weight", "layer.up_proj"}
    with pytest.raises(
        ValueError, match=r"read_checkpoint: .*'layer\.\w+' in .*model\.safetensors"
    ):
        checkpoint[name]
    assert pco.dequantize(checkpoint["a.weight"]).tolist() == [[0, 2]]


def test_the_manuals_linear_layer(device, rng):
    folder = FIXTURES / "compressed-tensors-mxfp4"
    layer = manual.run("checkpoints.md", "QuantizedLinear", pco=pco, folder=folder)["up_proj"]
    weight = load_file(folder / "values.safetensors")["model.layers.0.mlp.up_proj.weight"]
    x = rng.standard_normal((3, 64), np.float32)
    expected = x @ weight.astype(np.float64).T
    np.testing.assert_allclose(numpy(layer(tensor(x))), expected, rtol=1e-5, atol=1e-4)


def test_the_manuals_experts_of_three_matrices(device, rng, tmp_path):
    """In ModelOpt's NVFP4, where each matrix has an outer scale of its own."""
    tensors, matrices = {}, {}
    for expert, name in itertools.product(range(2), ("gate", "up", "down")):
        nibbles = rng.integers(0, 16, (32, 32), np.uint8)
        scales, outer = rng.uniform(1, 9, (32, 2)).astype(E4M3), np.array(rng.random() / 50, "f4")
        key = f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight"
        tensors[key] = nibbles[:, ::2] + 16 * nibbles[:, 1::2]
        tensors |= {f"{key}_scale": scales, f"{key}_scale_2": outer}
        codes = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
        matrices[expert, name] = (codes * scales.astype(np.float64).repeat(16, 1) * outer).T
    names = {"pco": pco, "weights": read_checkpoint(write(tmp_path, tensors)), "n_expert": 2}
    experts = manual.run("checkpoints.md", "def matrix", **names)["experts"]
    x, expected = rng.standard_normal((3, 32), np.float32), 0
    for expert in range(2):
        gate, up = x @ matrices[expert, "gate"], x @ matrices[expert, "up"]
        expected += (gate / (1 + np.exp(-gate)) * up) @ matrices[expert, "down"] / 2
    y = experts(tensor(x), pco.moe.route(tensor(ones((3, 2))), k=2))
    np.testing.assert_allclose(numpy(y), expected, rtol=1e-4, atol=1e-4)


def test_the_manuals_gpt_oss_experts_compute_what_transformers_does(builtins):
    weights = read_checkpoint(FIXTURES / "gpt-oss")
    names = {"pco": pco, "weights": weights, "dtype": "float32"}
    experts = manual.run("checkpoints.md", "clamped_swiglu", **names)["experts"]
    mlp = load_file(FIXTURES / "gpt-oss/mlp.safetensors")
    router, bias = (numpy(weights[f"model.layers.0.mlp.router.{n}"]) for n in ("weight", "bias"))
    logits = mlp["x"] @ router.astype(np.float32).T + bias.astype(np.float32)
    y = experts(tensor(mlp["x"]), pco.moe.route(tensor(logits), k=2))
    np.testing.assert_allclose(numpy(y), mlp["y"], rtol=1e-4, atol=1e-4)
