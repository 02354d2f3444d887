"""What users store must open in every later release."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from support import assert_same_bits, bfloat16, numpy, reference, tensor

FIXTURES = Path(__file__).parents[1] / "releases/474f687"
LAYOUTS = ["planar", "packed"]
# What the fixtures hold, in groups of 5. They are never written again.
STORED = (np.arange(-18, 18, dtype=np.float32).reshape(3, 12) ** 3 / 64).astype(bfloat16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_version_1_opens(device, layout):
    states = paddle.load(str(FIXTURES / f"quantized-v1-{layout}.pdparams"))
    assert set(states) == set(reference.FORMATS)
    for format, state in states.items():
        q = pco.QuantizedTensor.from_state_dict(state)
        assert (q.shape, q.dtype, q.group_size) == ([3, 12], paddle.bfloat16, 5)
        assert_same_bits(
            pco.dequantize(q), reference.quantize(STORED, format, 5)[2].astype(bfloat16)
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 130), (), (0, 4)])
@pytest.mark.parametrize("return_numpy", [False, True])
def test_save_and_load(device, rng, tmp_path, layout, shape, return_numpy):
    q = pco.quantize(tensor(rng.standard_normal(shape), np.float16), "fp6_e2m3", 64, layout=layout)
    paddle.save(q.state_dict(), str(tmp_path / "q"))
    loaded = pco.QuantizedTensor.from_state_dict(
        paddle.load(str(tmp_path / "q"), return_numpy=return_numpy)
    )
    assert_same_bits(pco.dequantize(loaded), numpy(pco.dequantize(q)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_between_devices(device, layout):
    q = pco.quantize(tensor(STORED), layout=layout)
    on_cpu = pco.dequantize(q.to("cpu"))
    assert on_cpu.place.is_cpu_place()
    back = pco.dequantize(q.to(paddle.CPUPlace()).to(device))
    assert str(back.place) == str(q.codes.place)
    assert_same_bits(back, numpy(on_cpu))


DAMAGE = {
    "codes": [np.zeros((3, 11), np.uint8), np.zeros((3, 12), np.int8), None],
    "scales": [np.zeros((8, 1), np.float32), np.zeros((9, 1)), None],
    "shape": [[3, 13], [2**40, 12], [-1, 12], [3.0, 12], 36, []],
    "group_size": [6, 0, None],
    "format": ["fp12_e4m7", "int3"],
    "layout": ["packed", 0],
    "dtype": ["int8", None],
    "version": [4, 0, "1"],
}


@pytest.mark.parametrize("key", DAMAGE)
def test_an_inconsistent_state_is_refused(key):
    state = pco.quantize(tensor(STORED), group_size=5).state_dict()
    for value in DAMAGE[key]:
        with pytest.raises(ValueError, match="from_state_dict"):
            pco.QuantizedTensor.from_state_dict({**state, key: value})
    del state[key]
    with pytest.raises(ValueError, match=f"state has no '{key}'"):
        pco.QuantizedTensor.from_state_dict(state)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("shape", [4, 12]),
        ("shape", [2**62, 2**62]),
        ("shape", [3, -1]),
        ("group_size", 1),
        ("format", "fp12_e4m7"),
    ],
)
def test_a_changed_tensor_is_refused_by_the_op_too(device, layout, field, value):
    q = pco.quantize(tensor(STORED), group_size=5, layout=layout)
    setattr(q, field, value)
    with pytest.raises(ValueError, match="dequantize: "):
        pco.dequantize(q)
