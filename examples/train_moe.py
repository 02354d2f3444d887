"""Trains a small mixture of experts, and prints its loss and each expert's load.

python examples/train_moe.py            # in dygraph
python examples/train_moe.py --static   # under to_static
"""

from __future__ import annotations

import argparse

import numpy as np
import paddle
from paddle import Tensor, nn

import paddle_custom_ops as pco

HIDDEN, N_EXPERT, BATCH, STEPS = 16, 4, 256, 100
BALANCE_WEIGHT = 0.05


class Model(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        experts = [
            nn.Sequential(nn.Linear(HIDDEN, 32), nn.GELU(), nn.Linear(32, HIDDEN))
            for _ in range(N_EXPERT)
        ]
        self.moe = pco.moe.MoELayer(nn.Linear(HIDDEN, N_EXPERT), experts, k=2, capacity_factor=1.25)

    def forward(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, balance, load = self.moe(x)
        return nn.functional.mse_loss(y, target), balance, load


def train(static: bool) -> None:
    paddle.seed(0)
    model = Model()
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    if static:
        model = paddle.jit.to_static(model, full_graph=True)

    # The tokens lie in clusters, and each cluster has its own linear map to learn.
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(N_EXPERT, HIDDEN))
    maps = rng.normal(size=(N_EXPERT, HIDDEN, HIDDEN)) / HIDDEN**0.5
    for step in range(STEPS + 1):
        cluster = rng.integers(N_EXPERT, size=BATCH)
        x = centres[cluster] + 0.5 * rng.normal(size=(BATCH, HIDDEN))
        target = np.einsum("ti,tio->to", x, maps[cluster])

        loss, balance, load = model(*(paddle.to_tensor(a, "float32") for a in (x, target)))
        (loss + BALANCE_WEIGHT * balance).backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % 25 == 0:
            print(
                f"step {step:3}  loss {loss.item():.4f}  "
                f"balance {balance.item():.3f}  load {load.tolist()}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small mixture of experts.")
    parser.add_argument("--static", action="store_true", help="train under paddle.jit.to_static")
    train(parser.parse_args().static)
