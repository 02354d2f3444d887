"""Runs saved programs under `paddle.inference`, in another process and by the manual's recipe."""

import sys

import numpy as np

from support import checkout, manual


def predict(batches, device, folder):
    """From {a program's path: [{input's name: array}]} to {that path: [[output]]}."""
    np.save(folder / "batches.npy", batches)
    command = [sys.executable, "-m", __name__, device]
    checkout.run(*command, cwd=folder, PYTHONPATH=checkout.SCRIPT_PATH)
    return np.load(folder / "outputs.npy", allow_pickle=True).item()


def _serve(path, batches, device):
    print(path, flush=True)
    made = manual.run("behaviour.md", "create_predictor", path=str(path), use_gpu=device == "gpu")
    for inputs in batches:
        names = {"predictor": made["predictor"], "inputs": inputs}
        yield manual.run("behaviour.md", "predictor.run()", **names)["outputs"]


if __name__ == "__main__":
    given = np.load("batches.npy", allow_pickle=True).item()
    np.save("outputs.npy", {path: list(_serve(path, given[path], sys.argv[1])) for path in given})
