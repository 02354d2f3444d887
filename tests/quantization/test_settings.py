"""A state or a folder loads only into a model with the settings and the rank that saved it."""

import copy
import json

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.communication.group import Group

from paddle_custom_ops.moe import GatedExperts, MoELayer
from paddle_custom_ops.quantization import add_lora, load, quantize_model, save
from support import tensor
from test_saving import MANIFEST, assert_state, files_in, randomized, state_of


def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))


def quantized(model=plain, **options):
    quantize_model(model := model(), **options)
    return model


def adapted(model=quantized, **options):
    add_lora(model := model(), ["0"], **options)
    return model


def block(rank=0, n_rank=1, stacked=True, activation="swiglu", **options):
    count = 4 // n_rank
    listed = [nn.Linear(4, 4) for _ in range(count)]
    experts = GatedExperts(count, 4, 4, activation=activation) if stacked else listed
    options = {"k": 2, "group": Group(rank, 1, list(range(n_rank))), **options}
    return nn.Sequential(MoELayer(nn.Linear(4, 4), experts, **options))


def listed(*arguments):
    return block(*arguments, stacked=False)


# The saved model, the other one, and words of the error.
MISFITS = {
    "floats into codes": (plain, quantized, "before quantizing"),
    "codes into floats": (quantized, plain, "quantize the model as the saved one was"),
    "another size": (
        lambda: quantized(lambda: nn.Sequential(nn.Linear(4, 6, bias_attr=False))),
        quantized,
        r"of shape \[6, 4\], not \[4, 4\]",
    ),
    "the old default": (
        lambda: quantized(block, layers="linear"),
        lambda: quantized(block),
        'layers="linear"',
    ),
    "no adapters": (quantized, adapted, "before add_lora"),
    "adapters": (adapted, quantized, "first call add_lora"),
    "adapters of floats": (lambda: adapted(plain), plain, "first call add_lora"),
    "another alpha": (
        lambda: adapted(alpha=32),
        adapted,
        "alpha_32.* same targets, rank and alpha",
    ),
    "the default alpha": (adapted, lambda: adapted(alpha=0.5), "alpha_8"),
    "another inner size": (lambda: adapted(rank=2), adapted, "same targets, rank and alpha"),
    "narrower experts": (
        lambda: nn.Sequential(GatedExperts(2, 4, 2)),
        lambda: nn.Sequential(GatedExperts(2, 4, 4)),
        "the saved sizes",
    ),
    "another rank": (lambda: block(0, 2), lambda: block(1, 2), "rank_0_of_2.* only on that rank"),
    "another rank's list": (lambda: listed(1, 2), lambda: listed(0, 2), "only on that rank"),
    "one rank into all": (lambda: listed(1, 2), listed, "only on that rank"),
    "all into one rank": (listed, lambda: listed(1, 2), "set_full_state_dict"),
    "all stacked into one rank": (block, lambda: block(1, 2), "set_full_state_dict"),
}


@pytest.mark.filterwarnings("ignore:quantize_model")
@pytest.mark.parametrize("method", ["set_state_dict", "set_dict"])
@pytest.mark.parametrize("case", MISFITS)
def test_a_state_that_does_not_fit_loads_nothing(case, method):
    saved, other, words = MISFITS[case]
    state, model = nn.Sequential(randomized(saved())).state_dict(), nn.Sequential(other())
    before = state_of(model)
    with pytest.raises(ValueError, match=words):
        getattr(model, method)(state)
    assert_state(model, before)


def test_a_state_of_another_dtype_loads_nothing():
    saved, model = quantized(), quantized()
    saved.to(dtype="bfloat16")
    before = state_of(model)
    with pytest.raises(ValueError, match="in bfloat16, not float32"):
        model.set_state_dict(saved.state_dict())
    assert_state(model, before)


def test_adapters_from_before_the_marks_need_adapters_too():
    state = {
        key: value for key, value in adapted(plain).state_dict().items() if "saved_" not in key
    }
    with pytest.raises(ValueError, match="first call add_lora"):
        plain().set_state_dict(state)


def test_names_cannot_be_bypassed():
    with pytest.raises(ValueError, match="use_structured_name must be True"):
        quantized().set_state_dict({}, use_structured_name=False)


@pytest.mark.parametrize("build", [adapted, lambda: block(1, 2)])
def test_a_state_from_before_the_marks_loads_whole(build):
    saved, model = randomized(build()), build()
    state = {key: value for key, value in saved.state_dict().items() if "saved_with" not in key}
    assert model.set_state_dict(state) == ([], [])
    assert_state(
        model, state_of(saved) | {k: v for k, v in state_of(model).items() if k not in state}
    )


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_other_models_load_as_in_paddle():
    assert plain().set_state_dict({"0.weight": paddle.ones([1]), "more": paddle.ones([1])}) == (
        ["0.weight", "0.bias", "1.weight", "1.bias"],
        ["0.weight", "more"],
    )


def of_ones(alpha=None):
    model = nn.Sequential(nn.Linear(1, 1, nn.initializer.Constant(1), False))
    return model, alpha and add_lora(model, ["0"], rank=1, alpha=alpha)


def trained():
    model, adapters = of_ones(alpha=32)
    quantize_model(model)
    for parameter in adapters.values():
        parameter.set_value(np.ones((1, 1), np.float32))
    return model, adapters


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("is_nested", [False, True])
def test_adapters_that_are_saved_alone_keep_their_alpha(tmp_path, is_nested):
    path, copied = str(tmp_path / "adapters.pdparams"), copy.deepcopy(trained()[0])
    adapters = {name: p for name, p in copied.named_parameters() if "lora" in name}
    paddle.save({"model": adapters, "step": 3} if is_nested else adapters, path)
    state = paddle.load(path)["model"] if is_nested else paddle.load(path)
    with pytest.raises(ValueError, match="alpha_32"):
        of_ones(alpha=8)[0].set_state_dict(state)
    model = of_ones(alpha=32)[0]
    assert model.set_state_dict(state)[1] == []
    assert model(tensor([[1]], np.float32)).item() == 33


@pytest.mark.parametrize("alpha", [None, 32])
def test_a_folder_brings_its_adapters(builtins, tmp_path, alpha):
    save(trained()[0], tmp_path)
    with paddle.LazyGuard():
        model = of_ones(alpha)[0]
    load(model, tmp_path)
    assert model(tensor([[1]], np.float32)).item() == 33


def test_adapters_in_a_folder_of_version_1_need_add_lora(tmp_path):
    save(trained()[0], tmp_path)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    del manifest["settings"], manifest["checksums"]
    (tmp_path / MANIFEST).write_text(json.dumps({**manifest, "version": 1}))
    with pytest.raises(ValueError, match="First call add_lora"):
        load(of_ones()[0], tmp_path)
    load(model := of_ones(alpha=32)[0], tmp_path)
    assert model(tensor([[1]], np.float32)).item() == 33


@pytest.mark.parametrize(
    ("saved", "other", "words"),
    [
        (lambda: adapted(alpha=32), adapted, r"alpha=8\.0, but the saved one had alpha=32"),
        (lambda: block(activation="geglu"), block, "had activation='geglu'"),
        (lambda: block(k=3), block, "had k=3"),
        (lambda: block(scale=2.5), block, r"had scale=2\.5"),
        (lambda: block(0, 2), lambda: block(1, 2), "is rank 1 of 2, .* only rank 0 of 2"),
        (lambda: block(0, 2), block, "is rank 0 of 1, .* only rank 0 of 2"),
    ],
)
def test_a_folder_with_other_settings_is_refused(tmp_path, saved, other, words):
    save(saved(), tmp_path)
    before = state_of(model := other())
    with pytest.raises(ValueError, match=words):
        load(model, tmp_path)
    assert_state(model, before)


def tensor_parallel(rank, n_rank):
    model = plain()
    model[0].model_parallel_group = Group(rank, 1, list(range(n_rank)))
    return model


@pytest.mark.parametrize("build", [block, tensor_parallel])
def test_a_folder_holds_the_last_split_of_the_model(tmp_path, build):
    for n_rank in (1, 2, 4, 2, 2, 1):
        saved = [quantized(lambda: randomized(build(r, n_rank), r)) for r in range(n_rank)]  # noqa: B023
        for model in saved:
            save(model, tmp_path)
        assert len(files_in(tmp_path)) == 2 * n_rank
        for rank, expected in enumerate(saved):
            load(model := build(rank, n_rank), tmp_path)
            state = state_of(expected)
            assert_state(model, state | {k: np.float32([0]) for k in state if "saved_" in k})


@pytest.mark.parametrize("build", [block, tensor_parallel])
def test_a_save_counts_only_once_every_rank_has_made_it(tmp_path, build):
    old, new = ([randomized(build(rank, 2), seed) for rank in (0, 1)] for seed in (0, 1))
    for model in (*old, new[0]):
        save(model, tmp_path)
    load(model := build(0, 2), tmp_path)
    assert model.parameters()[0].tolist() == old[0].parameters()[0].tolist()
    save(new[0], tmp_path)
    next(tmp_path.glob("*rank-0-of-2-2-*.json")).unlink()
    save(new[1], tmp_path)
    with pytest.raises(ValueError, match="shares of different saves"):
        load(model, tmp_path)
