"""Experts as a NumPy loop, in float64. It shares no code with the package."""

import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "swiglu": lambda gate, up: gate * _sigmoid(gate) * up,
    "geglu": lambda gate, up: gate / 2 * (1 + _erf(gate / math.sqrt(2))) * up,
    "geglu_tanh": lambda gate, up: (
        gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
    ),
    "clamped_swiglu": lambda gate, up: (
        np.minimum(gate, 7) * _sigmoid(1.702 * np.minimum(gate, 7)) * (np.clip(up, -7, 7) + 1)
    ),
}


def grouped_matmul(x, weight, counts, grad):
    """The result, and the gradients of `x` and `weight`."""
    x, weight, grad = (array.astype(np.float64) for array in (x, weight, grad))
    out, x_grad, weight_grad = np.zeros_like(grad), np.zeros_like(x), np.zeros_like(weight)
    for e, end in enumerate(np.cumsum(counts)):
        own = slice(end - counts[e], end)
        out[own], x_grad[own] = x[own] @ weight[e], grad[own] @ weight[e].T
        weight_grad[e] = x[own].T @ grad[own]
    return out, x_grad, weight_grad


def fused_experts(ids, arrays, grad, activation="swiglu", dtype=np.float64):
    """{"out": the result, name: the gradient of `arrays[name]`}. The gate's columns come first.

    With a `dtype`, each step's result is rounded to it, as in a loop of `matmul`s. The activation
    is differentiated numerically.
    """

    def rounded(array):
        return array.astype(dtype).astype(np.float64)

    given = {name: array.astype(np.float64) for name, array in arrays.items()}
    x, weights, gate_up, down = (given[name] for name in ("x", "weights", "gate_up", "down"))
    first_bias = given.get("gate_up_bias", np.zeros(gate_up.shape[::2]))
    last_bias = given.get("down_bias", np.zeros(down.shape[::2]))
    sums = {name: np.zeros_like(array) for name, array in given.items()}
    sums |= {
        "out": np.zeros(grad.shape),
        "gate_up_bias": 0 * first_bias,
        "down_bias": 0 * last_bias,
    }
    function, step, grad = ACTIVATIONS[activation], 2.0**-20, grad.astype(np.float64)
    for e in range(len(gate_up)):
        tokens, j = np.nonzero(ids == e)
        scale = weights[tokens, j, None]
        gate, up = np.split(rounded(rounded(x[tokens] @ gate_up[e]) + first_bias[e]), 2, axis=1)
        activated = rounded(function(gate, up))
        output = rounded(rounded(activated @ down[e]) + last_bias[e])
        np.add.at(sums["out"], tokens, scale * output)

        sums["weights"][tokens, j] = (grad[tokens] * output).sum(1)
        output_grad = rounded(scale * grad[tokens])
        sums["down"][e], sums["down_bias"][e] = activated.T @ output_grad, output_grad.sum(0)
        slopes = [
            function(gate + step, up) - function(gate - step, up),
            function(gate, up + step) - function(gate, up - step),
        ]
        activated_grad = rounded(output_grad @ down[e].T)
        both = rounded(np.hstack([activated_grad * slope / (2 * step) for slope in slopes]))
        sums["gate_up"][e], sums["gate_up_bias"][e] = x[tokens].T @ both, both.sum(0)
        np.add.at(sums["x"], tokens, rounded(both @ gate_up[e].T))
    return {
        name: sums[name] if name == "weights" else rounded(sums[name]) for name in ("out", *given)
    }


def assert_product(actual, exact, by_gpu_blas, message):
    """`exact` has sums that float32 holds. But cuBLAS may round partial sums to 16 bits."""
    if by_gpu_blas and actual.itemsize == 2:
        assert error(actual, exact) < 2**-7, message
    else:
        np.testing.assert_array_equal(actual, exact.astype(actual.dtype), message)


def error(actual, exact):
    """The root mean square of the error, relative to that of the exact values."""
    assert actual.shape == exact.shape
    return np.linalg.norm(actual.astype(np.float64) - exact) / (np.linalg.norm(exact) or 1)
