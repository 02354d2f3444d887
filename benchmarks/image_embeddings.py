"""Times how a vision-language model places its image embeddings, with and without the patch.

The step is Qwen2.5-VL's: expand the mask of image tokens, and call `masked_scatter`. It runs on one
CPU thread, in float32, and needs Paddle 3.
"""

from __future__ import annotations

import argparse
import os

os.environ["OMP_NUM_THREADS"] = "1"  # Paddle reads it on import.

import numpy as np
import paddle

import timer
from paddle_custom_ops.integrations import tensor_methods

IMAGE_TOKEN = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--image-tokens", type=int, default=1024)
    parser.add_argument("--hidden", type=int, default=3584)
    options = parser.parse_args()
    if not 0 < options.image_tokens <= options.tokens:
        parser.error("--image-tokens must be between 1 and --tokens")
    if not hasattr(paddle, "masked_scatter"):
        raise SystemExit("this Paddle has no masked_scatter to compare with")

    paddle.set_device("cpu")
    paddle.seed(0)
    ids = np.zeros((1, options.tokens), np.int64)
    start = (options.tokens - options.image_tokens) // 2
    ids[0, start : start + options.image_tokens] = IMAGE_TOKEN
    input_ids = paddle.to_tensor(ids)
    inputs_embeds = paddle.randn([1, options.tokens, options.hidden])
    image_embeds = paddle.randn([options.image_tokens, options.hidden])

    def step() -> paddle.Tensor:
        mask = (input_ids == IMAGE_TOKEN).unsqueeze(-1).expand_as(inputs_embeds)
        return inputs_embeds.masked_scatter(mask, image_embeds)

    expected, stock = step().numpy(), timer.queued(step)
    tensor_methods.patch()
    actual, patched = step().numpy(), timer.queued(step)
    tensor_methods.unpatch()
    if not np.array_equal(actual, expected):
        raise SystemExit("the patched result differs from Paddle's")

    print(f"Paddle {paddle.__version__}, {vars(options)}")
    print(f"stock   {stock / 1000:10.2f} ms")
    print(f"patched {patched / 1000:10.2f} ms")
    print(f"stock / patched: {stock / patched:.1f}, with equal results")
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()
