"""From logits to the next token in one call. See docs/sampling.md."""

from __future__ import annotations

import itertools
from typing import Any, Union

from paddle import Tensor

from . import _checks
from ._paddle import dtypes, modes, ops, tracing

FloatOption = Union[float, Tensor]
IntOption = Union[int, Tensor]

# Makes each unseeded call distinct, so that a static program does not merge two.
_call_numbers = itertools.count()


def _float(name: str, value: Any, logits: Tensor, is_share: bool) -> tuple[Tensor | None, float]:
    if type(value) is float and 0 <= value <= 1:  # The usual case, without the calls below.
        return None, value
    tensor, number = _checks.tensor_or_float("sample", name, value, logits, dtypes.FLOAT, 0)
    if is_share and number > 1:
        raise _checks.wrong_number("sample", name, "from 0 to 1", value)
    return tensor, number


def _integer(
    name: str, value: Any, logits: Tensor, minimum: int, maximum: int
) -> tuple[Tensor | None, int]:
    if type(value) is int and minimum <= value <= maximum:
        return None, value
    if isinstance(value, modes.TENSOR_TYPES):
        return _checks.option_tensor("sample", name, value, logits, dtypes.INDEX), 0
    return None, _checks.integer("sample", name, value, minimum, maximum)


@tracing.traced_whole
def sample(
    logits: Tensor,
    *,
    temperature: FloatOption = 1.0,
    top_k: IntOption = 0,
    top_p: FloatOption = 1.0,
    min_p: FloatOption = 0.0,
    seed: IntOption | None = None,
    step: IntOption = 0,
    return_logprobs: bool = False,
    validate: bool = True,
) -> Any:
    """Draw a token from each row, after temperature, top-k, top-p and min-p in that order.

    Each option from `temperature` to `step` is a number, or a tensor with a value for each row.

    Args:
        logits: `[batch, vocabulary]`, in float32, float16 or bfloat16. A token of `-inf` is never
            drawn.
        temperature: It divides the logits. With 0, the first largest logit wins.
        top_k: Keeps this many tokens, and in a tie the lower ids. With 0 or -1, all stay.
        top_p: Of those, keeps the fewest that have this share of their probability.
        min_p: Keeps the tokens whose probability is at least this share of the largest.
        seed: With a seed for each row, a row's token depends only on its own logits, options, seed
            and step, on every device. One seed for the batch, from 0 to 2^64 - 1, is mixed with
            each row's index. With None, each call takes one from `paddle.seed`'s generator.
        step: The position in the sequence. A seed draws anew at each step.
        return_logprobs: Whether to also return each token's log-probability under the logits as
            they were given, in float32. It has no gradient.
        validate: Whether a row with NaN, `+inf`, no finite logit or a bad option raises
            `ValueError`, which waits for the device. If not, such a row is greedy.

    Returns:
        The tokens, `[batch]` in int64. With `return_logprobs`, the pair `(tokens, logprobs)`.

    Example:
        >>> logits = paddle.to_tensor([[0.0, 9.0, 1.0], [5.0, 0.0, 1.0]])
        >>> sample(logits, temperature=0.8, top_p=0.9).tolist()
        [1, 0]
    """
    _checks.tensor("sample", "logits", logits, dtypes.UP_TO_FLOAT32)
    is_fresh = seed is None
    if is_fresh:
        seeds, number = None, next(_call_numbers)
    else:
        seeds, number = _integer("seed", seed, logits, 0, 2**64 - 1)
    tensors, numbers = zip(
        _float("temperature", temperature, logits, is_share=False),
        _integer("top_k", top_k, logits, -1, _checks.INT64_MAX),
        _float("top_p", top_p, logits, is_share=True),
        _float("min_p", min_p, logits, is_share=True),
        (seeds, number - (number >> 63 << 64)),  # The same bits, as an int64.
        _integer("step", step, logits, 0, _checks.INT64_MAX),
    )
    with_logprobs = _checks.flag("sample", "return_logprobs", return_logprobs)
    flags = is_fresh, with_logprobs, _checks.flag("sample", "validate", validate)
    not_constant = ops.not_constant() if is_fresh and not modes.in_dynamic_mode() else None
    logprobs, tokens = ops.call("pco_sample", logits, *tensors, not_constant, *numbers, *flags)
    return (tokens, logprobs) if with_logprobs else tokens
