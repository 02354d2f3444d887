"""load and save: quantized weights, folders that do not fit, and the Hub."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import tiny
from paddle_custom_ops.formats.quantized_layer import QuantizedLayer
from support import assert_same_bits, experts, numpy, tensor

E4M3 = ml_dtypes.float8_e4m3fn


def logits(model):
    with paddle.no_grad():
        return numpy(model(tensor([tiny.IDS])))[0]


def formats(model):
    """By the last part of each quantized layer's name."""
    return {
        name.rpartition(".")[2]: q.format
        for name, layer in model.named_sublayers()
        if isinstance(layer, QuantizedLayer)
        for q in layer._weights().values()
    }


def loaded(folder, case, tensors, *arguments, config=(), **options):
    config = tiny.record(case)["config"] | dict(config)
    return pco.models.load(tiny.write(folder, config, tensors), *arguments, **options)


def is_mlp(name):
    return re.search(r"(gate|up|down)_proj(\.weight)?$|\.w\d\.weight|put_linear", name)


def is_dense(name):
    return re.search(r"([qkvo]_proj|embed_tokens|lm_head)\.weight", name)


def rounded(weight, format, is_transposed=False):
    if is_transposed:
        return rounded(weight.swapaxes(1, 2).copy(), format).swapaxes(1, 2)
    return numpy(pco.dequantize(pco.quantize(tensor(weight), format)))


@pytest.mark.parametrize("case", ["llama-biased", "mixtral", "ernie4_5_moe", "gpt_oss"])
def test_fp8_activations(load, tmp_path, case):
    """They are for the blocks' matrices, and are saved. Each step rounds as the whole pass does."""
    model = load(case, "fp8_e4m3", activations="fp8")
    for name, layer in model.named_sublayers():
        if isinstance(layer, QuantizedLayer):
            rounds = ".layers." in name
            assert layer.activations == ("fp8" if rounds else None)
            assert {isinstance(q.group_size, tuple) for q in layer._weights().values()} == {rounds}
    found = logits(model)
    (new,) = pco.models.generate(model, [tiny.IDS[:4]], max_new_tokens=1, eos_token_id=[])
    assert new == [found[3].argmax()]
    pco.models.save(model, tmp_path / "saved")
    assert_same_bits(logits(pco.models.load(tmp_path / "saved")), found)
    for layer in model.sublayers():
        if isinstance(layer, QuantizedLayer):
            layer.activations = None
    assert 0.003 < experts.error(found, logits(model)) < 0.5
    pco.models.save(model, tmp_path / "saved")
    assert_same_bits(logits(pco.models.load(tmp_path / "saved", activations="fp8")), found)


@pytest.mark.parametrize("formats", [{}, {"format": "nvfp4", "dense_format": "int8"}], ids=str)
def test_fp8_activations_need_fp8_weights(load, tmp_path, formats):
    pco.models.save(load("mixtral", **formats), tmp_path / "saved")
    with pytest.raises(ValueError, match="needs weights in fp8_e4m3, but the model has none"):
        load("mixtral", **formats, activations="fp8")
    with pytest.raises(ValueError, match="needs weights in fp8_e4m3, but the model has none"):
        pco.models.load(tmp_path / "saved", activations="fp8")


@pytest.mark.parametrize(
    "case",
    ["llama-biased", "mixtral", "granitemoe", "ernie4_5_moe", "qwen3_moe-stacked", "gpt_oss"],
)
@pytest.mark.parametrize(
    ("format", "dense_format", "dense"),
    [("nvfp4", "mxfp8", "mxfp8"), ("mxfp4", None, "fp12_e4m7"), ("fp8_e4m3", "float", None)],
)
def test_quantizing_while_loading(tmp_path, case, format, dense_format, dense):
    """It gives the float model whose weights were rounded, and leaves the routers alone."""
    tensors = tiny.tensors(case)
    model = loaded(tmp_path, case, tensors, format, dense_format=dense_format)
    for name, weight in tensors.items():
        if is_mlp(name):
            tensors[name] = rounded(weight, format, case == "gpt_oss")
        elif is_dense(name) and dense:
            tensors[name] = rounded(weight, dense)
    np.testing.assert_allclose(logits(model), logits(loaded(tmp_path, case, tensors)), atol=1e-4)
    assert formats(model).get("q_proj") == formats(model).get("lm_head") == dense


def in_block_fp8(name, weight):
    """As DeepSeek and Qwen publish them. Returns the tensors and the values."""
    n, k = weight.shape
    scales = np.abs(weight).reshape(n // 16, 16, k // 16, 16).max((1, 3)) / np.float32(448)
    each = scales.repeat(16, 0).repeat(16, 1)
    codes = (weight / each).astype(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, codes.astype(np.float32) * each


def in_nvfp4(name, weight):
    """As ModelOpt does, with a scale for the activations."""
    q = pco.quantize(tensor(weight), "nvfp4")
    return {
        name: numpy(q.codes),
        f"{name}_scale": numpy(q.scales).view(E4M3).reshape(len(weight), -1),
        f"{name}_scale_2": numpy(q.outer_scales)[0, :1],
        name.replace("weight", "input_scale"): np.float32([3]),
    }, numpy(pco.dequantize(q))


def in_mxfp4(name, weight):
    """As gpt-oss's experts are."""
    q = pco.quantize(tensor(weight.swapaxes(1, 2).copy()), "mxfp4")
    return {
        f"{name}_blocks": numpy(q.codes).reshape(*q.shape[:2], -1, 16),
        f"{name}_scales": numpy(q.scales).reshape(*q.shape[:2], -1),
    }, numpy(pco.dequantize(q)).swapaxes(1, 2)


PUBLISHED = {
    "qwen3_moe": (in_block_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    "mixtral": (in_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "gpt_oss": (in_mxfp4, {"quant_method": "mxfp4"}),
}


def published(case):
    """The stored tensors, their values, and what the config says of them."""
    encode, scheme = PUBLISHED[case]
    stored, values = tiny.tensors(case), tiny.tensors(case)
    for name in values:
        if is_mlp(name) or (case != "gpt_oss" and name.endswith("_proj.weight")):
            parts, values[name] = encode(name, stored.pop(name))
            stored |= parts
    stored["model.layers.0.self_attn.k_scale"] = np.float32([2])
    return stored, values, {"quantization_config": scheme}


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_quantized_checkpoint_stays_as_stored(builtins, tmp_path, case):
    stored, values, config = published(case)
    model = loaded(tmp_path, case, stored, config=config)
    assert formats(model)["experts"] == {"qwen3_moe": "fp8_e4m3", "mixtral": "nvfp4"}.get(
        case, "mxfp4"
    )
    np.testing.assert_allclose(logits(model), logits(loaded(tmp_path, case, values)), atol=1e-4)


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_format_quantizes_a_quantized_checkpoint_again(tmp_path, case):
    stored, values, config = published(case)
    model = loaded(tmp_path, case, stored, "mxfp8", dense_format="float", config=config)
    expected = loaded(tmp_path, case, values, "mxfp8", dense_format="float")
    np.testing.assert_allclose(logits(model), logits(expected), atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "granitemoe", "ernie4_5_moe", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_saved_model_is_the_same(builtins, load, tmp_path, rng, case, format):
    (tmp_path / case).mkdir()
    (tmp_path / case / "tokenizer.json").write_text("its tokenizer")
    model = load(case, format, stored=ml_dtypes.bfloat16, generation={"repetition_penalty": 1.5})
    for parameter in pco.quantization.add_lora(model, ["*.v_proj"], rank=2).values():
        parameter.set_value(rng.standard_normal(parameter.shape, np.float32) / 4)
    shutil.rmtree(model.folder)
    pco.models.save(model, tmp_path / "saved")
    copy = pco.models.load(tmp_path / "saved")
    assert (copy.folder / "tokenizer.json").read_text() == "its tokenizer"
    assert formats(copy) == formats(model)
    assert_same_bits(logits(copy), logits(model))
    tokens = [pco.models.generate(m, [tiny.IDS], max_new_tokens=8) for m in (model, copy)]
    assert tokens[0] == tokens[1]
    assert copy._precision() == model._precision()
    with pytest.raises(ValueError, match="quantize_model"):
        pco.models.load(tmp_path / "saved", "mxfp4")


def test_a_tied_head_shares_its_memory(load):
    model = load("granitemoe")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model = load("granitemoe", "nvfp4")
    head, table = model.lm_head.quantized_weight(), model.model.embed_tokens.quantized_weight()
    assert head.codes.data_ptr() == table.codes.data_ptr()


def test_layers_have_transformers_names(load):
    for case in "qwen3", "llama-biased", "mixtral-stacked", "granitemoe-stacked":
        assert set(load(case).state_dict()) == set(tiny.record(case)["shapes"])


def test_what_transformers_ignores_is_ignored(tmp_path):
    case = "ernie4_5_moe"
    names = ["model.mtp_block.0.mlp.up_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    tensors = tiny.tensors(case) | dict.fromkeys(names, np.ones((2, 2), "f4"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert loaded(tmp_path, case, tensors)._settings.is_tied
    np.testing.assert_allclose(
        logits(loaded(tmp_path, case, tensors)), tiny.logits(case), atol=1e-4
    )


def test_a_stored_head_that_differs_is_not_tied(load, tmp_path):
    model = load("llama-3", changes={"tie_word_embeddings": True})
    pco.models.save(model, tmp_path / "saved")
    for found in model, pco.models.load(tmp_path / "saved"):
        np.testing.assert_allclose(logits(found), tiny.logits("llama-3"), atol=1e-4)


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    tensors = tiny.tensors("llama")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    found = logits(loaded(tmp_path, "llama", tensors))
    np.testing.assert_allclose(found, tiny.logits("llama"), atol=1e-4)


EXPERT = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.embed_tokens.weight", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        (EXPERT, None, "is missing"),
        (EXPERT.replace(".3.", ".4."), np.ones((48, 32), "f4"), "is left over"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(32, "f4"), "is left over"),
        ("model.layers.2.input_layernorm.weight", np.ones(32, "f4"), "is left over"),
        (EXPERT, np.ones((32, 48), "f4"), r"must have shape \[48, 32\], but has \[32, 48\]"),
        ("model.norm.weight", np.ones(32), "must not be float64"),
        (Q_PROJ, np.full((32, 32), np.nan, "f4"), "cannot be quantized"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, value, message):
    tensors = {k: v for k, v in (tiny.tensors("mixtral") | {name: value}).items() if v is not None}
    with pytest.raises(ValueError, match=f"load: '{re.escape(name)}' in .* {message}"):
        loaded(tmp_path, "mixtral", tensors, "mxfp8")


@pytest.mark.parametrize("name", [Q_PROJ, EXPERT, "model.layers.0.block_sparse_moe.gate.weight"])
def test_a_wider_matrix_is_not_rounded(tmp_path, name):
    wide = {name: tiny.tensors("mixtral")[name] * np.float32(1.003)}
    expected = logits(loaded(tmp_path / "wide", "mixtral", tiny.tensors("mixtral") | wide))
    assert np.abs(expected - tiny.logits("mixtral")).max() > 1e-4
    model = loaded(
        tmp_path / "mixed", "mixtral", tiny.tensors("mixtral", ml_dtypes.bfloat16) | wide
    )
    pco.models.save(model, tmp_path / "saved")
    for found in model, pco.models.load(tmp_path / "saved"):
        np.testing.assert_allclose(logits(found), expected, atol=1e-5)


def test_a_dtype_outlasts_a_save(load, tmp_path):
    pco.models.save(load("qwen3_moe", "nvfp4", stored=ml_dtypes.bfloat16), tmp_path / "saved")
    pco.models.save(pco.models.load(tmp_path / "saved", dtype="float32"), tmp_path / "saved")
    model = pco.models.load(tmp_path / "saved")
    assert model._precision().weights == "float32"
    assert {p.dtype for p in model.parameters()} == {paddle.float32}


def test_a_save_hides_no_checkpoint_and_keeps_no_other_model_s_template(load, tmp_path):
    folder = load("llama").folder
    with pytest.raises(ValueError, match="save: folder must not hold a published checkpoint"):
        pco.models.save(pco.models.load(folder), folder)
    for name in "chat_template.jinja", "tokenizer.json":
        (folder / name).touch()
        pco.models.save(pco.models.load(folder), tmp_path / "saved")
        (folder / name).unlink()
    assert not (tmp_path / "saved/chat_template.jinja").exists()


@pytest.mark.parametrize("case", ["ernie4_5_moe", "gpt_oss"])
def test_a_model_may_be_cast(load, case):
    model = load(case)
    model.to(dtype="bfloat16")
    np.testing.assert_allclose(logits(model), tiny.logits(case), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("llama", {"model_type": "gemma3"}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}),
        ("llama", {"num_key_value_heads": 3}),
        ("llama", {"num_hidden_layers": 10**9}),
        ("llama", {"head_dim": 512}),
        ("llama", {"hidden_size": "32"}),
        ("llama", {"rms_norm_eps": None}),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3", {"layer_types": ["full_attention"]}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("gpt_oss", {"swiglu_limit": 6.0}),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_named(load, case, change):
    (name,) = change
    with pytest.raises(ValueError, match=f"load: .*{name.replace('scaling', 'type')}"):
        load(case, changes=change)


def test_yarn_extends_the_context(load):
    model = load("qwen3", changes={"max_position_embeddings": 64})
    pco.models.stream(model, [1], max_new_tokens=255)
    with pytest.raises(ValueError, match="only 256"):
        pco.models.stream(model, [1], max_new_tokens=256)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name_or_folder": 1}, TypeError, "name_or_folder"),
        ({"name_or_folder": "./missing"}, ValueError, "name_or_folder must be a folder"),
        ({"format": "int3"}, ValueError, "format must be one of"),
        ({"dense_format": 4}, TypeError, "dense_format"),
        ({"dtype": "float64"}, TypeError, "dtype"),
        ({}, ValueError, "config.json is missing"),
    ],
)
def test_wrong_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=f"load: .*{message}"):
        pco.models.load(**{"name_or_folder": tmp_path, **arguments})


def test_the_hub(tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    folder = tiny.write(tmp_path, tiny.short_config("llama"), tiny.tensors("llama"))

    def download(name, allow_patterns):
        if name != "some/name":
            raise OSError("not found")
        asked.append(allow_patterns)
        return str(folder)

    monkeypatch.setattr(hub, "snapshot_download", download)
    np.testing.assert_allclose(
        logits(pco.models.load("some/name")), tiny.logits("llama"), atol=1e-4
    )
    with pytest.raises(ValueError, match="its download failed: not found"):
        pco.models.load("another/name")
    asked.clear()
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3"}))
    with pytest.raises(ValueError, match="gemma3"):
        pco.models.load("some/name")
    assert asked == [["config.json"]]
