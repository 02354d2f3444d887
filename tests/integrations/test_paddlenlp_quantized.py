"""Quantized models of PaddleNLP or paddleformers, against stock ones with rounded weights."""

import importlib
import re
import warnings
from fnmatch import fnmatch

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import stock_models as moe_models
from paddle_custom_ops.integrations.paddlenlp import accelerate, load_quantized, save_quantized
from paddle_custom_ops.quantization import add_lora, quantize_model
from stock_models import (
    FORMERS_1,
    INSTALLED,
    SMALL,
    before_formers_1,
    every_package,
    needs,
    stock,
    token_ids,
)
from support import assert_same_bits, experts, manual, numpy, tensor

TIED = {"tie_word_embeddings": True}
DENSE = {
    "paddlenlp.llama": ("Llama", {}),
    "paddlenlp.llama_tied": ("Llama", TIED),
    "paddlenlp.qwen2_tied": ("Qwen2", TIED),
    "paddlenlp.gemma_tied": ("Gemma", dict(TIED, head_dim=8)),
    "paddlenlp.mistral": ("Mistral", {}),
    "paddleformers.llama": ("Llama", {}),
    "paddleformers.llama_tied": ("Llama", TIED),
}
if not FORMERS_1:  # There it is a model of paddlefleet.
    DENSE["paddleformers.qwen3_tied"] = "Qwen3", dict(TIED, head_dim=8)
MOE = [name for name in moe_models.MODELS if not re.search("deepseek_v2|ernie|stacked", name)]
STACKED = ["paddleformers.gpt_oss", *(name for name in moe_models.MODELS if "stacked" in name)]


def each_of(names):
    return pytest.mark.parametrize("name", [n for n in names if n.split(".")[0] in INSTALLED])


def build(name, **changes):
    if name in MOE:
        model = moe_models.build(name, **changes)
    else:
        (family, settings), classes = DENSE[name], stock(name.split(".")[0])
        config = getattr(classes, f"{family}Config")(**{**SMALL, **settings, **changes})
        model = moe_models.randomize(getattr(classes, f"{family}ForCausalLM")(config))
    model.eval()
    return model


def rounded(name, format):
    """The stock model, with the values that quantizing gives to each matrix but the routers'."""
    model = build(name)
    for key, weight in model.named_parameters():
        if weight.ndim == 2 and not key.endswith(".gate.weight"):
            turned = np.asarray if weight.shape[0] == SMALL["vocab_size"] else np.transpose
            q = pco.quantize(tensor(turned(numpy(weight))), format)
            weight.set_value(np.ascontiguousarray(turned(numpy(pco.dequantize(q)))))
    return model


def quantized(name, format="nvfp4", **changes):
    model = build(name, **changes)
    quantize_model(model, format, layers="auto")
    return model


def logits(model):
    with paddle.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "this reads the weight")
        return numpy(moe_models.as_tuple(model(token_ids()))[0])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5)


def state_bytes(model):
    return sum({id(t): numpy(t).nbytes for t in model.state_dict().values()}.values())


@each_of([*DENSE, *MOE])
def test_auto_takes_everything_but_the_routers(name):
    model, reference = build(name), rounded(name, "nvfp4")
    saved = quantize_model(model, "nvfp4", layers="auto")
    routers = {key: "it is a router, or part of one" for key, _ in reference.named_sublayers()}
    assert saved.left == {key: reason for key, reason in routers.items() if key.endswith(".gate")}
    assert saved == state_bytes(reference) - state_bytes(model)
    assert_close(logits(model), logits(reference))
    if name.endswith("_tied"):
        embedding, head = model.get_input_embeddings(), model.lm_head
        assert embedding.quantized_weight().codes is head.quantized_weight().codes


@pytest.mark.parametrize("accelerate_first", [False, True])
@each_of(MOE)
def test_with_accelerate(name, accelerate_first):
    model = moe_models.switched(build(name)) if accelerate_first else build(name)
    quantize_model(model, "mxfp8", layers="auto")
    assert_close(logits(moe_models.switched(model)), logits(rounded(name, "mxfp8")))


@each_of([*DENSE, *MOE])
def test_the_round_trip(name, tmp_path):
    model = quantized(name)
    save_quantized(model, tmp_path / "model")
    loaded = load_quantized(type(model), tmp_path / "model")
    loaded.eval()
    assert_same_bits(logits(loaded), logits(model))
    assert state_bytes(loaded) == state_bytes(model)


@every_package
@before_formers_1
def test_the_round_trip_keeps_a_cast_and_the_settings_before_formers_1(package, tmp_path):
    model = quantized(f"{package}.llama")
    model.to(dtype="bfloat16")
    model.generation_config.max_new_tokens = 5
    save_quantized(model, tmp_path)
    loaded = load_quantized(type(model), tmp_path)
    assert {parameter.dtype for parameter in loaded.parameters()} == {paddle.bfloat16}
    assert loaded.get_input_embeddings()(token_ids()).dtype == paddle.bfloat16
    assert loaded.generation_config.max_new_tokens == 5


@every_package
def test_the_round_trip_with_adapters_and_another_dtype(package, rng, tmp_path):
    model = quantized(f"{package}.llama_tied")
    for parameter in add_lora(model, ["*.o_proj", "lm_head"], rank=2, alpha=32).values():
        parameter.set_value(rng.normal(0, 0.1, parameter.shape).astype(np.float32))
    save_quantized(model, tmp_path)
    loaded = load_quantized(type(model), tmp_path)
    loaded.eval()
    assert_same_bits(logits(loaded), logits(model))
    narrow = load_quantized(type(model), tmp_path, dtype="bfloat16")
    assert narrow.get_input_embeddings()(token_ids()).dtype == paddle.bfloat16


@every_package
def test_save_pretrained_leaves_a_folder_of_ours_readable(package, tmp_path):
    model = quantized(f"{package}.llama")
    save_quantized(model, tmp_path)
    with pytest.warns(UserWarning, match="from_pretrained will refuse"):
        model.save_pretrained(
            str(tmp_path), **({"save_checkpoint_format": ""} if FORMERS_1 else {})
        )
    with pytest.raises(ValueError, match="Use save_quantized and load_quantized"):
        type(model).from_pretrained(str(tmp_path))
    assert state_bytes(load_quantized(type(model), tmp_path)) == state_bytes(model)


@every_package
@pytest.mark.parametrize("change", [quantize_model, lambda model: add_lora(model, ["*.o_proj"])])
def test_from_pretrained_refuses_a_trainers_checkpoint(package, change, tmp_path):
    checkpoints = importlib.import_module(f"{package}.trainer.unified_checkpoint.utils")
    change(model := build(f"{package}.llama"))
    with pytest.warns(UserWarning, match="from_pretrained will refuse"):
        checkpoints.save_model_config(model, str(tmp_path))
    with pytest.raises(ValueError, match="Use save_quantized and load_quantized"):
        type(model).from_pretrained(str(tmp_path))


@every_package
@pytest.mark.filterwarnings("ignore:this reads the weight")
def test_tying_tied_weights_again_changes_nothing(package):
    model = quantized(f"{package}.llama_tied")
    before = logits(model)
    model.tie_weights()
    assert_same_bits(logits(model), before)


@every_package
def test_loading_makes_no_float_weight(package, tmp_path, monkeypatch):
    model, load, had_values = quantized(f"{package}.llama"), pco.quantization.load, []

    def recording(empty, folder):
        had_values.extend(parameter._is_initialized() for parameter in empty.parameters())
        load(empty, folder)

    save_quantized(model, tmp_path)
    monkeypatch.setattr(pco.quantization, "load", recording)
    load_quantized(type(model), tmp_path)
    assert set(had_values) == {False}


@every_package
@before_formers_1
def test_the_stock_round_trip_is_never_silent_before_formers_1(package, tmp_path):
    model = quantized(f"{package}.llama")
    save_quantized(model, tmp_path / "ours")
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(str(tmp_path / "ours"))
    with pytest.warns(UserWarning, match="from_pretrained will refuse"):
        model.save_pretrained(str(tmp_path / "stock"), safe_serialization=False)
    with pytest.raises(ValueError, match="Use save_quantized and load_quantized"):
        type(model).from_pretrained(str(tmp_path / "stock"))
    with pytest.raises(ValueError, match="folder must hold what save wrote"):
        load_quantized(type(model), tmp_path / "stock")
    state = paddle.load(str(tmp_path / "stock" / "model_state.pdparams"))
    assert model.set_state_dict(state) == ([], [])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "save_pretrained")
        build(f"{package}.llama").save_pretrained(str(tmp_path / "float"))


@every_package
def test_a_head_that_hands_out_its_weight_stays_and_so_does_its_embedding(package):
    model = build(f"{package}.llama_tied")
    model.config.use_fused_linear_cross_entropy = True
    assert quantize_model(model, layers="auto").left == {
        f"{model.base_model_prefix}.embed_tokens": "it shares its weight with lm_head, which stays",
        "lm_head": "its config has use_fused_linear_cross_entropy",
    }


def losses_of(model, parameters):
    model.train()
    optimizer, ids, losses = paddle.optimizer.Adam(0.02, parameters=parameters), token_ids(), []
    for _ in range(15):
        scores = moe_models.as_tuple(model(ids))[0]
        loss = paddle.nn.functional.cross_entropy(scores[:, :-1], ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


@each_of(["paddlenlp.llama_tied", "paddleformers.llama_tied", *MOE])
def test_adapters_train(name):
    model = accelerate(quantized(name)) if name in MOE else quantized(name)
    before = logits(model)
    adapters = add_lora(model, ["*.o_proj", "lm_head"], rank=4)
    assert_same_bits(logits(model), before)
    losses = losses_of(model, list(adapters.values()))
    assert losses[-1] < losses[0] / 2
    assert all(numpy(parameter).any() for parameter in adapters.values())


@each_of([*MOE, *STACKED])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_adapters_run_inside_the_fused_experts(name, format, rng, tmp_path):
    """The reference is the stock model, with the adapters merged into its weights."""
    model, reference = (moe_models.build(name) for _ in "12")
    if format:
        others = set()
        for key, weight in reference.named_parameters():
            if ".experts." not in key:
                others.add(key.rpartition(".")[0])
            elif not key.endswith("bias"):
                q = pco.quantize(tensor(numpy(weight).swapaxes(-1, -2)), format)
                weight.set_value(numpy(pco.dequantize(q)).swapaxes(-1, -2).copy())
        quantize_model(model, format, skip=[key for key in others if not key.endswith("mlp")])
    if name not in STACKED:
        accelerate(model)
    before = logits(reference)
    targets = ["*.experts"] if name in STACKED else ["*.experts.?.*_proj", "*.experts.?.w?"]
    found = [key for key, _ in model.named_sublayers() if any(fnmatch(key, own) for own in targets)]
    for parameter in add_lora(model, found, rank=2).values():
        parameter.set_value(rng.normal(0, 0.05, parameter.shape).astype(np.float32))
    pco.quantization.save_adapter(model, tmp_path)
    pco.quantization.load_adapter(reference, tmp_path)
    pco.quantization.merge_lora(reference)
    assert moe_models.called_ops(lambda: logits(model)).count("pco_moe_adapted_experts") == 2
    errors = [experts.error(logits(model), own) for own in (logits(reference), before)]
    assert errors[0] < 1e-5 < 1e-3 < errors[1]


@needs("paddlenlp")
class TestOnlyPaddleNLP:
    def test_linear_warns_of_deepseeks_subclasses_and_mixtrals_routers(self):
        with pytest.warns(UserWarning, match=r"left deepseek_v3\..* of a subclass of nn.Linear"):
            assert quantize_model(build("paddlenlp.deepseek_v3"), layers="linear") == 0
        with pytest.warns(UserWarning, match=r"the router mixtral\..*\.gate and 1 more"):
            quantize_model(build("paddlenlp.mixtral"), layers="linear")

    def test_a_lora_model_keeps_its_own_layers_and_trains(self):
        from paddlenlp.peft import LoRAConfig, LoRAModel

        config = LoRAConfig(target_modules=[".*o_proj", ".*v_proj"], r=4, lora_alpha=32)
        model = LoRAModel(build("paddlenlp.llama"), config)
        left = quantize_model(model, "nvfp4", layers="auto").left
        assert [name.rpartition(".")[2] for name in left] == ["v_proj", "o_proj"] * 2
        losses = losses_of(model, [p for p in model.parameters() if not p.stop_gradient])
        assert losses[-1] < 0.8 * losses[0]

    def test_generating(self):
        name, options = "paddlenlp.llama_tied", {"max_new_tokens": 6, "eos_token_id": -1}
        options["attention_mask"] = paddle.ones(token_ids().shape, "int64")
        ours, theirs = (
            model.generate(token_ids(), decode_strategy="greedy_search", **options)[0]
            for model in (quantized(name), rounded(name, "nvfp4"))
        )
        assert ours.tolist() == theirs.tolist()

    def test_the_example_in_the_manual(self, tmp_path):
        names = manual.run("paddlenlp.md", "save_quantized(", folder=tmp_path)
        assert names["model"].lm_head.format == "mxfp4"


@needs("paddleformers")
class TestOnlyPaddleformers:
    def test_gpt_oss(self, tmp_path):
        classes = stock("paddleformers")
        config = classes.GptOssConfig(**{**SMALL, **moe_models.GPT_OSS})
        model, reference = (moe_models.randomize(classes.GptOssForCausalLM(config)) for _ in "ab")
        saved = quantize_model(model, "mxfp4", layers="auto", skip=["*attn", "*tokens", "lm_head"])
        assert saved.left["model.layers.0.mlp.router"] == "it is a router, or part of one"
        for name, weight in reference.named_parameters():
            if weight.ndim == 3:
                assert name.rpartition(".")[0] not in saved.left
                q = pco.quantize(tensor(numpy(weight).swapaxes(1, 2)), "mxfp4")
                weight.set_value(np.ascontiguousarray(numpy(pco.dequantize(q)).swapaxes(1, 2)))
        save_quantized(model, tmp_path)
        pco.quantization.load(model, tmp_path)
        for ours in (model, load_quantized(type(model), tmp_path)):
            ours.eval()
            assert_close(logits(ours), logits(reference))
