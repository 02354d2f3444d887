"""The decoder's loss and adapters, against what transformers and PEFT have recorded."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import paddle_custom_ops as pco
import tiny
import tuning
from paddle_custom_ops.quantization import add_lora, load_adapter, merge_lora, save_adapter
from support import assert_same_bits, bfloat16, experts, numpy, tensor

each_adapter = pytest.mark.parametrize("name", tuning.ADAPTERS)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def adapted(load):
    def adapted(name, *arguments, **options):
        model = load(tuning.ADAPTERS[name][0], *arguments, **options)
        return model, load_adapter(model, tuning.RECORDS / name)

    return adapted


def logits_of(model):
    with paddle.no_grad():
        return numpy(model(tensor([tiny.IDS])))[0]


def recorded(name, key):
    return load_file(tuning.RECORDS / name / "results.safetensors")[key]


@each_adapter
def test_the_logits_of_peft_also_after_saving_and_merging(builtins, load, adapted, tmp_path, name):
    model, _ = adapted(name)
    expected = recorded(name, "logits")
    assert np.abs(expected - tiny.logits(tuning.ADAPTERS[name][0])).max() > 0.01
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)
    np.testing.assert_allclose(numpy(model(tensor([tiny.IDS])))[0], expected, atol=1e-4)
    save_adapter(model, tmp_path / "adapter")
    other = load(tuning.ADAPTERS[name][0])
    load_adapter(other, tmp_path / "adapter")
    pco.models.save(model, tmp_path / "whole")
    for own in (other, pco.models.load(tmp_path / "whole")):
        assert_same_bits(logits_of(own), logits_of(model))
    merge_lora(model)
    assert list(model.state_dict()) == list(load(tuning.ADAPTERS[name][0]).state_dict())
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)


@pytest.mark.parametrize("name", list(tuning.ADAPTERS)[:6])
def test_saving_gives_the_tensors_of_peft(adapted, tmp_path, name):
    save_adapter(adapted(name)[0], tmp_path)
    found, expected = (load_file(folder / WEIGHTS) for folder in (tmp_path, tuning.RECORDS / name))
    expected.pop("base_model.model.lm_head.base_layer.weight", None)
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        assert_same_bits(found[key], array)


@pytest.mark.skipif(
    not importlib.util.find_spec("peft"), reason="needs torch, transformers and PEFT"
)
@each_adapter
def test_peft_opens_what_is_saved(adapted, tmp_path, name):
    model, _ = adapted(name)
    save_adapter(model, tmp_path / "adapter")
    script, out = Path(__file__).with_name("record_peft.py"), tmp_path / "logits.npy"
    subprocess.run(
        [sys.executable, script, "--logits", model.folder, tmp_path / "adapter", out], check=True
    )
    np.testing.assert_allclose(np.load(out), logits_of(model), atol=1e-4)


@pytest.mark.parametrize("name", tuning.TUNED)
@pytest.mark.parametrize("recompute", [False, True])
def test_tuning_follows_the_losses_of_peft(builtins, adapted, name, recompute):
    model, adapters = adapted(name)
    options = {"parameters": list(adapters.values()), "weight_decay": tuning.DECAY}
    optimizer, losses = paddle.optimizer.AdamW(tuning.RATE, **options), []
    for ids, labels in tuning.batches():
        loss = model(tensor(ids), labels=tensor(labels), recompute=recompute)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[1] - 0.5
    np.testing.assert_allclose(losses, recorded(name, "losses"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "granitemoe", "ernie4_5_moe-stacked"])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_loss_of_each_position(builtins, load, case, format):
    """These have a tied head, scaled logits, and a head with a bias."""
    model, labels = load(case, format, dense_format=format), np.array([tiny.IDS])
    labels[0, 5] = -100
    logits = logits_of(model).astype(float)
    expected = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), np.roll(tiny.IDS, -1)]
    expected[[4, -1]] = 0
    for reduction, right in {
        "none": [expected],
        "sum": expected.sum(),
        "mean": expected.sum() / 12,
    }.items():
        found = model(tensor([tiny.IDS]), labels=tensor(labels), reduction=reduction)
        np.testing.assert_allclose(numpy(found), right, atol=1e-4)
    with pytest.raises(ValueError, match="labels must be from 0 to 39"):
        model(tensor([[1, 2]]), labels=tensor([[1, 40]]))


def test_the_loss_under_to_static(adapted):
    (model, adapters), ids, found = adapted("moe"), tensor([tiny.IDS]), []
    for _ in range(2):
        loss = model(ids, labels=ids, reduction="sum")
        loss.backward()
        found.append([numpy(loss), *(numpy(own.grad) for own in adapters.values())])
        model.clear_gradients()
        model = paddle.jit.to_static(model, full_graph=True)
        model.train()
    for plain, traced in zip(*found):
        assert experts.error(traced, plain) < 1e-5
    model.eval()
    with pytest.raises(ValueError, match="no gradients in evaluation mode"):
        model(ids, labels=ids)
    with paddle.no_grad():
        assert float(model(ids, labels=ids, reduction="sum")) == pytest.approx(found[0][0], 1e-5)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_recompute_gives_the_same_gradients_and_random_numbers(builtins, load, format):
    stored = bfloat16 if builtins == "cpu" else np.float32  # Both then compute in float32.
    model, ids, found = load("gpt_oss", format, stored=stored), tensor([tiny.IDS]), []
    # Where Paddle's GPU kernels run through the host, they do not draw from the GPU's generator.
    dropout = 0.2 if builtins == "cpu" else 0
    adapters = add_lora(model, ["*_proj", "*.experts"], dropout=dropout).values()
    for parameter in adapters:
        parameter.set_value(paddle.randn(parameter.shape) / 8)
    for recompute in (False, True):
        paddle.seed(0)
        model.train()
        loss = model(ids, labels=ids, recompute=recompute)
        model.eval()
        loss.backward()
        assert not any(layer.training for layer in model.sublayers())
        found.append([numpy(own.grad) for own in adapters] + [numpy(paddle.rand([2]))])
        model.clear_gradients()
    for plain, again in zip(*found):
        assert plain.any()
        assert experts.error(again, plain) < 1e-4


@pytest.mark.parametrize("name", ["moe", "keys-alone", "patterns"])
def test_generating_replays_the_adapters(builtins, adapted, name):
    model, _ = adapted(name)
    assert pco.models.generation._can_replay(model)
    (tokens,) = pco.models.generate(model, [tiny.IDS], max_new_tokens=8)
    logits = numpy(model(tensor([tiny.IDS + tokens])))[0]
    assert tokens == logits.argmax(1)[len(tiny.IDS) - 1 : -1].tolist()


@pytest.mark.parametrize("format", [None, "nvfp4", "int8"])
def test_copies_of_the_head_and_the_embedding_are_passed_over(load, tmp_path, format):
    folder = shutil.copytree(tuning.RECORDS / "patterns", tmp_path / "adapter")
    name = "model.embed_tokens.weight"
    in_tensors(lambda t: t | {f"base_model.model.{name}": tiny.tensors("qwen2")[name]})(folder)
    assert "lm_head.lora_A" in load_adapter(load("qwen2", dense_format=format), folder)


def test_saved_files_have_the_usual_mode_and_name_the_model(adapted, tmp_path):
    model = adapted("dense")[0]
    save_adapter(model, tmp_path)
    assert (tmp_path / WEIGHTS).stat().st_mode == (tmp_path / CONFIG).stat().st_mode
    assert json.loads((tmp_path / CONFIG).read_text())["base_model_name_or_path"] == str(
        model.folder
    )


def test_loading_again_fills_the_same_parameters(adapted):
    model, adapters = adapted("moe")
    expected = logits_of(model)
    for parameter in adapters.values():
        parameter.set_value(parameter * 0)
    again = load_adapter(model, tuning.RECORDS / "moe")
    assert list(map(id, again.values())) == list(map(id, adapters.values()))
    assert_same_bits(logits_of(model), expected)
    with pytest.raises(
        ValueError, match=r"q_proj' has an adapter of rank 2 and alpha 3.0, but .* has none"
    ):
        load_adapter(model, tuning.RECORDS / "moe-0.18.1")


def in_config(**settings):
    def change(folder):
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | settings)
        )

    return change


def in_tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


DAMAGE = {
    "use_dora=True": in_config(use_dora=True),
    "bias='all'": in_config(bias="all"),
    "modules_to_save": in_config(modules_to_save=["lm_head"]),
    "init_lora_weights='pissa'": in_config(init_lora_weights="pissa"),
    "alora_invocation_tokens": in_config(alora_invocation_tokens=[3]),
    "an_option_of_the_future": in_config(an_option_of_the_future=1),
    "peft_type='IA3'": in_config(peft_type="IA3"),
    "is malformed": in_config(rank_pattern={"(": 1}),
    "must be floats of shape": in_config(r=2**16),
    "must be finite": in_tensors(lambda t: {k: v * np.nan for k, v in t.items()}),
    "differs from the model's": in_tensors(
        lambda t: t | {"base_model.model.lm_head.weight": np.ones((40, 32), "f4")}
    ),
    "has no lora_B": in_tensors(lambda t: {k: v for k, v in t.items() if "v_proj.lora_B" not in k}),
    "is no LoRA matrix": in_tensors(lambda t: {k.replace(".1.", ".7."): v for k, v in t.items()}),
    "is cut short": lambda folder: (folder / WEIGHTS).write_bytes(b"\0" * 9),
    "holds a pickle": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "is missing": lambda folder: (folder / CONFIG).unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_adapter_that_cannot_be_loaded_leaves_the_model_alone(load, tmp_path, message):
    folder, model = shutil.copytree(tuning.RECORDS / "moe", tmp_path / "adapter"), load("qwen3_moe")
    DAMAGE[message](folder)
    names = list(model.state_dict())
    with pytest.raises(ValueError, match=f"load_adapter: .*{message}"):
        load_adapter(model, folder)
    assert list(model.state_dict()) == names


def test_the_adapter_of_a_tied_head_is_not_merged_into_the_embedding(load):
    model = load("llama")
    add_lora(model, ["lm_head", "*.q_proj"])
    names = list(model.state_dict())
    with pytest.raises(ValueError, match="'lm_head' shares its weight"):
        merge_lora(model)
    assert list(model.state_dict()) == names
