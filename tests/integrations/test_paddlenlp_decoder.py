"""An accelerated model's attention, norms and `generate`, against the stock ones."""

import copy
import importlib
import pickle
import sys
import threading
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_custom_ops.integrations.paddlenlp import accelerate
from paddle_custom_ops.quantization import quantize_model
from stock_models import (
    DENSE,
    FORMERS_1,
    INSTALLED,
    LENGTH,
    MODELS,
    SMALL,
    VOCABULARY,
    as_tuple,
    assert_close,
    before_formers_1,
    build,
    called_ops,
    hidden,
    needs,
    pair,
    switched,
    token_ids,
    with_dropping,
)
from support import tensor

PACKAGE = INSTALLED[0]
LLAMA, LAYERS, PADDING = f"{PACKAGE}.llama", SMALL["num_hidden_layers"], 5
NAMES = [
    name
    for name in [*DENSE, *MODELS, "paddleformers.gpt_oss"]
    if name.startswith(PACKAGE) and not name.endswith(("stacked", "top1"))
]
# The stock `generate` of the others fails.
GENERATING = [name for name in NAMES if "formers.deepseek" not in name]


def grouped(name, **changes):
    """Two query heads share each KV head, and the norms' weights matter."""
    heads = {} if "deepseek" in name else dict(num_attention_heads=4, num_key_value_heads=2)
    model = build(name, **{**heads, **changes})
    rng = np.random.default_rng(5)
    for key, weight in model.named_parameters():
        if "norm" in key:
            factors = rng.uniform(0.5, 1.5, weight.shape).astype(np.float32)
            weight.set_value(factors - 1 if "gemma" in name else factors)
    return model


def models(name=LLAMA, mode="eval", **changes):
    # The stock experts of gpt-oss are right only in training mode.
    return pair(lambda: grouped(name, **changes), "train" if "gpt_oss" in name else mode)


def left_padded():
    mask = np.ones((2, LENGTH), np.int64)
    mask[0, :PADDING] = 0
    return tensor(mask)


def attention_of(model):
    return next(layer.self_attn for layer in model.sublayers() if hasattr(layer, "self_attn"))


def call_of_attention(model):
    """The arguments and keywords that the first attention layer gets."""
    layer = attention_of(model)
    with paddle.no_grad(), mock.patch.object(layer, "forward", wraps=layer.forward) as forward:
        model(token_ids(), use_cache=False)
    return forward.call_args


def compare(plain, fast, n_attention=LAYERS, **inputs):
    """Checks all logits, and how many layers took our attention. Returns the ops that ran."""
    found = []
    inputs.setdefault("position_ids", paddle.arange(LENGTH).expand([2, LENGTH]))
    with paddle.no_grad():
        called = called_ops(lambda: found.append(as_tuple(fast(token_ids(), **inputs))[0]))
        assert_close(found, as_tuple(plain(token_ids(), **inputs))[:1])
    assert called.count("pco_attention") == n_attention
    return called


def generate(model, **options):
    options = {"attention_mask": left_padded(), "max_new_tokens": 4, **options}
    return model.generate(token_ids() * left_padded(), **options)


def head_inputs(model, work):
    """The number of positions in each call of the head. A hook would make it get all."""
    with mock.patch.object(model.lm_head, "forward", side_effect=model.lm_head.forward) as head:
        work()
    return [call.args[0].shape[1] for call in head.call_args_list]


@pytest.mark.parametrize("name", NAMES)
def test_every_model_with_and_without_padding(name):
    plain, fast = models(name)
    n_norm = sum(type(layer).__name__.endswith("RMSNorm") for layer in plain.sublayers())
    options = {"return_dict": True} if "ernie" in name else {}  # Or 0.4.1 asks for labels.
    assert compare(plain, fast, **options).count("pco_rms_norm") == n_norm > 2 * LAYERS
    compare(plain, fast, attention_mask=left_padded(), **options)
    if name in GENERATING:
        (ids, scores), found = generate(plain), []
        called = called_ops(lambda: found.extend(generate(fast)))
        assert found[0].tolist() == ids.tolist()
        assert_close(found[1:], [scores])
        assert called.count("pco_attention") == 4 * LAYERS
        assert set(head_inputs(fast, lambda: generate(fast))) == {1}


def packed():
    document = np.arange(LENGTH) // 7
    return np.tri(LENGTH, dtype=bool) & (document[:, None] == document)


MASKS = {
    "packed": packed()[None, None].repeat(2, 0),
    "a prefix that sees ahead": (np.tri(LENGTH, dtype=bool) | (np.arange(LENGTH) < 2))[
        None, None
    ].repeat(2, 0),
    "right padding": np.arange(LENGTH) < [[7], [LENGTH]],
    "all padding": np.arange(LENGTH) < [[0], [LENGTH]],
}


@pytest.mark.parametrize("mask", MASKS)
def test_other_masks(mask):
    compare(*models(), attention_mask=tensor(MASKS[mask]))


def test_row_indices_go_to_the_stock_code():
    ends = np.where(np.arange(LENGTH) < 7, 7, LENGTH).astype(np.int32)
    indices = tensor(np.tile(ends[:, None], (2, 1, 1, 1)))
    compare(*models(), 0, attn_mask_startend_row_indices=indices)


def test_a_mask_that_is_overwritten_between_calls():
    plain, fast = models()
    rest, options = call_of_attention(plain)
    mask = options["attention_mask"] if FORMERS_1 else rest[3]
    with paddle.no_grad():
        for values in (mask.numpy(), np.random.default_rng(6).normal(size=mask.shape)):
            mask.set_value(values.astype(np.float32))
            layers = map(attention_of, (fast, plain))
            assert_close(*(as_tuple(layer(*rest, **options))[:1] for layer in layers))


@pytest.mark.parametrize("recomputes", [False, True])
def test_training_takes_only_our_norm(recomputes):
    gradients = []
    for model in models(mode="train"):
        if recomputes:
            layer = attention_of(model)
            twin = copy.copy(layer)
            layer.forward = lambda *rest, twin=twin, **options: recompute(twin, *rest, **options)
        called = called_ops(
            lambda model=model: (
                as_tuple(model(token_ids(), use_cache=False))[0].square().mean().backward()
            )
        )
        assert set(called) <= {"pco_rms_norm"}
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert "pco_rms_norm" in called
    assert_close(*gradients)


def test_a_frozen_model_takes_ours_unless_its_input_learns():
    gradients = []
    for model in models():
        for parameter in model.parameters():
            parameter.stop_gradient = True
        x = tensor(hidden(), grad=True)
        as_tuple(model(None, inputs_embeds=x))[0].square().mean().backward()
        gradients.append([x.grad])
    assert_close(*gradients)
    assert called_ops(lambda: model(token_ids())).count("pco_attention") == LAYERS


def test_dropout_goes_to_the_stock_code():
    plain, fast = models(f"{PACKAGE}.qwen2", "train", attention_dropout=0.5)
    for model in (plain, fast):
        model.register_forward_pre_hook(lambda *_: paddle.seed(1) and None)
    compare(plain, fast, 0)
    for model in (plain, fast):
        model.eval()
    compare(plain, fast)


def test_attention_weights_are_the_stock_ones():
    weights = []
    for model in models():
        with paddle.no_grad():
            if FORMERS_1:  # Its models do not pass them on.
                hook = attention_of(model).register_forward_post_hook
                hook(lambda _, __, results: weights.append(results[1:]))
                model(token_ids())
            else:
                outputs = model(token_ids(), output_attentions=True, return_dict=True)
                weights.append(outputs.attentions)
    assert_close(*weights)


def test_other_models_stay_stock():
    plain, fast = models()
    names = vars(sys.modules[type(plain).__module__])
    before = dict(names)
    generate(fast)
    assert called_ops(lambda: generate(plain)) == []
    assert head_inputs(plain, lambda: generate(plain))[0] == LENGTH
    assert names == before


def test_a_replaced_attention_function_still_runs(monkeypatch):
    plain, fast = models()
    if FORMERS_1:
        table = sys.modules[type(plain).__module__].ALL_ATTENTION_FUNCTIONS
        eager = table["eager"]
        monkeypatch.setitem(table, "eager", lambda *a, **k: (2 * eager(*a, **k)[0], None))
    else:
        for layer in map(attention_of, (plain, fast)):
            layer.attn_func = lambda *a, stock=layer.attn_func, **k: 2 * stock(*a, **k)
    compare(plain, fast, 0 if FORMERS_1 else LAYERS - 1)


def double_an_output(linear):
    linear.register_forward_post_hook(lambda _, __, y: 2 * y)


def double_a_forward(linear):
    linear.forward = lambda x, forward=linear.forward: 2 * forward(x)


@pytest.mark.parametrize("change", [double_an_output, double_a_forward])
def test_a_prompt_takes_our_products_in_plain_linears_only(change):
    plain, fast = models(f"{PACKAGE}.dense_qwen2")  # Some of its linears have a bias.
    n_linear = sum(isinstance(layer, paddle.nn.Linear) for layer in plain.sublayers())
    assert compare(plain, fast).count("pco_moe_grouped_matmul") == n_linear
    for model in (plain, fast):
        change(attention_of(model).o_proj)
    assert compare(plain, fast).count("pco_moe_grouped_matmul") == n_linear - 1


@before_formers_1
@pytest.mark.parametrize("scaling", [None, "ntk", "linear"])
def test_rope_only_where_the_table_agrees_before_formers_1(scaling):
    plain, fast = models(rope_scaling_type=scaling, rope_scaling_factor=2.0)
    turned = 0 if scaling == "linear" else LAYERS
    # Each layer checks its table with one call, and then turns q and k.
    assert compare(plain, fast).count("pco_rope") == LAYERS + 2 * turned
    for model in (plain, fast):
        table = attention_of(model).rotary_emb.sin_cached
        values = table.numpy()
        values[:, 3] /= 2
        table.set_value(values)
    assert compare(plain, fast).count("pco_rope") == LAYERS + 2 * max(turned - 1, 0)


def test_a_norm_whose_class_is_patched_later(monkeypatch):
    plain, fast = models()
    cls = next(type(layer) for layer in plain.sublayers() if "RMSNorm" in type(layer).__name__)
    monkeypatch.setattr(cls, "forward", lambda self, x: x * self.weight / 4)
    assert "pco_rms_norm" not in compare(plain, fast)


def test_a_copy_keeps_a_later_subclass_and_its_state():
    fast = models()[1]

    class Own(type(fast)):
        def __getstate__(self):
            return {**vars(self), "lock": None}

    fast.__class__, fast.lock = Own, threading.Lock()
    twin = copy.deepcopy(fast)
    assert (type(twin), twin.lock) == (Own, None)


@pytest.mark.parametrize("kind", ["Attention", "RMSNorm"])
def test_a_subclass_with_its_own_forward_stays(kind):
    def make():
        model = grouped(LLAMA)
        layer = next(layer for layer in model.sublayers() if kind in type(layer).__name__)

        class Own(type(layer)):
            def forward(self, hidden_states, *rest, **options):
                return super().forward(hidden_states + 1, *rest, **options)

        layer.__class__ = Own
        return model

    called = compare(*pair(make, "eval"), LAYERS - (kind == "Attention"))
    assert called.count("pco_rms_norm") == 2 * LAYERS + (kind == "Attention")


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "float16")], ids=str)
def test_a_norm_has_the_dtype_of_its_weight(dtypes):
    norm = next(layer for layer in models()[1].sublayers() if "RMSNorm" in type(layer).__name__)
    norm.to(dtype=dtypes[1])
    x = tensor(hidden()).astype(dtypes[0])
    result = norm(x)
    assert result.dtype == norm.weight.dtype != x.dtype
    x, weight, result = (t.astype("float32").numpy() for t in (x, norm.weight, result))
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.variance_epsilon) * weight
    np.testing.assert_allclose(result, expected, rtol=1e-3)


def test_a_float64_norm_stays_stock():
    x = tensor(hidden()).astype("float64")
    norms = [next(n for n in m.sublayers() if "RMSNorm" in type(n).__name__) for m in models()]
    assert_close(*([norm.to(dtype="float64")(x)] for norm in norms))


class TestGenerate:
    @pytest.mark.parametrize("sampling_first", [False, True])
    def test_with_our_sampler_in_either_order(self, sampling_first):
        plain, fast = grouped(LLAMA), accelerate(grouped(LLAMA), sampling_first)
        fast = copy.deepcopy(accelerate(fast, not sampling_first))
        options = dict(decode_strategy="sampling", top_k=1)
        assert generate(fast, **options)[0].tolist() == generate(plain, **options)[0].tolist()
        assert "pco_sample" in called_ops(lambda: generate(fast, **options))
        assert head_inputs(fast, lambda: generate(fast, **options)) == [1] * 4

    def test_beam_search(self):
        plain, fast = models()
        options = dict(decode_strategy="beam_search", num_beams=2, use_cache=False)
        assert generate(fast, **options)[0].tolist() == generate(plain, **options)[0].tolist()
        assert set(head_inputs(fast, lambda: generate(fast, **options))) == {1}

    def test_a_call_of_the_model_meanwhile_gives_all_logits(self):
        model, shapes = models()[1], []

        class Streamer:
            def put(self, _=None):
                shapes.append(as_tuple(model(token_ids()))[0].shape)

            end = put

        generate(model, streamer=Streamer())
        assert set(map(tuple, shapes)) == {(2, LENGTH, VOCABULARY)}

    def test_a_hook_gets_all_logits(self):
        model, lengths = models()[1], []
        model.lm_head.register_forward_post_hook(lambda _, __, y: lengths.append(y.shape[1]))
        generate(model)
        assert lengths[0] == LENGTH

    def test_a_search_of_its_own_gets_all_logits(self):
        model = grouped(LLAMA)

        class Own(type(model)):
            def greedy_search(self, *arguments, **options):
                return super().greedy_search(*arguments, **options)

        model.__class__ = Own
        assert head_inputs(switched(model), lambda: generate(model))[0] == LENGTH

    @pytest.mark.parametrize("method", ["forward", "update_model_kwargs_for_generation"])
    def test_a_method_that_is_replaced_later_gets_all_logits(self, method):
        model = models()[1]
        stock = getattr(model, method)
        vars(model)[method] = lambda *arguments, **options: stock(*arguments, **options)
        assert head_inputs(model, lambda: generate(model))[0] == LENGTH

    def test_the_head_keeps_its_attributes(self):
        model, shapes = models()[1], []

        class Own(type(model)):
            def prepare_inputs_for_generation(self, *arguments, **options):
                shapes.append(self.lm_head.weight.shape)
                return super().prepare_inputs_for_generation(*arguments, **options)

        model.__class__ = Own
        assert set(head_inputs(model, lambda: generate(model))) == {1}
        assert shapes[0] == model.lm_head.weight.shape

    def test_a_head_that_is_quantized_later(self):
        plain, fast = models()
        for model in (plain, fast):
            quantize_model(model, "fp8_e4m3")
        assert "Quantized" in type(fast.lm_head).__name__
        assert generate(fast)[0].tolist() == generate(plain)[0].tolist()
        assert head_inputs(fast, lambda: generate(fast)) == [1] * 4

    def test_the_packages_still_know_the_models_type(self):
        utils = importlib.import_module(f"{PACKAGE}.transformers.utils")
        assert utils.find_transformer_model_type(type(models()[1])) == "llama"


@pytest.mark.parametrize("full_graph", [False, True])
def test_attention_under_to_static(full_graph, monkeypatch):
    monkeypatch.setenv("STRICT_MODE", "0")  # As for users, it may leave functions to dygraph.
    plain, fast = models(f"{PACKAGE}.dense_qwen2")
    rest, options = call_of_attention(plain)
    with paddle.no_grad():
        layers = (
            attention_of(plain),
            paddle.jit.to_static(attention_of(fast), full_graph=full_graph),
        )
        assert_close(*(as_tuple(layer(*rest, **options))[:1] for layer in layers))


@needs("paddlenlp")
class TestOnlyPaddleNLP:
    def test_an_exported_dense_model_needs_none_of_our_ops(self, tmp_path):
        plain, fast = models("paddlenlp.dense_qwen2", num_hidden_layers=1)
        spec = paddle.static.InputSpec([2, LENGTH], "int64")
        with paddle.no_grad():
            paddle.jit.save(paddle.nn.Sequential(fast), str(tmp_path / "model"), input_spec=[spec])
        assert "pco_" not in (tmp_path / "model.json").read_text()
        loaded = paddle.jit.load(str(tmp_path / "model"))
        assert_close(*(as_tuple(model(token_ids()))[:1] for model in (loaded, plain)))
        compare(plain, fast, 1)

    def test_alibi_goes_to_the_stock_code(self):
        compare(*models(alibi=True), 0)

    def test_padding_competes_for_the_experts_as_before(self):
        plain, fast = map(with_dropping, models("paddlenlp.qwen2"))
        compare(plain, fast, attention_mask=left_padded())

    def test_a_mask_that_the_stock_code_refuses(self):
        """Without a mask, `generate` makes one that hides every key and has the wrong shape."""
        for model in models("paddlenlp.mixtral"):
            with pytest.raises(ValueError, match="shape"):
                model.generate(token_ids(), max_new_tokens=1)


@needs("paddleformers")
class TestOnlyPaddleformers:
    @pytest.mark.parametrize("name", ["llama", "qwen3"])
    def test_a_fused_norm_runs_on_a_cpu(self, name):
        plain = models(f"paddleformers.{name}")[0]
        fast = switched(grouped(f"paddleformers.{name}", fuse_rms_norm=True))
        compare(plain, fast)

    @pytest.mark.parametrize("full_graph", [False, True])
    def test_a_fused_norm_in_a_program_for_a_cpu(self, full_graph):
        plain, fast = (
            grouped("paddleformers.dense_qwen2", fuse_rms_norm=fused).model.norm
            for fused in (False, True)
        )
        traced = paddle.jit.to_static(paddle.nn.Sequential(switched(fast)), full_graph=full_graph)
        assert_close([traced(tensor(hidden()))], [plain(tensor(hidden()))])

    @pytest.mark.parametrize("name", ["gpt_oss", "dense_qwen3"])
    def test_sliding_windows(self, name):
        types = ["sliding_attention", "full_attention"]
        window = dict(use_sliding_window=True, sliding_window=3, layer_types=types)
        plain, fast = models(f"paddleformers.{name}", **window)
        compare(plain, fast, attention_mask=left_padded())
        assert generate(fast)[0].tolist() == generate(plain)[0].tolist()

    def test_sdpa(self):
        plain, fast = models("paddleformers.dense_qwen3", _attn_implementation="sdpa")
        compare(plain, fast)
        compare(plain, fast, attention_mask=left_padded())
        mask = paddle.ones([2, LENGTH], "int64")
        assert_close(*(generate(model, attention_mask=mask) for model in (plain, fast)))

    def test_pickling(self):
        fast = accelerate(models()[1], sampling=True)
        copies = fast, pickle.loads(pickle.dumps(fast))
        before, after = (list(map(type, m.sublayers(include_self=True))) for m in copies)
        assert after == before
