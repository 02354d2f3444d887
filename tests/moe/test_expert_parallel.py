"""Real processes, under gloo on loopback, against one process that has all the experts."""

import os
import pickle
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import layer_cases
from layer_cases import (
    HIDDEN,
    N_EXPERT,
    SHARDED,
    WIDTH,
    Dense,
    Stacked,
    assert_close,
    data,
    parts,
    step,
)
from paddle_custom_ops.moe import MoELayer
from support import PADDLE_3
from support.checkout import SCRIPT_PATH

N_PROCESS = 3


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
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
        "PADDLE_DISTRI_BACKEND": "gloo",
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
                [sys.executable, layer_cases.__file__, str(rank)],
                cwd=folder,
                env={**environment, "PADDLE_TRAINER_ID": str(rank)},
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


def test_two_layers_and_a_rank_with_no_tokens(processes):
    ranks = [results["stacked"] for results in processes]
    expected = step(Stacked(Dense(*parts(width=HIDDEN), 2), Dense(*parts(), 2, 0.8)), *data(7, 2))
    for prefix in ("first.", "second."):
        *actual, whole = (
            {name.removeprefix(prefix): value for name, value in results.items()}
            for results in [*ranks, expected]
        )
        actual = joined(actual)
        assert_close(actual, {name: whole[name] for name in actual})


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6's DataParallel fails on no_sync parameters")
def test_data_parallel_averages_the_gate_and_leaves_the_experts(processes):
    ranks = [results["DataParallel"] for results in processes]
    expected = step(Dense(*parts(), 2), *data(21))
    assert_close(joined(ranks), expected)
    np.testing.assert_allclose(ranks[0]["gate.weight"], expected["gate.weight"] / N_PROCESS)


def test_no_grad(processes):
    outputs, stopped = zip(*(results["no_grad"] for results in processes))
    np.testing.assert_allclose(np.stack(outputs), step(Dense(*parts(), 2), *data(3, 7))["y"])
    assert all(stopped)


def test_no_rank_has_tokens(processes):
    for results in processes:
        results = dict(results["no tokens at all"])
        assert results.pop("y").shape == (0, WIDTH)
        assert not any(value.any() for value in results.values())
