"""GPTQ, AWQ and compressed-tensors' integers, from their writers and in files made by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import paddle_custom_ops as pco
from paddle_custom_ops.quantization import read_checkpoint
from support import numpy, tensor

FIXTURES = Path(__file__).parent / "checkpoints/integers"
IDS = [3, 1, 0, 7, 7, 2]
# The formats and the dtype of the scales.
WRITERS = {
    "gptq-moe": ({"uint4"}, "float16"),
    "gptq-8": ({"int8"}, "float16"),
    "awq": ({"uint4"}, "float16"),
    "compressed-tensors": ({"int4", "uint4", "int8", "uint8"}, "bfloat16"),
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 8, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 8, "version": "gemm"}


def packed(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def words(value, shape):
    return np.full(shape, value, np.uint32).view(np.int32)


def weight_of(folder, scheme, **tensors):
    stored = {f"a.{name}": array for name, array in tensors.items() if array is not None}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return read_checkpoint(folder)["a.weight"]


@pytest.mark.parametrize("writer", WRITERS)
def test_weights_have_their_writers_values(device, writer):
    checkpoint = read_checkpoint(FIXTURES / writer)
    weights = {k: v for k, v in checkpoint.items() if isinstance(v, pco.QuantizedTensor)}
    expected = load_file(FIXTURES / writer / "values.safetensors")
    assert weights.keys() == expected.keys() - {"logits"}
    assert {q.format for q in weights.values()} == WRITERS[writer][0]
    for name, q in weights.items():
        assert numpy(q.scales).dtype.name == WRITERS[writer][1]
        assert (q.order is not None) == (writer == "gptq-moe")
        q = pco.QuantizedTensor.from_state_dict(q.state_dict())
        assert np.array_equal(numpy(pco.dequantize(q, "float32")), expected[name])


@pytest.mark.parametrize("writer", WRITERS)
def test_models_give_the_logits_of_those_weights(device, tmp_path, writer):
    expected = load_file(FIXTURES / writer / "values.safetensors")["logits"]
    model = pco.models.load(FIXTURES / writer, dtype="float32")
    pco.models.save(model, tmp_path)
    for each in (model, pco.models.load(tmp_path)):
        np.testing.assert_allclose(numpy(each(tensor([IDS])))[0], expected, atol=1e-4)
        assert pco.models.generate(each, [IDS], max_new_tokens=1) == [[expected[-1].argmax()]]


def gptq_parts(zeros):
    scales = np.ones((2, 8), np.float16)
    return {"qweight": words(0x76543210, (2, 8)), "qzeros": words(zeros, (2, 1)), "scales": scales}


V2, GPTQMODEL = {"checkpoint_format": "gptq_v2"}, {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}


@pytest.mark.parametrize(
    ("scheme", "word", "zeros"),
    [
        ({}, 0x77777777, [8] * 8),
        (V2, 0x88888888, [8] * 8),
        ({}, 0x7777777F, [0] + [8] * 7),
        (GPTQMODEL, 0x7777776F, [0] + [8] * 7),
        (GPTQMODEL | V2, 0x88888880, [0] + [8] * 7),
        ({"sym": True}, 0x77777776, [7] + [8] * 7),
    ],
)
def test_gptqs_zero_points(device, tmp_path, scheme, word, zeros):
    q = weight_of(tmp_path, GPTQ | scheme, **gptq_parts(word))
    assert np.array_equal(numpy(pco.dequantize(q)), np.arange(16) % 8 - np.c_[zeros])


def test_autogptqs_own_file_name(tmp_path):
    weight_of(tmp_path, GPTQ, **gptq_parts(0))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-8g.safetensors")
    assert read_checkpoint(tmp_path)["a.weight"].shape == [8, 16]


def test_the_order_of_outputs_in_an_awq_word(device, tmp_path):
    parts = {"qweight": words(0x76543210, (8, 1)), "qzeros": words(0, (1, 1))}
    q = weight_of(tmp_path, AWQ, **parts, scales=np.ones((1, 8), np.float16))
    assert pco.dequantize(q).T.tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]] * 8


def ct_parts(width=3, **others):
    parts = {"weight_packed": words(0x8F0, (1, 1)), "weight_shape": np.int64([1, width])}
    return parts | {"weight_scale": np.ones((1, 1), np.float32)} | others


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (ct_parts(), [-8, 7, 0]),
        (ct_parts(weight_zero_point=np.int8([[-3]])), [-5, 10, 3]),
        (ct_parts(weight_g_idx=np.int32([-1] * 3)), [-8, 7, 0]),
        (
            ct_parts(4, weight_g_idx=np.int32([1, 0, 0, 1]), weight_scale=np.float32([[1, 2]])),
            [-16, 7, 0, -16],
        ),
    ],
    ids=["a short word", "an older zero point", "groups that were never set", "reordered"],
)
def test_compressed_tensors_fields(device, tmp_path, parts, expected):
    assert pco.dequantize(weight_of(tmp_path, packed(), **parts)).tolist() == [expected]


DAMAGED = [
    (GPTQ, gptq_parts(0), "qzeros", words(0, (3, 1))),
    (GPTQ, gptq_parts(0), "qzeros", words(0, (2, 2))),
    (GPTQ | {"dynamic": {"a": {"bits": 3}}}, gptq_parts(0), "qzeros", words(0, (2, 3))),
    (GPTQ, gptq_parts(0), "qweight", words(0, (16,))),
    (GPTQ, gptq_parts(0), "scales", np.ones((2, 7), np.float16)),
    (GPTQ, gptq_parts(0), "scales", np.full((2, 8), np.nan, np.float16)),
    (GPTQ, gptq_parts(0), "scales", np.full((2, 8), 3e38, np.float32)),
    (GPTQ, gptq_parts(0), "g_idx", np.arange(16, dtype=np.int32)),
    (GPTQ, gptq_parts(0), "g_idx", np.zeros(15, np.int32)),
    (AWQ, gptq_parts(0), "scales", np.ones((2, 8), np.float16)),
    (packed(), ct_parts(), "weight_shape", np.int64([1, 2**40])),
    (packed(), ct_parts(), "weight_shape", np.int64([1, -3])),
    (packed(), ct_parts(), "weight_scale", np.ones((2, 1), np.float32)),
    (packed(), ct_parts(), "weight_scale", np.ones((1, 0), np.float32)),
    (packed(), ct_parts(), "weight_zero_point", words(0, (1, 2))),
    (packed(), ct_parts(), "weight_zero_point", np.int8([[9]])),
]


@pytest.mark.parametrize(("scheme", "parts", "name", "value"), DAMAGED)
def test_an_inconsistent_tensor_is_named(tmp_path, scheme, parts, name, value):
    with pytest.raises(ValueError, match=rf"read_checkpoint: 'a\.{name}' in"):
        weight_of(tmp_path, scheme, **parts | {name: value})


def test_codes_without_their_zero_points(tmp_path):
    with pytest.raises(ValueError, match=r"'a\.qweight' .* lacks its other tensors"):
        weight_of(tmp_path, GPTQ, **gptq_parts(0) | {"qzeros": None})
    with pytest.raises(ValueError, match=r"'a\.weight_scale' .* no zero points"):
        weight_of(tmp_path, packed(symmetric=False), **ct_parts())


def test_reordered_groups_without_their_g_idx(tmp_path):
    with pytest.raises(ValueError, match=r"'a\.qweight' .* no g_idx"):
        weight_of(tmp_path, GPTQ | {"desc_act": True}, **gptq_parts(0))
    parts = ct_parts(4, weight_scale=np.float32([[1, 2]]))
    with pytest.raises(ValueError, match=r"'a\.weight_packed' .* no g_idx"):
        weight_of(tmp_path, packed(actorder="group"), **parts)


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
def test_the_file_of_another_tool_is_left_alone(tmp_path, file):
    (tmp_path / file).write_text(json.dumps({"bits": 4, "quant_method": "intel/auto-round"}))
    assert weight_of(tmp_path, packed(), **ct_parts()).format == "int4"
    assert weight_of(tmp_path, GPTQ, **gptq_parts(0)).format == "uint4"
    floats = weight_of(tmp_path, None, weight=np.float32([2]), padding_idx=np.int64([1]))
    assert floats.tolist() == [2]
    assert list(read_checkpoint(tmp_path)) == ["a.padding_idx", "a.weight"]


REFUSED = {
    "bits 2": GPTQ | {"bits": 2},
    "bits 3": GPTQ | {"bits": 3},
    "'marlin'": GPTQ | {"checkpoint_format": "marlin"},
    "Marlin": GPTQ | {"is_marlin_format": True},
    "'int16'": GPTQ | {"pack_dtype": "int16"},
    "'gemv'": AWQ | {"version": "gemv"},
    "'gemv_fast'": AWQ | {"version": "gemv_fast"},
    "int3": packed(num_bits=3),
    "'marlin-24'": packed() | {"format": "marlin-24"},
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_widths_and_packings_are_refused_by_name(tmp_path, name):
    with pytest.raises(ValueError, match=rf"config\.json has .*{name}"):
        weight_of(tmp_path, REFUSED[name], **gptq_parts(0))
