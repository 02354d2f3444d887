"""Each architecture against the logits that transformers gave for the same tiny checkpoint."""

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import tiny
from paddle_custom_ops.models import batch, context
from paddle_custom_ops.models.architectures import ARCHITECTURES
from support import numpy, tensor

each_case = pytest.mark.parametrize("case", tiny.CASES)


def assert_as_transformers(found, case, atol=1e-4):
    np.testing.assert_allclose(found, tiny.logits(case), atol=atol, rtol=0)


def test_every_architecture_has_a_case():
    assert {case.partition("-")[0] for case in tiny.CASES} == set(ARCHITECTURES)


@each_case
def test_logits_without_a_cache(builtins, load, case):
    model, ids = load(case), tensor([tiny.IDS[::-1], tiny.IDS])
    assert_as_transformers(numpy(model(ids))[1], case)
    with paddle.no_grad():
        assert_as_transformers(numpy(model(ids))[1], case)


@each_case
def test_a_config_of_transformers_4_with_its_defaults_left_out(tmp_path, case):
    model = pco.models.load(tiny.write(tmp_path, tiny.short_config(case), tiny.tensors(case)))
    with paddle.no_grad():
        assert_as_transformers(numpy(model(tensor([tiny.IDS])))[0], case)


@each_case
def test_logits_with_a_cache(device, load, seen_logits, monkeypatch, case):
    """Each prefix is a prompt, so some have one token, and some end on the edge of a chunk."""
    monkeypatch.setattr(batch, "CHUNK_ON_CPU", 5)
    monkeypatch.setattr(batch, "CHUNK_ON_GPU", 5)
    prompts = [tiny.IDS[: n + 1] for n in range(len(tiny.IDS))]
    pco.models.generate(load(case), prompts, max_new_tokens=1)
    assert_as_transformers(np.concatenate(seen_logits), case)


@each_case
def test_replayed_steps_give_the_likeliest_tokens(builtins, load, case):
    model = load(case)
    prompts = [tiny.IDS[:3], tiny.IDS]
    for prompt, new in zip(prompts, pco.models.generate(model, prompts, max_new_tokens=12)):
        with paddle.no_grad():
            logits = numpy(model(tensor([prompt + new])))[0]
        assert new == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("case", ["llama-biased", "granitemoe", "ernie4_5_moe", "gpt_oss"])
@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16])
def test_a_cpu_keeps_16_bits_and_computes_in_float32(load, case, stored):
    """These dtypes hold the weights exactly."""
    model, ids = load(case, stored=stored), tensor([tiny.IDS])
    matrices = [p for name, p in model.named_parameters() if "proj" in name and "bias" not in name]
    assert {p.dtype for p in matrices} == {getattr(paddle, np.dtype(stored).name)}
    assert_as_transformers(numpy(model(ids))[0], case)
    with paddle.no_grad():
        assert_as_transformers(numpy(model(ids))[0], case)
    widened = load(case, stored=stored, dtype="float32")
    assert {p.dtype for p in widened.parameters()} == {paddle.float32}
    assert_as_transformers(numpy(widened(ids))[0], case)


@each_case
def test_a_gpu_computes_in_16_bits(gpu, load, seen_logits, case):
    prompts = [tiny.IDS[: n + 1] for n in range(len(tiny.IDS))]
    pco.models.generate(load(case, stored=np.float16), prompts, max_new_tokens=1)
    assert_as_transformers(np.concatenate(seen_logits), case, 0.02 * abs(tiny.logits(case)).max())


@pytest.mark.parametrize("case", ["qwen3", "granitemoe", "ernie4_5_moe", "gpt_oss"])
def test_gradients_match_differences(builtins, load, rng, case):
    model, ids = load(case), tensor([tiny.IDS])
    factors = rng.standard_normal((1, len(tiny.IDS), tiny.N_WORD), np.float32)
    (model(ids) * tensor(factors)).sum().backward()
    for name, parameter in model.named_parameters():
        if "correction_bias" in name:
            assert parameter.grad is None
            continue
        start, gradient = numpy(parameter), numpy(parameter.grad)
        step, losses = 1e-3 * gradient / np.linalg.norm(gradient), []
        for values in start + step, start - step, start:
            parameter.set_value(values)
            with paddle.no_grad():
                losses.append((numpy(model(ids)).astype(float) * factors).sum())
        expected = 2 * (gradient * step).sum()
        assert losses[0] - losses[1] == pytest.approx(expected, rel=0.03, abs=2e-4), name


def test_16_bit_weights_get_gradients_on_a_cpu(load):
    gradients = []
    for stored in np.float32, ml_dtypes.bfloat16:
        model = load("mixtral", stored=stored)
        model(tensor([tiny.IDS])).square().mean().backward()
        gradients.append([numpy(p.grad.astype("float32")) for p in model.parameters()])
    for exact, rounded in zip(*gradients):
        np.testing.assert_allclose(rounded, exact, rtol=2**-7, atol=1e-7)


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="it has no such attention for a CPU")
def test_paddle_s_fused_attention_gets_the_model_s_scale_and_heads(load, monkeypatch):
    monkeypatch.setattr(context, "_has_fused_attention", lambda _: True)
    for case in "granitemoe", "mistral", "gpt_oss":  # The last two cannot use it.
        assert_as_transformers(numpy(load(case)(tensor([tiny.IDS])))[0], case)


@pytest.mark.parametrize("case", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(load, case, full_graph):
    spec = [paddle.static.InputSpec([None, None], "int64")] if full_graph else None
    model = paddle.jit.to_static(load(case), input_spec=spec, full_graph=full_graph)
    assert_as_transformers(numpy(model(tensor([tiny.IDS])))[0], case)


def test_a_saved_program(load, tmp_path):
    spec, path = [paddle.static.InputSpec([None, None], "int64")], str(tmp_path / "program")
    paddle.jit.save(load("ernie4_5_moe"), path, input_spec=spec)
    assert_as_transformers(numpy(paddle.jit.load(path)(tensor([tiny.IDS])))[0], "ernie4_5_moe")


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_wrong_ids(load, format, needs_gradient):
    model = load("llama", format, changes={"max_position_embeddings": 8})
    with paddle.set_grad_enabled(needs_gradient):
        for ids in [[0, tiny.N_WORD]], [[-1]], [1, 2], [[1] * 9], np.zeros((1, 0), np.int64):
            with pytest.raises(ValueError, match=r"ids|indexes"):
                model(tensor(ids))
        for ids in [[1]], tensor([[1.0]]):
            with pytest.raises(TypeError, match="model: ids"):
                model(ids)
