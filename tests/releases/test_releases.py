"""Programs and files from each release work with this one. record.py wrote the files."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import record
from support import PADDLE_VERSION, assert_same_bits, numpy, predictor, tensor

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/ops.json"))
# Registered by a release, which never wrote them into a program.
DELETED = {"pco_copy", "pco_quantize_unfolded"}
# Their defaults have changed, and CHANGELOG.md has the upgrade step.
NEW_DEFAULTS = {("MoELayer", "normalize"), ("quantize_model", "layers")}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def each_of(pattern, suffix=None):
    paths = sorted(HERE.glob(f"*/paddle-*/{pattern}"))
    paths = paths if suffix is None else [path.with_suffix(suffix) for path in paths]
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


each_model = each_of("*.pdiparams", suffix="")


def inputs_of(path):
    inputs = np.load(path.with_name("inputs.npz"))
    return {key: inputs[key] for key in record.input_names(record.MODELS[path.name])}


def run(model, path):
    return [numpy(result) for result in model(*map(tensor, inputs_of(path).values()))]


def assert_as_recorded(results, path):
    expected = list(np.load(f"{path}-outputs.npz").values())
    assert len(results) == len(expected)
    tolerance = (
        0 if path.name.startswith("Ops") else 1e-5
    )  # The layers' products depend on the BLAS.
    for result, right in zip(results, expected):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(result, right, tolerance, tolerance)


@each_model
def test_a_saved_program_runs_and_is_served(builtins, path, tmp_path):
    saved_by = tuple(map(int, path.parent.name.removeprefix("paddle-").split(".")[:2]))
    if saved_by[0] != PADDLE_VERSION[0] or saved_by > PADDLE_VERSION:
        pytest.skip("Paddle loads no programs from a later Paddle, or from another major version")
    assert_as_recorded(run(paddle.jit.load(str(path)), path), path)
    (served,) = predictor.predict({path: [inputs_of(path)]}, builtins, tmp_path)[path]
    assert_as_recorded(served, path)


@each_model
def test_a_state_loads_and_the_same_calls_give_the_same_results(builtins, path):
    model = record.MODELS[path.name]()
    assert model.set_state_dict(paddle.load(f"{path}-state.pdparams")) == ([], [])
    assert_as_recorded(run(model, path), path)


@each_model
def test_the_same_model_saved_by_this_release_is_served(builtins, path, tmp_path):
    model = record.MODELS[path.name]()
    model.set_state_dict(paddle.load(f"{path}-state.pdparams"))
    record.save_program(model, tmp_path / "model")
    batches = {tmp_path / "model": [inputs_of(path)]}
    assert_as_recorded(predictor.predict(batches, builtins, tmp_path)[tmp_path / "model"][0], path)


@each_of("*-quantized")
def test_a_saved_model_loads(builtins, path):
    model_path = path.with_name(path.name.removesuffix("-quantized"))
    model = record.MODELS[model_path.name]()
    pco.quantization.load(model, path)
    assert_as_recorded(run(model, model_path), model_path)


@each_of("tensors.pdparams")
def test_quantized_tensors_load(device, path):
    states, values = paddle.load(str(path)), np.load(path.with_name("tensors-values.npz"))
    assert list(states) == list(values)
    for name, state in states.items():
        assert_same_bits(pco.dequantize(pco.QuantizedTensor.from_state_dict(state)), values[name])


@each_of("tensors.pickle")
def test_pickled_tensors_load(path):
    if path.parent.name != f"paddle-{paddle.__version__}":
        pytest.skip("the pickle holds a dtype of another Paddle")
    values = np.load(path.with_name("tensors-values.npz"))
    for name, q in pickle.loads(path.read_bytes()).items():
        assert_same_bits(pco.dequantize(q), values[name])


@pytest.mark.parametrize("version", ["2.6.2", "3.3.1"])
def test_the_saved_programs_call_every_op(version):
    """Except for those that no release writes into a program."""
    unsaved = {"pco_link", "pco_last_derivative", "pco_moe_step_bias", *DELETED}
    pinned = {op for release in RELEASES for op in json.loads((release / "ops.json").read_text())}
    ops = {op for op in pinned - unsaved if "_inplace" not in op}
    files = [f for end in ("json", "pdmodel") for f in HERE.glob(f"*/paddle-{version}/*.{end}")]
    called = re.findall(rb"pco_\w+", b" ".join(path.read_bytes() for path in files))
    names = {name.decode() for name in called}
    assert (ops - names, DELETED & names) == (set(), set())


@each_release
def test_registered_ops_keep_their_inputs_outputs_and_attributes(release):
    recorded, current = json.loads((release / "ops.json").read_text()), record.registered_ops()
    recorded = {
        name: op for name, op in recorded.items() if name.removesuffix("_grad") not in DELETED
    }
    assert {name: current.get(name) for name in recorded} == recorded


@each_release
def test_signatures_only_gain_optional_parameters(release):
    current = record.public_signatures()
    for name, old in json.loads((release / "signatures.json").read_text()).items():
        assert name in current
        if old is None:
            continue
        new = current[name]
        positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
        assert new[: len(positional)] == positional, name
        changed = {(name.rpartition(".")[2], p[0]) for p in old if p not in new}
        assert changed <= NEW_DEFAULTS, name
        assert all(parameter[:2] in [p[:2] for p in new] for parameter in old), name
        assert all(parameter[2] is not None for parameter in new if parameter not in old), name
