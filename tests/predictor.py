"""`python predictor.py FOLDER` runs each program saved there, by the manual's recipe.

Each has a folder with `model.*` and `inputs*.npz`, and gets an `outputs*.npz` for each of those.
"""

import sys
from pathlib import Path

import numpy as np

import manual


def predict(folder):
    made = manual.run("behaviour.md", "create_predictor", path=str(folder / "model"))
    for path in sorted(folder.glob("inputs*.npz")):
        names = {"predictor": made["predictor"], "inputs": np.load(path)}
        outputs = manual.run("behaviour.md", "predictor.run()", **names)["outputs"]
        np.savez(folder / path.name.replace("inputs", "outputs"), *outputs)


if __name__ == "__main__":
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        print(folder.name, flush=True)
        predict(folder)
