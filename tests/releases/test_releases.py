"""Programs and files from each release work with this one. record.py wrote the files."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

import record
from support import PADDLE_VERSION, numpy, predictor, tensor

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/ops.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_model = pytest.mark.parametrize(
    "path",
    sorted(path.with_suffix("") for path in HERE.glob("*/paddle-*/*.pdiparams")),
    ids=lambda path: str(path.relative_to(HERE)),
)


def inputs_of(path):
    inputs = np.load(path.with_name("inputs.npz"))
    return {key: inputs[key] for key in record.input_names(record.MODELS[path.name])}


def run(model, path):
    return [numpy(result) for result in model(*map(tensor, inputs_of(path).values()))]


def assert_as_recorded(results, path):
    expected = list(np.load(f"{path}-outputs.npz").values())
    assert len(results) == len(expected)
    tolerance = 0 if path.name == "Ops" else 1e-5  # The layers' products depend on the BLAS.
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


@each_release
def test_the_saved_programs_call_every_op(release):
    """The in-place ops are left out: only dygraph calls them."""
    ops = [op for op in json.loads((release / "ops.json").read_text()) if "_inplace" not in op]
    for folder in release.glob("paddle-*"):
        files = [*folder.glob("*.json"), *folder.glob("*.pdmodel")]
        programs = b"".join(path.read_bytes() for path in files)
        assert [op for op in ops if op.encode() not in programs] == []


@each_release
def test_registered_ops_keep_their_inputs_outputs_and_attributes(release):
    recorded, current = json.loads((release / "ops.json").read_text()), record.registered_ops()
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
        assert all(parameter in new for parameter in old), name
        assert all(parameter[2] is not None for parameter in new if parameter not in old), name
