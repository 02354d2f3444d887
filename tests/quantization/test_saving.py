"""save and load."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import load_file, save_file

import load_peak
import paddle_custom_ops as pco
import support
from paddle_custom_ops.formats.schemes import FORMATS
from paddle_custom_ops.quantization import (
    QuantizedLinear,
    _files,
    _saved_folder,
    load,
    quantize_model,
    save,
)
from support import assert_same_bits, bfloat16, numpy, programs, random_bits, tensor

MANIFEST = "quantized_model.json"


class Model(nn.Layer):
    def __init__(self, width=48):
        super().__init__()
        self.embedding = nn.Embedding(5, 32)
        self.up = nn.Linear(32, width)
        self.down = nn.Linear(width, 32, bias_attr=False)
        self.norm = nn.BatchNorm1D(32)
        self.head = nn.Linear(32, 3)
        self.register_buffer("steps", tensor([0], np.int64))
        self.register_buffer("positions", tensor(np.arange(32, dtype=np.float32)), False)
        self.eval()

    def forward(self, ids):
        return self.head(self.norm(self.down(self.up(self.embedding(ids) + self.positions))))


class Holder(nn.Layer):
    def __init__(self, **buffers):
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)


def randomized(model, seed=0):
    rng = np.random.default_rng(seed)
    for value in model.state_dict().values():
        value.set_value(rng.uniform(1, 2, value.shape).astype(numpy(value).dtype))
    return model


def quantized(format="fp8_e4m3", seed=0, layers="linear", **options):
    model = randomized(Model(), seed)
    quantize_model(model, format, skip=["head"], layers=layers, **options)
    return model


def lazily(build, *arguments):
    with paddle.LazyGuard():
        return build(*arguments)


def loaded(folder, build=Model):
    model = lazily(build)
    load(model, folder)
    return model


def state_of(model):
    return {name: numpy(value) for name, value in model.state_dict().items()}


def assert_state(model, expected):
    state = state_of(model)
    assert state.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_bits(state[name], array)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shard_in(folder):
    (shard,) = folder.glob("*/*.safetensors")
    return shard


TARGETS = {
    "lazy": lambda: lazily(Model),
    "float": Model,
    "quantized otherwise": lambda: quantized("fp6_e2m3", seed=1, group_size=8),
    "quantized alike": lambda: quantized(seed=1),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layers", ["linear", "auto"])
def test_a_loaded_model_computes_the_same(builtins, tmp_path, target, layers):
    original, model = quantized(layers=layers), TARGETS[target]()
    kept = [model.head.weight, model.up.bias]
    save(original, tmp_path / "new/folder")
    load(model, str(tmp_path / "new/folder"))
    assert_state(model, state_of(original))
    assert [type(layer) for layer in model.children()] == list(map(type, original.children()))
    assert not model.up.training
    ids = tensor([4, 0, 2])
    assert_same_bits(model(ids), numpy(original(ids)))
    for each in (model, original):
        each(ids).sum().backward()
    for parameter, expected in zip(kept, [original.head.weight, original.up.bias]):
        assert_same_bits(parameter.grad, numpy(expected.grad))


@pytest.mark.parametrize(
    ("format", "group_size"),
    [*((format, {"nvfp4": 16}.get(format, 32)) for format in FORMATS), ("fp8_e4m3", (5, 16))],
)
def test_every_format(device, rng, tmp_path, format, group_size):
    q = pco.quantize(tensor(rng.standard_normal((7, 96)), np.float16), format, group_size)
    save(nn.Sequential(QuantizedLinear.from_quantized(q)), tmp_path)
    model = loaded(tmp_path, lambda: nn.Sequential(nn.Linear(96, 7, bias_attr=False)))
    found = model[0].quantized_weight()
    assert (found.format, found.group_size) == (format, group_size)
    assert found.codes.place.is_gpu_place() == (device == "gpu")
    assert_same_bits(pco.dequantize(found), numpy(pco.dequantize(q)))


def test_published_experts(device, tmp_path):
    """They are interleaved, which the float layer that they replace is not."""
    weights = pco.quantization.read_checkpoint(Path(__file__).parent / "checkpoints/gpt-oss")
    gate_up, down = (weights[f"model.layers.0.mlp.experts.{n}_proj"] for n in ("gate_up", "down"))
    experts = pco.moe.GatedExperts.from_quantized(gate_up, down, interleaved=True)
    save(nn.Sequential(experts), tmp_path)
    model = loaded(tmp_path, lambda: nn.Sequential(pco.moe.GatedExperts(2, 32, 32)))
    assert_state(model[0], state_of(experts))
    assert "gate_up_interleaved_v2_mxfp4_g32_codes" in model[0].state_dict()


@pytest.mark.filterwarnings("ignore:this reads the weight")
def test_interleaved_experts_show_their_weights_gate_first(rng, tmp_path):
    gate_up, down = (
        pco.quantize(tensor(rng.random(s, np.float32))) for s in [(2, 8, 6), (2, 6, 4)]
    )
    biases = {
        "gate_up_bias": tensor(rng.random((2, 8), np.float32)),
        "down_bias": paddle.ones([2, 6]),
    }
    experts = pco.moe.GatedExperts.from_quantized(gate_up, down, interleaved=True, **biases)
    save(nn.Sequential(experts), tmp_path)
    (own,) = loaded(tmp_path, lambda: nn.Sequential(pco.moe.GatedExperts(2, 6, 4, bias=True)))
    inputs = tensor(rng.random((3, 6), np.float32)), pco.moe.route(paddle.zeros([3, 2]), 2)
    biases = {name: getattr(own, name) for name in biases}
    in_floats = pco.moe.fused_experts(*inputs, own.gate_up_proj, own.down_proj, **biases)
    assert_same_bits(own(*inputs), numpy(experts(*inputs)))
    np.testing.assert_allclose(numpy(in_floats), numpy(experts(*inputs)), 1e-5)


def test_both_versions_as_the_manual_specifies_them(device, tmp_path):
    """Folders of this form exist, so this test must never change."""
    weight = {"shape": [1, 16], "dtype": "float32", "format": "nvfp4", "group_size": 16}
    manifest = {
        "version": 1,
        "layers": {"0": {"weight": weight}, "1": {"weight": weight}},
        "aliases": {
            "1.bias": "0.bias",
            **{f"1.weight.{p}": f"0.weight.{p}" for p in ("codes", "scales", "outer_scales")},
        },
    }
    arrays = {
        "0.weight.codes": np.full((1, 8), 0x72, np.uint8),
        "0.weight.scales": np.uint8([[0x40]]),
        "0.weight.outer_scales": np.float32([[3, 4]]),
        "0.bias": np.float32([5]),
    }
    save_file(arrays, tmp_path / "a.safetensors")
    (tmp_path / MANIFEST).write_text(json.dumps({**manifest, "shards": ["a.safetensors"]}))
    model = loaded(tmp_path, lambda: nn.Sequential(*[nn.Linear(16, 1)] * 2))
    assert numpy(pco.dequantize(model[1].quantized_weight())).tolist() == [[1.5, 9] * 8]
    assert numpy(model[1].bias).tolist() == [5]

    save(model, tmp_path)
    shard = shard_in(tmp_path)
    shards = [str(shard.relative_to(tmp_path))]
    checksums = {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
    added = {"version": 2, "shards": shards, "settings": {}, "checksums": checksums}
    assert json.loads((tmp_path / MANIFEST).read_text()) == {**manifest, **added}
    assert load_file(shard).keys() == arrays.keys()
    for name, array in load_file(shard).items():
        assert_same_bits(array, arrays[name])


def tied(tie=True, share=True):
    layers = [nn.Linear(32, 32) for _ in range(6)]
    if tie:
        layers[1].weight, layers[5].weight = layers[0].weight, layers[4].weight
    if share:
        layers[3] = layers[2]
    return nn.Sequential(*layers)


def save_tied(folder, **options):
    model = randomized(tied(**options))
    quantize_model(model, skip=["4", "5"])
    save(model, folder)
    return model


def test_ties_and_shared_layers_are_stored_once_and_kept(tmp_path):
    original, model = save_tied(tmp_path), loaded(tmp_path, tied)
    assert_state(model, state_of(original))
    assert model[0].quantized_weight().codes is model[1].quantized_weight().codes
    assert model[2] is model[3]
    assert model[4].weight is model[5].weight
    assert sum(array.size == 32 * 32 for array in load_file(shard_in(tmp_path)).values()) == 3


def test_parameters_that_the_model_does_not_tie_get_their_own_memory(tmp_path):
    original, model = save_tied(tmp_path), loaded(tmp_path, lambda: tied(False, False))
    model[4].weight.set_value(np.zeros((32, 32), np.float32))
    assert_same_bits(model[5].weight, numpy(original[5].weight))


@pytest.mark.parametrize(
    ("option", "words"), [("tie", r"ties '[45].weight'"), ("share", "layer '3'")]
)
def test_a_tie_that_the_saved_model_lacked_is_refused(tmp_path, option, words):
    save_tied(tmp_path, **{option: False})
    with pytest.raises(ValueError, match=words):
        loaded(tmp_path, tied)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_every_dtype_keeps_its_bits(device, rng, tmp_path, shape):
    arrays = {np.dtype(d).name + "s": random_bits(rng, shape, d) for d in support.DTYPES}
    save(Holder(**{name: tensor(array) for name, array in arrays.items()}), tmp_path)
    model = Holder(**{name: tensor(np.zeros_like(array)) for name, array in arrays.items()})
    load(model, tmp_path)
    assert_state(model, arrays)
    for name, array in load_file(shard_in(tmp_path)).items():
        assert_same_bits(array, arrays[name])


def test_views(tmp_path):
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    save(Holder(a=tensor(x).t(), b=tensor(x)[1:], c=tensor(x)), tmp_path)
    model = Holder(a=tensor(0 * x), b=tensor(0 * x)[1:], c=tensor(0 * x).t())
    load(model, tmp_path)
    assert_state(model, {"a": x.T, "b": x[1:], "c": x})


@pytest.mark.parametrize(("saved", "built"), [(bfloat16, np.float32), (np.float32, bfloat16)])
def test_the_model_keeps_the_dtype_that_it_was_built_in(device, rng, tmp_path, saved, built):
    q = pco.quantize(tensor(rng.standard_normal((4, 8)), saved))
    bias = rng.standard_normal(4).astype(saved)
    embedding = pco.quantization.QuantizedEmbedding.from_quantized(q)
    save(nn.Sequential(embedding, QuantizedLinear.from_quantized(q, tensor(bias))), tmp_path)
    paddle.set_default_dtype(np.dtype(built).name)
    try:
        model = lazily(lambda: nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4)))
    finally:
        paddle.set_default_dtype("float32")
    load(model, tmp_path)
    assert_same_bits(model[1].bias, bias.astype(built))
    assert_same_bits(model[1].quantized_weight().scales, numpy(q.scales))
    assert_same_bits(model[0](tensor([0, 1, 2, 3])), numpy(pco.dequantize(q, np.dtype(built).name)))


def test_a_buffer_that_gets_its_shape_with_its_first_value(tmp_path):
    def build():
        return Holder(set=nn.Layer().create_tensor(), unset=nn.Layer().create_tensor())

    model = build()
    model.set = tensor([1.0, 2.0], np.float32)
    save(model, tmp_path)
    assert loaded(tmp_path, build).set.tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore:The program will return to single-card")
def test_data_parallel_is_left_out_of_the_names(tmp_path):
    model = quantized()
    save(paddle.DataParallel(model), tmp_path)
    assert_state(loaded(tmp_path), state_of(model))


def test_a_model_with_values_stays_on_its_device(gpu, tmp_path):
    paddle.set_device("cpu")
    original, on_cpu = quantized(), Model()
    paddle.set_device("gpu")
    on_gpu = Model()
    save(original, tmp_path)
    load(on_cpu, tmp_path)
    paddle.set_device("cpu")
    load(on_gpu, tmp_path)
    for model in (on_cpu, on_gpu):
        assert_state(model, state_of(original))
        assert {t.place.is_gpu_place() for t in model.state_dict().values()} == {model is on_gpu}


def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"save: model's 'embedding\.weight' .* LazyGuard"):
        save(lazily(Model), tmp_path)
    with pytest.raises(TypeError, match=r"save: model's 'z' .* complex64"):
        save(Holder(z=tensor([1j], np.complex64)), tmp_path)
    model = Model()
    with programs.static_program(), pytest.raises(ValueError, match="only in dygraph"):
        save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def in_manifest(change):
    def damage(folder):
        content = json.loads((folder / MANIFEST).read_text())
        change(content)
        (folder / MANIFEST).write_text(json.dumps(content))

    return damage


def in_weight(**fields):
    return in_manifest(lambda content: content["layers"]["down"]["weight"].update(fields))


def in_shard(name, array):
    def damage(folder):
        arrays = load_file(shard_in(folder)) | {name: array}
        save_file({k: v for k, v in arrays.items() if v is not None}, shard_in(folder))

    return damage


def zero_the_tail(folder):
    shard_in(folder).write_bytes(shard_in(folder).read_bytes()[:-900] + bytes(900))


DAMAGES = {
    "a tail of zeros": (zero_the_tail, "00001.safetensors is damaged"),
    "no checksums": (in_manifest(lambda m: m.update(checksums={})), "wrong checksum"),
    "no folder": (shutil.rmtree, f"{MANIFEST} is missing"),
    "no shard": (lambda f: shard_in(f).unlink(), "00001.safetensors is missing"),
    "a short shard": (lambda f: os.truncate(shard_in(f), 3000), "00001.safetensors is cut short"),
    "a short manifest": (lambda f: os.truncate(f / MANIFEST, 50), "is not valid JSON"),
    "a later version": (in_manifest(lambda m: m.update(version=3)), "has version 3"),
    "no layers": (in_manifest(lambda m: m.pop("layers")), "malformed"),
    "no weights": (in_manifest(lambda m: m["layers"].update(up={})), "layer 'up' needs weights"),
    "a shard outside": (in_manifest(lambda m: m.update(shards=["../a"])), "a file inside"),
    "a shard twice": (in_manifest(lambda m: m.update(shards=m["shards"] * 2)), "stored twice"),
    "a wrong alias": (in_manifest(lambda m: m["aliases"].update(a="b")), "wrong alias"),
    "an unknown format": (in_weight(format="int3"), "down.weight in .* 'int3'"),
    "a huge shape": (in_weight(shape=[2**40, 2**40]), "down.weight in .* must have shape"),
    "no group size": (in_weight(group_size=None), "down.weight in .* group_size"),
    "no scales": (in_shard("down.weight.scales", None), "down.weight in .* 'scales'"),
    "FP8": (in_shard("up.weight.codes", np.ones(1, ml_dtypes.float8_e4m3fn)), "float8_e4m3fn"),
    "a tensor less": (in_shard("norm.bias", None), "folder lacks the model's tensor 'norm.bias'"),
    "a tensor more": (in_shard("more", np.ones(1)), "model lacks the saved tensor 'more'"),
    "another shape": (in_shard("head.bias", np.ones(4)), r"'head.bias' is float32 of shape \[3\]"),
    "another dtype": (in_shard("steps", np.ones(1)), "'steps' is int64 .* is float64"),
}


def assert_refused(model, folder, words):
    layers, state = model.sublayers(), state_of(model)
    with pytest.raises(ValueError, match=f"load: .*{words}"):
        load(model, folder)
    assert model.sublayers() == layers
    assert_state(model, state)


@pytest.mark.parametrize("case", DAMAGES)
def test_a_bad_folder_leaves_the_model_unchanged(tmp_path, case):
    damage, words = DAMAGES[case]
    save(quantized(), tmp_path)
    damage(tmp_path)
    assert_refused(Model(), tmp_path, words)


def test_a_model_that_does_not_fit_is_unchanged(tmp_path):
    save(quantized(), tmp_path)
    assert_refused(Model(width=40), tmp_path, "layer 'up' needs weights of the shapes")
    assert_refused(nn.Linear(2, 2), tmp_path, "lacks the saved layer 'up' and 1 more")
    assert_refused(quantized(layers="auto"), tmp_path, "lacks the saved tensor 'embedding.weight'")
    hooked = Model()
    hooked.down.register_forward_post_hook(lambda *_: None)
    assert_refused(hooked, tmp_path, "'down' cannot be quantized: it has forward hooks")


def test_a_failed_read_of_the_last_tensor_leaves_the_model_unchanged(tmp_path, monkeypatch):
    save(quantized(), tmp_path)
    read, remaining = _files.read_tensor, set(load_file(shard_in(tmp_path)))

    def fails_last(op, entry, *arguments, **options):
        remaining.remove(entry.name)
        if not remaining:
            os.truncate(entry.path, 0)
        return read(op, entry, *arguments, **options)

    monkeypatch.setattr(_files, "read_tensor", fails_last)
    assert_refused(Model(), tmp_path, "has changed")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(_saved_folder, "_SHARD_BYTES", 2500)


def test_a_new_save_replaces_only_the_files_of_the_last(small_shards, tmp_path):
    (tmp_path / "quantized_model-notes").mkdir()
    for name in ("config.json", "model.safetensors", "quantized_model-notes/00001.safetensors"):
        (tmp_path / name).write_text(name)
    others = files_in(tmp_path)
    for seed in range(2):
        save(model := quantized(seed=seed), tmp_path)
    assert_state(loaded(tmp_path), state_of(model))
    shards = [tmp_path / name for name in json.loads((tmp_path / MANIFEST).read_text())["shards"]]
    assert len(shards) > 1
    assert files_in(tmp_path).items() >= others.items()
    assert files_in(tmp_path).keys() == {*others, *shards, tmp_path / MANIFEST}
    assert len({stat.S_IMODE(path.stat().st_mode) for path in files_in(tmp_path)}) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_save_that_raises_leaves_the_folder_as_it_was(small_shards, tmp_path, monkeypatch, error):
    save(quantized(), tmp_path)
    before, write = files_in(tmp_path), _files.write_shard

    def fails_second(path, tensors):
        checksums = write(path, tensors)
        if path.stem == "00002":
            raise error
        return checksums

    monkeypatch.setattr(_files, "write_shard", fails_second)
    with pytest.raises(error):
        save(quantized(seed=1), tmp_path)
    assert files_in(tmp_path) == before


# For each step that touches a file, a child is killed there while it saves into a copy of "old".
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
import paddle_custom_ops as pco, paddle

paddle.set_device("cpu")
pco.quantization._saved_folder._SHARD_BYTES = 1
model = paddle.nn.Linear(2, 2)
pco.quantization.load(model, "new")
for step in itertools.count():
    shutil.copytree("old", str(step))
    if os.fork() == 0:
        events = itertools.count()
        def kill(event, _):
            if event.startswith(("open", "os.", "shutil.")) and next(events) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        pco.quantization.save(model, str(step))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_a_save_that_is_killed_at_any_step_leaves_the_old_model_or_the_new(tmp_path):
    models = {"old": randomized(nn.Linear(2, 2), 0), "new": randomized(nn.Linear(2, 2), 1)}
    for name, model in models.items():
        save(model, tmp_path / name)
    printed = subprocess.check_output([sys.executable, "-c", KILLED_SAVES], cwd=tmp_path)
    *killed, last = map(int, printed.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)

    def outcome(folder):
        model = loaded(folder, lambda: nn.Linear(2, 2))
        name = "old" if model.bias.tolist() == models["old"].bias.tolist() else "new"
        assert_state(model, state_of(models[name]))
        save(model, folder)  # It clears what the killed one left.
        assert len(list(folder.iterdir())) == 2
        return name

    outcomes = [outcome(tmp_path / str(step)) for step in range(len(killed))]
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == {"old", "new"}


def test_saves_into_one_folder_take_turns(small_shards, tmp_path):
    """As when every rank of a data-parallel job saves."""
    model = quantized()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [model] * 12, [tmp_path] * 12))
    assert_state(loaded(tmp_path), state_of(model))


def test_a_save_during_a_load_disturbs_neither(small_shards, tmp_path, monkeypatch):
    old, new, read = quantized(), quantized(seed=1), _files.read_tensor
    save(old, tmp_path)

    def saves_first(*arguments, **options):
        save(new, tmp_path)
        return read(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(_files, "read_tensor", saves_first)
        assert_state(loaded(tmp_path), state_of(old))
    assert_state(loaded(tmp_path), state_of(new))
    save(new, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_load_and_a_save_during_a_save_disturb_none(tmp_path, monkeypatch):
    old, new, write = quantized(), quantized(seed=1), _files.write_shard
    save(old, tmp_path)

    def others_first(*arguments):
        monkeypatch.undo()
        assert_state(loaded(tmp_path), state_of(old))
        save(old, tmp_path)
        return write(*arguments)

    monkeypatch.setattr(_files, "write_shard", others_first)
    save(new, tmp_path)
    assert_state(loaded(tmp_path), state_of(new))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save(model := quantized(), "~/q")
    assert [path.name for path in tmp_path.iterdir()] == ["q"]
    assert_state(loaded("~/q"), state_of(model))


def test_loading_takes_little_more_memory_than_the_files():
    support.require_memory_pool()
    size, rise = load_peak.measure(megabytes=150)
    assert 140e6 < size < 160e6
    assert 0.9 * size < rise < 1.2 * size
