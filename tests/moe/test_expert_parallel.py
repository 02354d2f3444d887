"""Real processes, on loopback, against one process that has all the experts."""

import os
import pickle
import socket
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest

import ranks as script
from layer_cases import (
    HIDDEN,
    N_EXPERT,
    WIDTH,
    Dense,
    assert_close,
    data,
    gated_layer,
    masked_step,
    padded_data,
    parts,
    step,
)
from paddle_custom_ops.moe import MoELayer
from ranks import GATED, SHARDED, Stacked
from support import PADDLE_3, assert_same_bits, tensor
from support.checkout import SCRIPT_PATH

needs_data_parallel = pytest.mark.skipif(
    not PADDLE_3, reason="Paddle 2.6's DataParallel fails on no_sync parameters"
)
N_PROCESS = 3


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def processes(request, tmp_path_factory):
    """What each process returned from `run_rank`."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {
        **os.environ,
        "PYTHONPATH": SCRIPT_PATH,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "FLAGS_selected_gpus": "0",
        "PADDLE_DISTRI_BACKEND": request.param,
        "PADDLE_TRAINERS_NUM": str(N_PROCESS),
        "PADDLE_MASTER": address,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": address.partition(":")[2],
        "PADDLE_CURRENT_ENDPOINT": address,
        "PADDLE_TRAINER_ENDPOINTS": ",".join([address] * N_PROCESS),
    }
    with open(folder / "log", "a") as log:
        workers = [
            subprocess.Popen(
                [sys.executable, script.__file__, str(rank)],
                cwd=folder,
                # NCCL lets the ranks share a GPU only if they seem to be on different hosts.
                env={**environment, "PADDLE_TRAINER_ID": str(rank), "NCCL_HOSTID": f"rank{rank}"},
                stdout=log,
                stderr=log,
            )
            for rank in range(N_PROCESS)
        ]
    try:
        deadline = time.monotonic() + 90
        codes = [None]
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [worker.poll() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert codes == [0] * N_PROCESS, (folder / "log").read_text()
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(N_PROCESS)]


def joined(ranks):
    """The ranks' results, put together as one process would have them."""
    whole = {name: np.concatenate([r[name] for r in ranks if name in r]) for name in ("y", "x")}
    whole.update({n: sum(r[n] for r in ranks) for n in ("loss", "gate.weight", "gate.bias")})
    whole["load"] = ranks[0]["load"]
    n_local = N_EXPERT // len(ranks)
    for expert in range(N_EXPERT):
        rank, local = divmod(expert, n_local)
        for name in ("weight", "bias"):
            whole[f"experts.{expert}.{name}"] = ranks[rank][f"experts.{local}.{name}"]
    return whole


@pytest.mark.parametrize("kind", [MoELayer, Dense])
@pytest.mark.parametrize("name", SHARDED)
def test_ranks_match_one_process(processes, name, kind):
    case = SHARDED[name]
    ranks = [results[name] for results in processes if name in results]
    layer = kind(*parts(case.shunned), 2, capacity_factor=case.factor)
    expected = step(layer, *data(sum(case.tokens)))
    if case.constant_input == 0:
        expected["x"] = expected["x"][case.tokens[0] :]
    assert_close(joined(ranks), expected)
    assert [len(rank["y"]) for rank in ranks] == list(case.tokens)
    assert all(np.array_equal(rank["load"], expected["load"]) for rank in ranks)
    assert not expected["load"][list(case.shunned)].any()


@pytest.mark.parametrize("name", GATED)
def test_gated_experts_match_one_process(processes, name):
    case = SHARDED[name]
    ranks = [results[name, "gated"] for results in processes if name in results]
    layer = gated_layer(None, case.shunned, capacity_factor=case.factor)
    expected = masked_step(layer, *padded_data(sum(case.tokens)))
    whole = {}
    for key in expected:
        own = [rank[key] for rank in ranks if key in rank]
        is_split = key in ("x", "y") or key.startswith("experts.")
        whole[key] = np.concatenate(own) if is_split else own[0] if key == "load" else sum(own)
    assert_close(whole, expected, 2e-5)


def test_quantized_experts_match_one_process(processes):
    leftovers, ranks, states = zip(*(results["quantized_experts"] for results in processes))
    layer = script.quantized_gated_layer(None)
    expected, split = masked_step(layer, *padded_data(12)), ("x", "y", "experts.down_bias")
    whole = {key: np.concatenate([rank[key] for rank in ranks]) for key in split}
    assert_close(whole, {key: expected[key] for key in split}, 2e-5)
    assert leftovers == (([], []),) * N_PROCESS
    for state in states:
        assert_close(state, script.arrays(layer.state_dict()), 0)


def test_gated_experts_wait_once(processes):
    assert [results["waits"] for results in processes] == [1] * N_PROCESS


def test_a_full_state_of_gated_experts(processes):
    expected = script.arrays(gated_layer().state_dict())
    for n_rank, members in ((3, processes), (2, processes[1:])):
        for leftovers, state in (results["stacked_states"][n_rank] for results in members):
            assert leftovers == ([], [])
            assert_close(state, expected, 0)
    for message in processes[0]["stacked_states"]["refusals"]:
        assert "state must have all the experts" in message


def test_the_bias_follows_the_load_of_all_ranks(processes):
    layer, (x, _, mask) = gated_layer(), map(tensor, padded_data(N_PROCESS, 7))
    layer.update_bias(layer(x, mask)[2], 0.125)
    for bias in (bias for results in processes for bias in results["bias_updates"]):
        assert_same_bits(layer.selection_bias, bias)


def assert_two_layers_match(ranks, expected):
    for prefix in ("first.", "second."):
        *actual, whole = (
            {name.removeprefix(prefix): value for name, value in results.items()}
            for results in [*ranks, expected]
        )
        actual = joined(actual)
        assert_close(actual, {name: whole[name] for name in actual})


def test_two_layers_and_a_rank_with_no_tokens(processes):
    expected = step(Stacked(Dense(*parts(width=HIDDEN), 2), Dense(*parts(), 2, 0.8)), *data(7, 2))
    assert_two_layers_match([results["stacked"] for results in processes], expected)


def test_layers_side_by_side_whose_experts_differ_in_depth(processes):
    expected = step(script.side_by_side(None), *data(9))
    assert_two_layers_match([results["beside_each_other"] for results in processes], expected)


def test_ranks_that_compute_different_graphs_all_raise(processes):
    assert all("in different orders" in results["different_graphs"] for results in processes)


def test_a_second_backward_pass_needs_retain_graph(processes):
    for once, twice, message in (results["backward_twice"] for results in processes):
        np.testing.assert_allclose(twice, 2 * once)
        assert "retain_graph=True" in message


def test_a_dropped_graph_is_freed(processes):
    assert [results["kept_graphs"] for results in processes] == [[False] * 3] * N_PROCESS


def assert_is_the_whole_state(state):
    expected = script.arrays(script.quantized_model(None).state_dict())
    assert state.keys() == expected.keys()
    for name, value in expected.items():
        assert_same_bits(state[name], value)


def test_a_full_state_moves_between_numbers_of_ranks(processes):
    for n_rank, members in ((3, processes), (2, processes[1:])):
        for leftovers, state in (results["states"][n_rank] for results in members):
            assert leftovers == ([], [])
            assert_is_the_whole_state(state)


def test_a_ranks_own_state_loads_on_that_rank_but_not_as_a_full_one(processes):
    for results in processes:
        assert_is_the_whole_state(results["states"]["own"])
        assert "state must have all the experts" in results["states"]["refusal"]


def test_clipping_by_global_norm(processes):
    layer = Dense(*parts(), 2)
    gradients = step(layer, *data(21))
    assert np.linalg.norm(gradients["gate.weight"]) > 1
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip).step()
    for states in zip(*(results["clipping"] for results in processes)):
        assert_close(states[0], script.arrays(layer.state_dict()), 1e-6)
        for state in states:
            assert_same_bits(state["gate.weight"], states[0]["gate.weight"])


def test_all_ranks_skip_a_step_if_one_overflows(processes):
    assert [results["overflow"] for results in processes] == [True] * N_PROCESS


def test_the_ranks_share_one_folder(processes):
    for first, second, unfinished in (results["one_folder"] for results in processes):
        for before, after, n_file in (first, second):
            assert_same_bits(after, before)
            assert n_file == 2 * N_PROCESS
        assert_same_bits(unfinished[1], second[0])


@needs_data_parallel
def test_data_parallel_over_copies_of_the_experts_is_refused(processes):
    assert "cannot keep copies of them alike" in processes[1]["copies_under_data_parallel"]


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 cannot gather a sharded tensor under gloo")
def test_a_sharded_tensor(processes):
    x = data(6)[0].astype(np.float32)
    expected = np.where(x > 0, x / 2, x * 2)
    wholes, *shards = zip(*(results["sharded_tensor"] for results in processes))
    for actual in (*wholes, *map(np.concatenate, shards)):
        assert_same_bits(actual, expected)


@needs_data_parallel
def test_data_parallel_leaves_the_experts_buffers(processes):
    for results in processes:
        assert_is_the_whole_state(results["buffers_under_data_parallel"])


@needs_data_parallel
def test_data_parallel_averages_all_gradients(processes):
    ranks = [results["data_parallel"] for results in processes]
    expected = step(Dense(*parts(), 2), *data(21))
    expected |= {k: v / N_PROCESS for k, v in expected.items() if k.startswith("experts.")}
    assert_close(joined(ranks), expected)
    np.testing.assert_allclose(ranks[0]["gate.weight"], expected["gate.weight"] / N_PROCESS)


def test_no_grad(processes):
    outputs, stopped = zip(*(results["no_grad"] for results in processes))
    np.testing.assert_allclose(np.stack(outputs), step(Dense(*parts(), 2), *data(3, 7))["y"])
    assert all(stopped)


def test_no_rank_has_tokens(processes):
    for results in processes:
        results = dict(results["no_tokens_at_all"])
        assert results.pop("y").shape == (0, WIDTH)
        assert not any(value.any() for value in results.values())
