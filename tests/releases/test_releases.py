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


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def each_of(pattern):
    return each(sorted(HERE.glob(f"*/paddle-*/{pattern}")))


MODELS = [path.with_suffix("") for path in sorted(HERE.glob("*/paddle-*/*.pdiparams"))]
each_model = each(MODELS)


def inputs_of(path):
    inputs = np.load(path.with_name("inputs.npz"))
    return {key: inputs[key] for key in record.input_names(record.MODELS[path.name])}


def run(model, path):
    return [numpy(result) for result in model(*map(tensor, inputs_of(path).values()))]


def assert_as_recorded(results, path):
    expected = list(np.load(f"{path}-outputs.npz").values())
    assert len(results) == len(expected)
    # The layers' products depend on the BLAS.
    tolerance = 0 if path.name.startswith("Ops") else 1e-5
    for result, right in zip(results, expected):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(result, right, tolerance, tolerance, err_msg=str(path))


def with_state(path):
    model = record.MODELS[path.name]()
    assert model.set_state_dict(paddle.load(f"{path}-state.pdparams")) == ([], [])
    return model


def is_loadable(path):
    """Paddle loads no programs from a later Paddle, or from another major version."""
    saved_by = tuple(map(int, path.parent.name.removeprefix("paddle-").split(".")[:2]))
    return saved_by[0] == PADDLE_VERSION[0] and saved_by <= PADDLE_VERSION


def assert_served(programs, device, folder):
    """`programs` maps each to its model's path. One process serves all, since it starts slowly."""
    batches = {program: [inputs_of(path)] for program, path in programs.items()}
    served = predictor.predict(batches, device, folder)
    assert programs
    for program, path in programs.items():
        assert_as_recorded(served[program][0], path)


@each_model
def test_a_saved_program_runs(builtins, path):
    if not is_loadable(path):
        pytest.skip(is_loadable.__doc__)
    assert_as_recorded(run(paddle.jit.load(str(path)), path), path)


def test_the_saved_programs_are_served(builtins, tmp_path):
    loadable = {path: path for path in MODELS if is_loadable(path)}
    if not loadable:
        pytest.skip(is_loadable.__doc__)
    assert_served(loadable, builtins, tmp_path)


@each_model
def test_a_state_loads_and_the_same_calls_give_the_same_results(builtins, path):
    assert_as_recorded(run(with_state(path), path), path)


def test_the_same_models_saved_by_this_release_are_served(builtins, tmp_path):
    programs = {tmp_path / f"model{i}": path for i, path in enumerate(MODELS)}
    for program, path in programs.items():
        record.save_program(with_state(path), program)
    assert_served(programs, builtins, tmp_path)


@each_of("*-quantized")
def test_a_saved_model_loads(builtins, path):
    model_path = path.with_name(path.name.removesuffix("-quantized"))
    model = record.MODELS[model_path.name]()
    pco.quantization.load(model, path)
    assert_as_recorded(run(model, model_path), model_path)


@each_of("published")
def test_a_published_model_and_its_adapter_load(builtins, path):
    model, right = pco.models.load(path), np.load(path.with_name("published-logits.npy"))
    ids = tensor([record.PROMPT])
    np.testing.assert_allclose(numpy(model(ids)), right, atol=1e-4)
    assert model.tokenizer.encode("w3 w17").ids == [3, 17]

    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.set_value(np.zeros(parameter.shape, np.float32))
    assert not np.allclose(numpy(model(ids)), right, atol=1e-2)
    pco.quantization.load_adapter(model, path.with_name("adapter"))
    np.testing.assert_allclose(numpy(model(ids)), right, atol=1e-4)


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
        positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
        assert new[: len(positional)] == positional, name
        changed = {(name.rpartition(".")[2], p[0]) for p in old if p not in new}
        assert changed <= NEW_DEFAULTS, name
        assert all(parameter[:2] in [p[:2] for p in new] for parameter in old), name
        assert all(parameter[2] is not None for parameter in new if parameter not in old), name
