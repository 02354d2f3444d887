"""When an accelerated block takes `fused_experts`, how blocks are recognized, and their export."""

import importlib
import inspect
import sys
import textwrap

import paddle
import pytest
from paddle import nn

from paddle_custom_ops.integrations.paddlenlp import accelerate
from paddle_custom_ops.quantization import add_lora, quantize_model
from stock_models import (
    FORMERS_1,
    HIDDEN,
    INSTALLED,
    MODELS,
    as_tuple,
    assert_close,
    blocks,
    both_modes,
    build,
    called_ops,
    every_package,
    hidden,
    needs,
    observe,
    pair,
    switched,
    token_ids,
)
from support import guides, manual, tensor

PACKAGE = INSTALLED[0]
WITH_GPT_OSS = [n for n in [*MODELS, "paddleformers.gpt_oss"] if n.startswith(PACKAGE)]
FUSED = {"pco_moe_fused_experts", "pco_moe_quantized_experts"}


def block_of(name=f"{PACKAGE}.qwen2", **changes):
    return blocks(build(name, **changes))[0]


def compare(plain, fast, is_fused):
    x, results = tensor(hidden(4, 16)), []  # Enough tokens for every expert.
    called = called_ops(lambda: results.extend(as_tuple(fast(x))))
    assert_close(results, as_tuple(plain(x)))
    assert bool(FUSED.intersection(called)) == is_fused


@pytest.mark.parametrize(
    ("changes", "is_fused"),
    [
        ({"fuse_attention_ffn": True}, True),
        ({"hidden_act": "gelu"}, True),
        *[({"hidden_act": "gelu_new"}, True)] * (PACKAGE == "paddlenlp"),
        *[({"hidden_act": "gelu_tanh"}, True)] * FORMERS_1,
        ({"hidden_act": "relu"}, False),
        ({"mlp_bias": True}, True),
    ],
    ids=str,
)
def test_the_configs_options(changes, is_fused):
    compare(*pair(lambda: block_of(**changes, fuse_swiglu=False)), is_fused)


def doubled(_, __, output):
    return 2 * output


def replace_forward(layer):
    layer.forward = lambda x, forward=layer.forward: 2 * forward(x)


def adapt(block):
    paddle.seed(0)
    add_lora(block, ["experts.3.down_proj"], rank=2)
    for parameter in block.experts[3].down_proj.parameters():
        parameter.set_value(paddle.randn(parameter.shape) / 4)


def resize(block):
    paddle.seed(0)
    for name, linear in list(block.experts[3].named_children()):
        if isinstance(linear, nn.Linear):
            shape = [size if size == HIDDEN else 2 * size for size in linear.weight.shape]
            setattr(block.experts[3], name, nn.Linear(*shape, bias_attr=False))


CHANGES = {
    "a hook on an expert": lambda block: block.experts[3].register_forward_post_hook(doubled),
    "a hook on a linear": lambda b: b.experts[3].down_proj.register_forward_post_hook(doubled),
    "a hook before": lambda b: b.experts[3].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "an expert's forward": lambda block: replace_forward(block.experts[3]),
    "a linear's forward": lambda block: replace_forward(block.experts[3].down_proj),
    "another expert": lambda block: block.experts.__setitem__(3, nn.Tanh()),
    "LoRA": adapt,
    "another width": resize,
    "one quantized expert": lambda block: quantize_model(block.experts[3], "mxfp4"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_an_expert_takes_the_list_path(change):
    plain, fast = pair(block_of)
    compare(plain, fast, True)
    for block in (plain, fast):
        CHANGES[change](block)
    x = tensor(hidden(4, 16))
    assert_close(fast(x), plain(x))
    assert "pco_moe_combine" in called_ops(lambda: fast(x))


@pytest.mark.parametrize("name", WITH_GPT_OSS)
@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_quantized_experts_are_fused(name, format):
    plain, fast = pair(lambda: block_of(name))
    for block in (plain, fast):
        quantize_model(block, format, layers="auto")
    compare(plain, switched(fast), True)
    assert "pco_moe_quantized_experts" in called_ops(lambda: fast(tensor(hidden())))


@pytest.mark.parametrize(
    "name", [n for n in WITH_GPT_OSS if n.endswith(("mixtral", "glm4", "qwen3"))]
)
def test_adamw_takes_the_same_course_with_idle_experts(name):
    """An expert that is idle in one step keeps its moments if its gradient is None."""
    layers = pair(lambda: block_of(name))
    for block in layers:
        optimizer = paddle.optimizer.AdamW(
            0.01, epsilon=1e-3, parameters=block.experts.parameters()
        )
        for x in hidden(4, 2):
            as_tuple(block(tensor(x[None], grad=True)))[0].square().sum().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
    assert_close(*(block.parameters() for block in layers))


@pytest.mark.parametrize("name", WITH_GPT_OSS)
def test_a_block_is_exported_with_open_sizes(name, tmp_path):
    block = switched(block_of(name))
    block.eval()
    inputs = [tensor(hidden(*shape)) for shape in [(1, 1), (3, 17)]]
    expected = [as_tuple(block(x))[0] for x in inputs]
    spec = paddle.static.InputSpec([None, None, HIDDEN])
    with paddle.no_grad():
        paddle.jit.save(block, str(tmp_path / "block"), input_spec=[spec])
    assert "pco_moe_fused_experts" in (tmp_path / "block.json").read_text()
    loaded = paddle.jit.load(str(tmp_path / "block"))
    assert_close([as_tuple(loaded(x))[0] for x in inputs], expected)


@pytest.mark.parametrize("name", WITH_GPT_OSS)
def test_a_block_under_sot(name, monkeypatch):
    monkeypatch.setenv("STRICT_MODE", "0")  # As for users, it may leave functions to dygraph.
    block, x = switched(block_of(name)), tensor(hidden())
    block.eval()
    expected = as_tuple(block(x))[0]
    layers = [nn.Sequential(block)]
    if name.endswith(".qwen2"):  # SOT can also start inside this block, unlike in some others.
        layers.append(block)
    for layer in layers:
        traced = paddle.jit.to_static(layer, full_graph=False)
        assert_close([as_tuple(traced(x))[0]], [expected])


@every_package
def test_a_later_release_that_left_the_blocks_alone(package, monkeypatch):
    monkeypatch.setattr(importlib.import_module(package), "__version__", "10.0.0")
    compare(*pair(block_of), True)


def rewritten(layer, old, new, folder):
    """Gives the layer a class from another file, whose `forward` has this edit."""
    forward = type(layer).forward
    source = textwrap.dedent(inspect.getsource(forward))
    assert old in source
    path = folder / "release.py"
    path.write_text("class Edited:\n" + textwrap.indent(source.replace(old, new, 1), "    "))
    names = dict(vars(sys.modules[forward.__module__]))
    exec(compile(path.read_text(), path, "exec"), names)
    layer.__class__ = type("Edited", (nn.Layer,), {"forward": names["Edited"].forward})
    return layer


SOFTMAX_BLOCK = {"paddlenlp": "paddlenlp.mixtral", "paddleformers": "paddleformers.qwen3"}[PACKAGE]


def test_comments_and_names_of_classes_do_not_matter(tmp_path):
    block = rewritten(block_of(SOFTMAX_BLOCK), "self.top_k,", "self.top_k,  # Why\n\n", tmp_path)
    compare(block_of(SOFTMAX_BLOCK), switched(block), True)


def test_a_release_that_changed_a_block(tmp_path):
    block = rewritten(block_of(SOFTMAX_BLOCK), "self.top_k,", "self.top_k + 1,", tmp_path)
    with pytest.warns(UserWarning, match="left Edited at the top level alone.*has changed it"):
        accelerate(block)


def test_a_release_that_changed_the_experts(tmp_path):
    plain, fast = pair(lambda: block_of(SOFTMAX_BLOCK))
    edited = type(rewritten(plain.experts[0], "return ", "return 2 * ", tmp_path))
    for expert in [*plain.experts, *fast.experts]:
        expert.__class__ = edited
    compare(plain, fast, False)


@needs("paddleformers")
class TestOnlyPaddleformers:
    def test_gpt_oss_has_the_stock_results_of_training_mode(self):
        """In evaluation mode, the stock experts mix up the routing weights of several tokens."""
        plain, fast = pair(lambda: build("paddleformers.gpt_oss"))
        assert_close(observe(fast), observe(plain))
        for model in (plain, fast):
            as_tuple(model(token_ids()))[0].square().mean().backward()
        assert_close(*([p.grad for p in blocks(model)[0].parameters()] for model in (fast, plain)))
        fast.eval()
        compare(blocks(plain)[0], blocks(fast)[0], True)
        plain.eval()
        x = tensor(hidden(1, 1))
        assert_close(blocks(fast)[0](x), blocks(plain)[0](x))

    @both_modes
    @pytest.mark.parametrize(
        "changes",
        [
            {},
            {"moe_use_aux_free": False},
            {"moe_gate_act": "sigmoid", "moe_norm_gate_logits": False},
        ],
        ids=str,
    )
    def test_ernies_loss_and_usage(self, mode, changes):
        """With fewer tokens than experts, the stock gate computes its loss without a GPU op."""
        found = []
        for block in pair(lambda: block_of("paddleformers.ernie", **changes), mode):
            results = block(tensor(hidden(1, 5), grad=True))
            results[2].backward()
            found.append([*results, block.gate.weight.grad, *block.state_dict().values()])
        assert float(found[0][2]) > 0
        assert_close(*found)

    def test_ernie_that_may_drop_tokens(self):
        with pytest.warns(UserWarning, match="moe_capacity may drop tokens"):
            accelerate(block_of("paddleformers.ernie", moe_capacity=[2, 8, 8]))


@needs("paddlenlp")
class TestOnlyPaddleNLP:
    def test_the_guide(self, tmp_path):
        first, _, last = guides.losses(guides.run("accelerate.md", tmp_path))
        assert last < first

    def test_the_readme(self):
        model = manual.run("README.md", "accelerate(", model=build("paddlenlp.qwen2"))["model"]
        assert "pco_moe_fused_experts" in called_ops(lambda: model(token_ids()))
