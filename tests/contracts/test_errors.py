"""A wrong argument raises TypeError or ValueError, which names the op and the argument."""

import contextlib
import functools
import inspect
import re

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from arguments import ENTRIES, RECORDS
from paddle_custom_ops._paddle import ops
from paddle_custom_ops._samples import HIDDEN, SAMPLES
from paddle_custom_ops.integrations import incubate, paddlenlp
from support import builtins_work, programs, tensor
from support.checkout import ROOT
from wrong_values import NINE_AXES, ones

pytestmark = pytest.mark.filterwarnings("ignore:accelerate")

both_modes = pytest.mark.parametrize("mode", ["dygraph", "static"])
CALLS = [
    (name, mode)
    for name, entry in ENTRIES.items()
    for mode in ["dygraph", "static"][: 1 + entry.static]
]
TENSORS = {
    name: [
        key
        for key, given in entry.arguments.items()
        if isinstance(given.good, np.ndarray) and given.type_errors
    ]
    for name, entry in ENTRIES.items()
    if "." not in name
}


def in_mode(mode):
    return programs.static_program() if mode == "static" else contextlib.nullcontext()


def made(name, value):
    if isinstance(value, functools.partial):
        return value()
    if not isinstance(value, np.ndarray):
        return value
    if paddle.in_dynamic_mode():
        return tensor(value)
    return paddle.static.data(
        paddle.utils.unique_name.generate(name), value.shape, value.dtype.name
    )


def record(name, fields):
    if name not in RECORDS:
        return fields
    return RECORDS[name](**{**dict.fromkeys(inspect.signature(RECORDS[name]).parameters), **fields})


def call(name, changes):
    """Calls a function with its good arguments, but for `changes`."""
    entry = ENTRIES[name]
    values = {key: argument.good for key, argument in entry.arguments.items()} | changes
    arguments, records = {}, {}
    for key, value in values.items():
        owner, _, field = key.rpartition(".")
        (records.setdefault(owner, {}) if owner else arguments)[field] = made(field, value)
    for owner in records.keys() - changes.keys():
        arguments[owner] = record(owner, records[owner])
    return entry.function(**arguments)


def fault(name, key, error, changes):
    """What is wrong with the way that the call fails, or None."""
    entry = ENTRIES[name]
    op = entry.op or name.rpartition(".")[2].rstrip("_")
    word = entry.arguments[key].alias or key.rpartition(".")[2]
    try:
        call(name, changes)
    except Exception as raised:
        if isinstance(raised, error) and re.search(rf"{op}_?: .*\b{word}\b", str(raised)):
            return None
        return f"{type(raised).__name__}: {raised}"
    return "nothing was raised"


def public_functions():
    """Each that takes an argument, by name, with the public methods of each class."""
    found = {}
    for module in (pco, pco.moe, pco.quantization, incubate, paddlenlp):
        for name in module.__all__:
            value = getattr(module, name)
            if value not in RECORDS.values():
                found[name] = value
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    found[f"{name}.{member}"] = getattr(value, member)
    parameters = {
        name: set(inspect.signature(value).parameters) - {"self"}
        for name, value in found.items()
        if callable(value)
    }
    return {name: keys for name, keys in parameters.items() if keys}


def test_every_argument_of_every_public_function_has_wrong_values():
    public = public_functions()
    assert public.keys() == ENTRIES.keys()
    for name, keys in public.items():
        arguments = ENTRIES[name].arguments.items()
        assert keys <= {key for key, a in arguments if a.type_errors or a.value_errors}, name


def test_the_samples_call_every_registered_op(monkeypatch):
    helpers = {"pco_forward_only", "pco_last_derivative", "pco_link"}
    helpers.add("pco_append_kv")  # Dygraph calls its in-place form.
    legacy = "".join(path.read_text() for path in ROOT.glob("csrc/legacy/*.cc"))
    only_in_saved_programs = set(re.findall(r"PD_BUILD_OP\((\w+)\)", legacy))
    called, run = set(), ops.call
    monkeypatch.setattr(ops, "call", lambda op, *rest: called.add(op) or run(op, *rest))
    for sample in SAMPLES.values():
        sample.bind({})()
    protos = paddle.base.framework.get_all_op_protos()
    assert not called & only_in_saved_programs
    called |= helpers | only_in_saved_programs
    # The decoder's private ops are tested through it.
    assert called == {proto.type for proto in protos if re.match("pco_(?!models_)", proto.type)}


@pytest.mark.parametrize(("name", "mode"), CALLS)
def test_wrong_arguments(device, name, mode):
    if name in ("QuantizedLinear", "quantize_model") and not builtins_work(device):
        pytest.skip("they transpose the weight, and this Paddle has no such kernel for this GPU")
    faults = {}
    with in_mode(mode):
        for key, argument in ENTRIES[name].arguments.items():
            wrong = {TypeError: argument.type_errors, ValueError: argument.value_errors}
            for error, values in wrong.items():
                for i, value in enumerate(values):
                    faults[key, error.__name__, i] = fault(name, key, error, {key: value})
    found = [f"{case}: {text}" for case, text in faults.items() if text]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ENTRIES)
def test_wrong_arguments_in_a_call_through_paddle(device, monkeypatch, name):
    monkeypatch.setattr(ops, "run_directly", lambda *_: None)
    test_wrong_arguments(device, name, "dygraph")


@pytest.mark.parametrize(("name", "mode"), CALLS)
def test_the_good_arguments_are_good(name, mode):
    with in_mode(mode):
        assert call(name, {}) is not None


def test_a_quantized_layer_cannot_run_in_paddle_static():
    with programs.static_program(), pytest.raises(TypeError, match="comes from dygraph"):
        call("QuantizedLinear.forward", {})


def released(array):
    result = tensor(array)
    result._clear_data()
    return result


def sparse(array):
    return tensor(array, np.uint8 if array.dtype == bool else None).to_sparse_coo(array.ndim)


def left_over(array):
    with programs.static_program():
        return paddle.static.data("left", array.shape, array.dtype.name)


@pytest.mark.parametrize("spoil", [released, sparse, left_over])
@pytest.mark.parametrize("name", [name for name, keys in TENSORS.items() if keys])
def test_a_tensor_without_dense_data(name, spoil):
    for key in TENSORS[name]:
        value = spoil(ENTRIES[name].arguments[key].good)
        assert fault(name, key, (TypeError, ValueError), {key: value}) is None, key


@pytest.mark.parametrize("name", [name for name, keys in TENSORS.items() if keys])
def test_a_dygraph_tensor_in_a_static_program(name):
    for key in TENSORS[name]:
        value = tensor(ENTRIES[name].arguments[key].good)
        with programs.static_program():
            assert fault(name, key, TypeError, {key: value}) is None, key


@pytest.mark.parametrize("name", [name for name, keys in TENSORS.items() if len(keys) > 1])
def test_tensors_on_two_devices(gpu, name):
    for key in TENSORS[name]:
        value = paddle.to_tensor(ENTRIES[name].arguments[key].good, place="cpu")
        with pytest.raises(ValueError, match=r"must be on Place\((gpu:0|cpu)\) like"):
            call(name, {key: value})


@pytest.mark.parametrize("name", ["masked_scatter", "dispatch", "combine", "apply_token_penalties"])
def test_a_tensor_that_was_never_filled(name):
    key = TENSORS[name][0]
    assert fault(name, key, ValueError, {key: paddle.Tensor()}) is None


PLAIN_GATE = {"bias": None, "mask": None, "topk_group": None}
NO_ROUTES = {"routing.rows": ones((0, 2), np.int64)}


@both_modes
@pytest.mark.parametrize(
    ("name", "key", "changes"),
    [
        ("route", "k", {"logits": ones((1, 64)), "k": 33}),
        ("dispatch", "x", {"x": ones((0, 2**60)), **NO_ROUTES}),
        (
            "combine",
            "y",
            {"y": ones((0, 2**60)), "routing.sources": ones(0, np.int64)},
        ),
        (
            "masked_scatter",
            "mask",
            {"x": ones((2**21, 1), bool), "mask": ones(2**21, bool), "value": ones(1, bool)},
        ),
        (
            "apply_token_penalties",
            "token_ids",
            {"logits": ones((0, 2)), "token_ids": ones((0, 2**31), np.int64)},
        ),
        (
            "sampling_scaling_penalties",
            "logits",
            {"logits": ones(NINE_AXES), "scaling_penalties": 2},
        ),
        ("MoELayer", "k", {"experts": [paddle.nn.Identity()] * 64, "k": 33}),
    ],
)
def test_a_limit_that_takes_several_arguments_to_pass(name, key, changes, mode, request):
    if (name, mode) == ("sampling_scaling_penalties", "static"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="refused only as it runs"))
    with in_mode(mode):
        assert fault(name, key, ValueError, changes) is None


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("masked_scatter", {"x": ones((1,) * 7 + (HIDDEN,))}),
        ("route", {"logits": ones((1, 2048)), "k": 32, "capacity": 2**28 // 2048, **PLAIN_GATE}),
        ("assign", {"n_expert": 2**24, "capacity": 16}),
        ("number_count", {"n_expert": 2**24, "gate_idx": ones((1,) * 8, np.int64)}),
        ("quantize", {"x": ones((0, 2**40)), "seed": 2**64 - 1, "group_size": 2**63 - 1}),
        ("MoELayer", {"experts": [paddle.nn.Identity()] * 2048, "k": 32}),
    ],
)
def test_the_limits_themselves_are_allowed(name, changes):
    with programs.static_program():  # Which allocates nothing.
        assert call(name, changes) is not None


@pytest.mark.parametrize("name", ENTRIES)
def test_a_subclass_of_int_is_an_int(name):
    """Paddle 3's `x.size` is one."""

    class Size(int):
        pass

    arguments = ENTRIES[name].arguments.items()
    sizes = {key: Size(given.good) for key, given in arguments if type(given.good) is int}
    assert call(name, sizes) is not None


def test_numpy_scalars_are_accepted():
    assert pco.limit_by_capacity(tensor([4, 4]), tensor([5]), np.int32(2)).tolist() == [4, 1]
    logits = tensor([3, -3], np.float32)
    halved = pco.sampling_scaling_penalties(logits, np.float16(2), validate=np.True_)
    assert halved.tolist() == [1.5, -6]
