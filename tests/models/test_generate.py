"""generate and stream, against a loop over the model without a cache."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import tiny
from paddle_custom_ops._paddle import graphs
from paddle_custom_ops.models import generate, generation, stream
from paddle_custom_ops.models.context import Cached
from support import assert_same_bits, has_tensor_cores, numpy, tensor, threads

PROMPTS = [tiny.IDS[:5], [7], tiny.IDS, tiny.IDS[2:5]]


@pytest.fixture
def model(load):
    return load("qwen3_moe")


def looped(model, prompt, count, repetition=1, frequency=0, presence=0, **sampling):
    ids = list(prompt)
    for _ in range(count):
        with paddle.no_grad():
            logits = numpy(model(tensor([ids])))[0, -1]
        logits[ids] = np.where(logits > 0, logits / repetition, logits * repetition)[ids]
        counts = np.bincount(ids[len(prompt) :], minlength=tiny.N_WORD)
        logits -= frequency * counts + presence * (counts > 0)
        if sampling:
            ids.append(pco.sample(tensor(logits[None]), step=len(ids), **sampling).item())
        else:
            ids.append(int(logits.argmax()))
    return ids[len(prompt) :]


def test_each_prompt_has_its_own_options(builtins, load):
    model = load("qwen3_moe")
    each = [
        {},
        {"temperature": 1.5, "top_k": 7, "seed": 2**64 - 1},
        {"top_p": 0.8, "min_p": 0.05, "seed": 3, "repetition": 1.3},
        {"frequency": 0.4, "presence": 0.7},
    ]
    counts = [6, 11, 9, 10]
    options = {name: [own.get(name) for own in each] for name in set().union(*each)}
    expected = [looped(model, *given, **own) for *given, own in zip(PROMPTS, counts, each)]
    assert generate(model, PROMPTS, max_new_tokens=counts, **options) == expected
    assert list(stream(model, PROMPTS[2], max_new_tokens=9, **each[2])) == expected[2]


def test_one_seed_is_each_prompt_s_seed(model):
    found = generate(model, [[1, 2]] * 3, max_new_tokens=8, temperature=2, seed=5)
    assert found == [looped(model, [1, 2], 8, temperature=2.0, seed=5)] * 3


def test_without_a_seed_paddle_s_generator_decides(model):
    def draw():
        return generate(model, [[1, 2]] * 2, max_new_tokens=8, temperature=2)

    paddle.seed(0)
    first, second = draw(), draw()
    paddle.seed(0)
    assert draw() == first != second
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        ({"temperature": 0.5, "top_k": 2}, {}, {}),
        ({"repetition_penalty": 2, "num_beams": 1, "typical_p": 0.5}, {}, {"repetition": 2}),
        ({"temperature": 9}, {"top_p": 0.9}, {"top_p": 0.9}),
        ({"do_sample": True, "temperature": 3, "top_k": 9}, {}, {"temperature": 3, "top_k": 9}),
        ({"do_sample": True, "temperature": 3}, {"top_k": 4}, {"temperature": 3, "top_k": 4}),
        ({"do_sample": True, "temperature": 3}, {"temperature": 0}, {}),
    ],
)
def test_defaults_come_from_the_generation_config(load, config, given, meant):
    model = load("llama", generation=config)
    seed = {"seed": 1} if meant.keys() - {"repetition"} else {}
    expected = looped(model, [1, 2], 12, **meant, **seed)
    assert generate(model, [[1, 2]], max_new_tokens=12, seed=1, **given) == [expected]


def test_a_generation_setting_that_is_not_implemented(load):
    model = load("llama", generation={"num_beams": 4})
    with pytest.raises(ValueError, match="num_beams=4"):
        generate(model, [[1]], max_new_tokens=1)
    del model.generation_config["num_beams"]
    assert generate(model, [[1]], max_new_tokens=1) == [looped(model, [1], 1)]


@pytest.mark.parametrize("where", ["option", "config", "generation config"])
def test_any_end_token_ends_only_its_own_request(device, load, where):
    options = {"max_new_tokens": 20, "repetition": 5}
    whole = generate(load("qwen3_moe"), PROMPTS, **options)
    ends = [whole[0][0], whole[2][6]]
    expected = [new[: min([20, *(new.index(e) for e in ends if e in new)])] for new in whole]
    assert len(set(map(len, expected))) > 2
    model = load(
        "qwen3_moe",
        changes={"eos_token_id": ends if where == "config" else whole[1][0]},
        generation={"eos_token_id": ends} if where == "generation config" else None,
    )
    given = {"eos_token_id": ends} if where == "option" else {}
    assert generate(model, PROMPTS, **options, **given) == expected
    assert generate(model, PROMPTS, **options, eos_token_id=[]) == whole


@pytest.mark.parametrize("case", ["llama-biased", "ernie4_5_moe", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "nvfp4", "fp8_e4m3"])
@pytest.mark.parametrize("instructions", ["newest", "blas"])
def test_logits_have_the_same_bits_alone_and_in_a_batch(
    load, seen_logits, rng, monkeypatch, case, format, instructions
):
    monkeypatch.setenv("PCO_PRODUCTS", instructions)
    model = load(case, format, stored=ml_dtypes.bfloat16)
    prompts = [rng.integers(tiny.N_WORD, size=n).tolist() for n in range(1, 12)]

    def rows(prompts):
        seen_logits.clear()
        generate(model, prompts, max_new_tokens=[2 + len(p) % 3 for p in prompts])
        return [row.tobytes() for row in np.concatenate(seen_logits)]

    with threads(1):
        alone = [row for prompt in prompts for row in rows([prompt])]
    assert sorted(rows(prompts)) == sorted(alone)


def test_steps_are_replayed_without_python(device, load, monkeypatch):
    model, calls = load("granitemoe", "nvfp4", stored=ml_dtypes.bfloat16), []
    if device == "gpu" and not (graphs._has_cuda_graphs() and has_tensor_cores()):
        pytest.skip("this GPU's experts wait for it")
    attend = Cached.attend
    monkeypatch.setattr(Cached, "attend", lambda *given: calls.append(0) or attend(*given))
    replayed = generate(model, PROMPTS[:2], max_new_tokens=20, repetition=2)
    assert len(calls) / len(model.model.layers) == 2 + (1 if device == "cpu" else 2)
    monkeypatch.setattr(pco.models.generation, "_can_replay", lambda _: False)
    assert generate(model, PROMPTS[:2], max_new_tokens=20, repetition=2) == replayed


@pytest.mark.parametrize("case", ["llama-biased", "granitemoe", "ernie4_5_moe", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("n_prompt", [3, 40])
def test_a_graph_gives_the_tokens_of_eager_steps(
    gpu, load, rng, monkeypatch, case, format, n_prompt
):
    """With 40 prompts, the graph has Paddle's BLAS in it."""
    model = load(case, format, stored=ml_dtypes.bfloat16)
    prompts = [rng.integers(tiny.N_WORD, size=1 + n % 3).tolist() for n in range(n_prompt)]
    options = {"max_new_tokens": 9, "temperature": 1, "seed": 0, "presence": 0.5}
    replayed = generate(model, prompts, **options)
    monkeypatch.setattr(generation, "_can_replay", lambda _: False)
    assert generate(model, prompts, **options) == replayed


def test_a_model_on_another_device_than_the_current_one(gpu, model):
    expected = generate(model, PROMPTS, max_new_tokens=6)
    paddle.set_device("cpu")
    assert generate(model, PROMPTS, max_new_tokens=6) == expected


def test_threads_share_a_model(device, model):
    def run(prompt):
        return generate(model, [prompt], max_new_tokens=12)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, PROMPTS * 2)) == list(map(run, PROMPTS)) * 2


def test_hooks_and_adapters_run_in_every_step(model, rng):
    adapters = pco.quantization.add_lora(model, ["*.k_proj", "lm_head"], rank=2)
    plain = looped(model, [1, 2], 10)
    for parameter in adapters.values():
        parameter.set_value(rng.standard_normal(parameter.shape, np.float32) / 4)
    assert generate(model, [[1, 2]], max_new_tokens=10) == [looped(model, [1, 2], 10)] != [plain]


@pytest.mark.parametrize("change", ["class", "norm"])
def test_the_user_s_own_code_counts(model, monkeypatch, change):
    block, plain = model.model.layers[0], looped(model, [1, 2], 10)
    if change == "class":
        forward = type(block.mlp).forward
        monkeypatch.setattr(type(block.mlp), "forward", lambda *given: 3 * forward(*given))
    else:
        block.self_attn.q_norm.register_forward_post_hook(lambda _, x, y: (-y[0], y[1]))
    assert generate(model, [[1, 2]], max_new_tokens=10) == [looped(model, [1, 2], 10)] != [plain]


def test_a_long_prompt_does_not_give_all_others_its_cache(model, monkeypatch):
    prompts, sizes, make = [[1], [2] * 60, [3], [4, 5]], [], generation.Batch
    expected = generate(model, prompts, max_new_tokens=4)
    monkeypatch.setattr(generation, "_CACHE_BYTES_ON_CPU", 20 * 512)  # A token takes 512.
    monkeypatch.setattr(generation, "Batch", lambda *a: sizes.append(len(a[1])) or make(*a))
    assert generate(model, prompts, max_new_tokens=4) == expected
    assert sizes == [3, 1]


def test_paddle_s_check_for_nan_finds_none(load):
    expected = generate(load("mixtral"), PROMPTS, max_new_tokens=4)
    [paddle.full([2**n], np.nan) for n in range(4, 14)]  # Freed memory now holds some.
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        assert generate(load("mixtral"), PROMPTS, max_new_tokens=4) == expected
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


def test_a_hook_sees_every_step(model):
    calls = []
    model.model.layers[1].register_forward_post_hook(lambda *_: calls.append(0))
    generate(model, [[1, 2]], max_new_tokens=5)
    assert len(calls) == 5


def test_nothing_is_stale_after_another_batch_or_new_weights(builtins, load):
    model = load("mixtral")
    generate(model, PROMPTS, max_new_tokens=4)
    before = generate(model, PROMPTS[:1], max_new_tokens=8)
    model.lm_head.weight.set_value(numpy(model.lm_head.weight)[::-1].copy())
    after = generate(model, PROMPTS[:1], max_new_tokens=8)
    assert before != after == [looped(model, PROMPTS[0], 8)]
    pco.quantization.quantize_model(model, "mxfp4")
    assert generate(model, PROMPTS[:1], max_new_tokens=8) == [looped(model, PROMPTS[0], 8)]


def test_streams_take_turns_and_leave_the_caller_s_modes_alone(device, model):
    streams = [stream(model, prompt, max_new_tokens=6) for prompt in PROMPTS[:2]]
    found = []
    for tokens in zip(*streams):
        assert paddle.is_grad_enabled()
        found.append(tokens)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        expected = generate(model, PROMPTS[:2], max_new_tokens=6)
    assert list(map(list, zip(*found))) == expected


@pytest.mark.parametrize("while_capturing", [False, True])
def test_an_interruption_leaves_the_model_usable(device, model, monkeypatch, while_capturing):
    expected = generate(model, PROMPTS, max_new_tokens=6)
    abandoned = stream(model, PROMPTS[0], max_new_tokens=6)
    assert list(islice(abandoned, 3)) == expected[0][:3]

    step, calls = pco.models.batch.Batch.step, []

    def interrupt(*arguments):
        calls.append(step(*arguments))
        if len(calls) > (while_capturing and device == "gpu"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pco.models.batch.Batch, "step", interrupt)
        generate(model, PROMPTS, max_new_tokens=6)
    assert paddle.is_grad_enabled()
    assert generate(model, PROMPTS, max_new_tokens=6) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_raise(builtins, load, temperature):
    model = load("qwen2")
    options = {"max_new_tokens": 4, "temperature": temperature, "seed": 0}
    (new,) = generate(model, [[1]], **options)
    table = numpy(model.model.embed_tokens.weight)
    table[new[0]] = np.nan
    model.model.embed_tokens.weight.set_value(table)
    with pytest.raises(ValueError, match=r"new token 2 of prompts\[0\] are NaN"):
        generate(model, [[1]], **options)


def test_calls_leak_nothing(device, load):
    """Neither Python's objects, nor the bytes that glibc counts as in use, nor a GPU's memory."""
    model, libc = load("mixtral"), ctypes.CDLL(None)

    class Counts(ctypes.Structure):
        _fields_ = (
            ("before", ctypes.c_int * 7),
            ("used", ctypes.c_uint),
            ("after", ctypes.c_int * 2),
        )

    libc.mallinfo.restype = Counts

    def run(count):
        for _ in range(count):
            generate(model, [[1]], max_new_tokens=4, temperature=1)
        gc.collect()
        on_gpu = paddle.device.cuda.memory_reserved() if device == "gpu" else 0
        return np.array([sys.getallocatedblocks(), libc.mallinfo().used, on_gpu])

    counts = [run(40) for _ in range(5)]  # Caches fill and tables grow in some of these rounds.
    objects, nbytes, gpu_bytes = np.diff(counts, axis=0).min(0) / 40
    assert objects < 1
    assert nbytes < 50
    assert gpu_bytes <= 0


def test_prompts_as_arrays_or_tensors_and_nothing_to_do(model):
    prompts = [tiny.IDS[:3], tiny.IDS[3:6]]
    expected = generate(model, prompts, max_new_tokens=3)
    assert generate(model, np.array(prompts), max_new_tokens=np.int64(3)) == expected
    assert generate(model, tensor(prompts), max_new_tokens=[3, 0]) == [expected[0], []]
    assert generate(model, [], max_new_tokens=3) == []
    assert list(stream(model, [1], max_new_tokens=0)) == []


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], []], {}, ValueError, r"prompts\[1\] must have at least one token"),
        ([[1], [2, 40]], {}, ValueError, r"prompts\[1\] must be at most 39, but is 40"),
        ([[-1]], {}, ValueError, r"prompts\[0\] must be at least 0"),
        ([[1.0]], {}, TypeError, r"prompts\[0\] must be an int"),
        ([1, 2], {}, TypeError, r"prompts\[0\] must be a list of token ids"),
        (["Hello"], {}, TypeError, r"prompts\[0\] must be a list of token ids, but is str"),
        ("Hello", {}, TypeError, "prompts must be a list of lists"),
        ([[1] * 13], {}, ValueError, "13 tokens and max_new_tokens is 4, .* only 16"),
        ([[1]], {"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0"),
        ([[1]], {"temperature": -1}, ValueError, "temperature must"),
        ([[1]], {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ([[1]], {"top_k": 0.5}, TypeError, "top_k must be an int"),
        ([[1]], {"repetition": 0}, ValueError, "repetition must"),
        ([[1]], {"presence": np.nan}, ValueError, "presence must"),
        ([[1]], {"seed": [1, 2]}, ValueError, "seed must be one number, or one for each of 1"),
        ([[1]], {"eos_token_id": ["</s>"]}, TypeError, "eos_token_id must be an int"),
        ([[1]], {"do_sample": True}, TypeError, "do_sample is no option"),
    ],
)
def test_wrong_requests_are_refused_before_anything_runs(load, prompts, options, error, message):
    model = load("llama", changes={"max_position_embeddings": 16})
    model.model.forward = None
    with pytest.raises(error, match=f"generate: .*{message}"):
        generate(model, prompts, **{"max_new_tokens": 4, **options})


def test_stream_checks_at_once(model):
    with pytest.raises(ValueError, match="stream: prompt must"):
        stream(model, [], max_new_tokens=1)
    with pytest.raises(TypeError, match=r"stream: model must be from models\.load"):
        stream(paddle.nn.Linear(1, 1), [1], max_new_tokens=1)


def test_a_record_is_dropped_if_a_call_needs_paddle():
    x, seen = tensor(np.float32([[1, 2], [3, 4]])), []

    def double():
        seen.append(0)
        pco.sampling_scaling_penalties_(x[:, 0], 0.5)

    step = graphs.Repeated(double, x.place, True, [])
    for _ in range(3):
        step()
    assert len(seen) == 3
    assert_same_bits(x, np.float32([[8, 2], [24, 4]]))
