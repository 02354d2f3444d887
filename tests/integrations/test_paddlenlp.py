"""`accelerate` against the stock models of PaddleNLP or paddleformers, whichever is installed."""

import copy
import importlib
import pickle
import warnings

import numpy as np
import paddle
import pytest

from paddle_custom_ops.integrations.paddlenlp import accelerate
from stock_models import (
    DENSE_MASK,
    EXPERTS,
    HIDDEN,
    QWEN,
    SMALL,
    as_tuple,
    assert_close,
    before_formers_1,
    blocks,
    both_modes,
    build,
    called_ops,
    every_model,
    every_package,
    hidden,
    needs,
    observe,
    pair,
    randomize,
    router_of,
    stock,
    switched,
    token_ids,
    with_dropping,
)
from support import manual, tensor


def assert_gradients_match_differences(plain, fast):
    """The accelerated block's gradients, against differences of the stock block's output."""
    rng = np.random.default_rng(4)
    x = tensor(hidden(), grad=True)
    probe = rng.normal(size=x.shape).astype(np.float32)
    (as_tuple(fast(x))[0] * tensor(probe)).sum().backward()

    def loss_at(target, value):
        target.set_value(value.astype(np.float32))
        return (as_tuple(plain(x))[0].numpy().astype(np.float64) * probe).sum()

    step = 5e-4  # The gates compute in float32. A longer step would change some token's experts.
    parameters = [
        (theirs, ours)
        for (key, theirs), ours in zip(plain.named_parameters(), fast.parameters())
        if "correction_bias" not in key
        and "expert_usage" not in key  # It only picks experts, so the output jumps with it.
    ]
    for target, ours in [(x, x), *parameters]:
        start, direction = target.numpy(), rng.normal(size=target.shape)
        ahead, behind = (loss_at(target, start + s * direction) for s in (step, -step))
        target.set_value(start)
        slope = 0 if ours.grad is None else (ours.grad.numpy() * direction).sum()
        assert slope == pytest.approx((ahead - behind) / (2 * step), rel=2e-3, abs=1e-2)


@every_model
@both_modes
@pytest.mark.parametrize("random", [True, False], ids=["random", "new"])
def test_same_logits_and_losses(name, mode, random):
    plain, fast = pair(lambda: build(name, random=random), mode)
    assert_close(observe(fast), observe(plain))


@every_model
@both_modes
def test_same_experts_when_all_scores_tie(name, mode):
    plain, fast = pair(lambda: build(name), mode)
    for block in blocks(plain) + blocks(fast):
        for value in router_of(block).state_dict().values():
            value.set_value(paddle.zeros_like(value))
    assert_close(observe(fast), observe(plain))


@every_model
def test_every_block_runs_on_fused_experts(name):
    model = switched(build(name))
    called = called_ops(lambda: model(token_ids()))
    assert called.count("pco_moe_fused_experts") == SMALL["num_hidden_layers"]


@every_model
@both_modes
def test_gradients(name, mode):
    # With aux_loss_alpha, DeepSeek adds a gradient that belongs to no output.
    plain, fast = pair(lambda: blocks(build(name, aux_loss_alpha=0.0))[0], mode)
    assert_gradients_match_differences(plain, fast)


@every_model
def test_idle_experts_get_zeros_or_nothing_as_before(name):
    gradients = []
    for block in pair(lambda: blocks(build(name))[0]):
        as_tuple(block(tensor(hidden(1, 2), grad=True)))[0].sum().backward()
        gradients.append([parameter.grad for parameter in block.experts.parameters()])
    expected, actual = gradients
    assert any(g is None or not g.numpy().any(axis=(-2, -1)).all() for g in expected)
    assert [g is None for g in actual] == [g is None for g in expected]
    assert_close(*([g for g in found if g is not None] for found in gradients))


@every_model
def test_one_token_without_gradients(name):
    plain, fast = pair(lambda: blocks(build(name))[0], "eval")
    with paddle.no_grad():
        x = tensor(hidden(1, 1))
        assert_close(as_tuple(fast(x)), as_tuple(plain(x)))


@every_model
def test_parameters_stay_the_same_objects(name):
    model = build(name)
    before = dict(model.state_dict())
    after = switched(model).state_dict()
    assert list(after) == list(before)
    assert all(after[key] is value for key, value in before.items())


@every_package
@before_formers_1
def test_a_checkpoint_loads_into_a_stock_model_before_formers_1(package, tmp_path):
    fast = switched(build(f"{package}.qwen2"))
    fast.save_pretrained(str(tmp_path))
    plain = type(fast).from_pretrained(str(tmp_path), dtype="float32")
    assert not type(blocks(plain)[0]).__module__.startswith("paddle_custom_ops")
    plain.eval()
    fast.eval()
    assert_close(observe(fast), observe(plain))


@every_package
def test_generation(package):
    mask = paddle.ones([2, 4], "int64")
    expected, actual = (
        model.generate(token_ids(4), attention_mask=mask, max_new_tokens=5)[0].tolist()
        for model in pair(lambda: build(f"{package}.qwen2"), "eval")
    )
    assert actual == expected


@every_package
def test_recompute_gives_the_same_gradients(package):
    from paddle.distributed.fleet.utils import recompute

    gradients = []
    for call in (lambda block, x: block(x), recompute):
        block, x = switched(blocks(build(f"{package}.qwen2"))[0]), tensor(hidden(), grad=True)
        call(block, x)[0].sum().backward()
        gradients.append([x.grad, *(parameter.grad for parameter in block.parameters())])
    assert_close(*gradients)


@every_package
@pytest.mark.parametrize("clone", [copy.deepcopy, switched])
def test_copies_and_second_calls_keep_a_block_accelerated(package, clone):
    plain, fast = pair(lambda: blocks(build(f"{package}.qwen2"))[0])
    kind, again = type(fast), clone(fast)
    assert type(again) is kind is not type(plain)
    assert isinstance(again, type(plain)) and kind.__name__ == type(plain).__name__
    assert_close(again(tensor(hidden())), plain(tensor(hidden())))


def assert_refused(model, reason):
    layers = [layer for block in blocks(model) for layer in block.sublayers(include_self=True)]
    classes = list(map(type, layers))
    with pytest.warns(UserWarning, match=reason) as caught:
        accelerate(model)
    assert len(caught) == 1
    assert list(map(type, layers)) == classes


@every_package
class TestRefusals:
    def test_nothing_to_switch(self, package):
        with pytest.raises(
            ValueError, match="LMHead has no MoE block, and no attention or RMS norm"
        ):
            accelerate(build(f"{package}.qwen2").lm_head)

    def test_an_older_release(self, package, monkeypatch):
        model = build(f"{package}.qwen2")
        monkeypatch.setattr(importlib.import_module(package), "__version__", "0.3.10")
        assert_refused(model, rf"layers\.0\.mlp and 1 more alone: {package} is at 0\.3\.10")

    def test_too_many_choices(self, package):
        assert_refused(
            build(f"{package}.qwen2", num_experts=40, num_experts_per_tok=33), "picks 33"
        )

    def test_experts_on_other_processes(self, package):
        block = blocks(build(f"{package}.qwen2"))[0]
        block.experts[1] = None
        assert_refused(block, "several processes")

    def test_a_subclass_with_its_own_forward(self, package):
        model = build(f"{package}.qwen2")
        first, second = blocks(model)

        class Doubled(type(first)):
            def forward(self, x):
                return super().forward(2 * x)

        first.__class__ = Doubled
        with pytest.warns(UserWarning, match=r"Doubled at \S*layers\.0\.mlp alone: its forward"):
            accelerate(model)
        assert type(first) is Doubled
        assert type(second).__module__.startswith("paddle_custom_ops")

    def test_a_wrapped_forward(self, package):
        block = blocks(build(f"{package}.qwen2"))[0]
        assert_refused(paddle.jit.to_static(block), "its forward")


@needs("paddlenlp")
class TestOnlyPaddleNLP:
    @pytest.mark.parametrize("name", DENSE_MASK)
    @both_modes
    @pytest.mark.parametrize("random", [True, False], ids=["random", "new"])
    def test_same_tokens_dropped(self, name, mode, random):
        plain, fast = pair(lambda: with_dropping(build(name, random=random)), mode)
        assert_close(observe(fast), observe(plain))
        x = tensor(hidden())
        kept = blocks(plain)[0].gate(x)[2].numpy().any(axis=2)
        routing = blocks(fast)[0].gate(x)[1]
        ours = (routing.experts.numpy()[:, :, None] == np.arange(EXPERTS)).any(axis=1)
        np.testing.assert_array_equal(ours, kept)
        assert 0 < kept.sum() < routing.experts.size

    @pytest.mark.parametrize("limits", [dict(min_capacity=30), dict(max_capacity=2)], ids=str)
    def test_limits_on_the_capacity(self, limits):
        plain, fast = pair(lambda: with_dropping(build("paddlenlp.qwen2")))
        for block in blocks(plain) + blocks(fast):
            vars(block.gate).update(limits)
        assert_close(observe(fast), observe(plain))

    @pytest.mark.parametrize("name", DENSE_MASK)
    def test_gradients_with_dropping(self, name):
        plain, fast = pair(lambda: blocks(with_dropping(build(name, aux_loss_alpha=0.0)))[0])
        assert_gradients_match_differences(plain, fast)

    @pytest.mark.parametrize("name", DENSE_MASK)
    def test_same_gradients_of_the_losses(self, name):
        gradients = []
        for block in pair(lambda: blocks(build(name))[0]):
            x = tensor(hidden(), grad=True)
            paddle.add_n(list(block.gate(x)[-2:])).backward()
            gradients.append([x.grad, block.gate.weight.grad])
        assert gradients[0][1].numpy().any()
        assert_close(*gradients)

    def test_mixtral_reports_the_same_losses(self):
        options = dict(labels=token_ids(), output_router_logits=True, return_dict=True)
        results = [m(token_ids(), **options) for m in pair(lambda: build("paddlenlp.mixtral"))]
        expected, actual = ([result.loss, result.aux_loss] for result in results)
        assert float(expected[1]) > 0
        assert_close(actual, expected)

    def test_deepseek_still_injects_its_loss(self):
        gradients = []
        for block in pair(lambda: blocks(build("paddlenlp.deepseek_v2", aux_loss_alpha=0.5))[0]):
            (0 * block(tensor(hidden(), grad=True))).sum().backward()
            gradients.append([block.gate.weight.grad])
        assert gradients[0][0].numpy().any()
        assert_close(*gradients)

    def test_dropping_by_probability(self):
        plain, fast = pair(lambda: build("paddlenlp.qwen2"))
        for block in blocks(plain) + blocks(fast):
            block.gate.drop_tokens = True
        assert_refused(plain, "drop_policy='probs'")
        with pytest.raises(ValueError, match="drop_policy='probs'"):
            fast(token_ids())

    def test_a_gate_with_its_own_priority(self):
        block = blocks(build("paddlenlp.qwen2"))[0]
        block.gate._priority = lambda chosen, capacity: None
        assert_refused(block, "its gate's _priority")

    def test_an_unknown_block(self):
        config = stock("paddlenlp").JambaConfig(**SMALL)
        block = stock("paddlenlp", "jamba.modeling").JambaSparseMoeBlock(config)
        assert_refused(block, "no supported design")

    def test_the_example_in_the_manual(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "accelerate")
            names = manual.run("paddlenlp.md", "accelerate(")
        assert names["logits"].shape == [1, 3, 100]


@needs("paddleformers")
class TestOnlyPaddleformers:
    @staticmethod
    def layer(factor):
        """No model of paddleformers drops tokens, but its `MoELayer` does."""
        qwen = stock("paddleformers", "qwen2_moe.modeling")
        config = qwen.Qwen2MoeConfig(**SMALL, **QWEN)
        dropping = dict(moe_expert_capacity_factor=factor, moe_token_drop_policy="position")
        gate = qwen.Qwen2MoeGate(config, EXPERTS, HIDDEN, norm_topk_prob=True, **dropping)
        make = stock("paddleformers", "moe_layer").MoELayer
        return randomize(make(config, EXPERTS, qwen.Qwen2MoeMLP, {"config": config}, gate))

    @both_modes
    @pytest.mark.parametrize("factor", [0.0, 0.75], ids=["keeping", "dropping"])
    def test_moe_layer(self, mode, factor):
        plain, fast = pair(lambda: self.layer(factor), mode)
        x = tensor(hidden())
        assert plain.gate(x)[3].numpy().all() == (factor == 0)
        assert_close(fast(x), plain(x))
        assert_gradients_match_differences(plain, fast)

    @pytest.mark.parametrize("family", ["qwen2", "qwen3"])
    def test_same_balancing_loss(self, family):
        loss = stock("paddleformers", f"{family}_moe.modeling").load_balancing_loss_func
        expected, actual = (
            loss(tuple(block(tensor(hidden()))[1] for block in blocks(model)), EXPERTS)
            for model in pair(lambda: build(f"paddleformers.{family}"))
        )
        assert float(expected) > 0
        assert_close([actual], [expected])

    def test_pickling(self):
        """On PaddleNLP's Paddle, no layer with parameters can be pickled."""
        plain, fast = pair(lambda: blocks(build("paddleformers.qwen2"))[0])
        again = pickle.loads(pickle.dumps(fast))
        assert type(again) is type(fast)
        assert_close(again(tensor(hidden())), plain(tensor(hidden())))

    def test_sequence_parallelism(self):
        qwen = stock("paddleformers", "qwen2_moe.modeling")
        config = qwen.Qwen2MoeConfig(**SMALL, **QWEN)
        config.sequence_parallel = True
        assert_refused(qwen.Qwen2MoeSparseMoeBlock(config), "sequence parallelism")
