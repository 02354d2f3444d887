"""Sampling penalties: a dense op, and one whose cost follows the history."""

from __future__ import annotations

from typing import Any, Union

from paddle import Tensor

from . import _checks
from ._paddle import dtypes, inplace, ops, tracing

Penalty = Union[float, Tensor]

# The smallest allowed value of a penalty that scales, and of one that is subtracted.
_SCALING = _checks.FLOAT32_TINY
_SUBTRACTED = -_checks.FLOAT32_MAX

_OR_FLOAT32 = {
    "float32": ("float32",),
    "float16": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
}


def _scaling_arguments(
    op: str, logits: Tensor, penalties: Penalty, validate: bool
) -> tuple[Any, ...]:
    allowed = _OR_FLOAT32[_checks.tensor(op, "logits", logits, dtypes.UP_TO_FLOAT32)]
    tensor, number = _checks.tensor_or_float(
        op, "scaling_penalties", penalties, logits, allowed, _SCALING
    )
    return tensor, number, _checks.flag(op, "validate", validate)


@tracing.traced_whole
def sampling_scaling_penalties(
    logits: Tensor, scaling_penalties: Penalty, *, validate: bool = True
) -> Tensor:
    """`logit / penalty` where the logit is above 0, and otherwise `logit * penalty`.

    It is computed in float32 and rounded once, and is differentiable in the logits.

    Args:
        logits: A float32, float16 or bfloat16 tensor.
        scaling_penalties: A number, or a tensor that broadcasts to the logits, of their dtype or
            float32.
        validate: Whether a penalty in a tensor that is not finite and positive raises `ValueError`,
            which waits for the device. If not, it is applied as it is. A number is always checked.

    Example:
        >>> sampling_scaling_penalties(paddle.to_tensor([2.0, -2.0]), 2).tolist()
        [1.0, -4.0]
    """
    arguments = _scaling_arguments(
        "sampling_scaling_penalties", logits, scaling_penalties, validate
    )
    return ops.call("pco_scaling_penalties", logits, *arguments)[0]


@tracing.traced_whole
def sampling_scaling_penalties_(
    logits: Tensor, scaling_penalties: Penalty, *, validate: bool = True
) -> Tensor:
    """The in-place form of `sampling_scaling_penalties`. If it raises, nothing has changed."""
    op = "sampling_scaling_penalties_"
    arguments = _scaling_arguments(op, logits, scaling_penalties, validate)
    return inplace.update(op, "pco_scaling_penalties", logits, arguments, has_gradient=False)


def _token_arguments(
    op: str,
    logits: Tensor,
    token_ids: Tensor,
    repetition: Penalty,
    frequency: Penalty,
    presence: Penalty,
    prompt_lengths: Tensor | None,
    validate: bool,
) -> tuple[Any, ...]:
    _checks.tensor(op, "logits", logits, dtypes.UP_TO_FLOAT32)
    _checks.tensor(op, "token_ids", token_ids, dtypes.INDEX)
    repetitions, r = _checks.tensor_or_float(
        op, "repetition", repetition, logits, dtypes.FLOAT, _SCALING
    )
    frequencies, f = _checks.tensor_or_float(
        op, "frequency", frequency, logits, dtypes.FLOAT, _SUBTRACTED
    )
    presences, p = _checks.tensor_or_float(
        op, "presence", presence, logits, dtypes.FLOAT, _SUBTRACTED
    )
    if prompt_lengths is not None:
        _checks.option_tensor(op, "prompt_lengths", prompt_lengths, logits, dtypes.INDEX)
        if not prompt_lengths.shape:  # A static program would take it for no tensor.
            raise ValueError(f"{op}: prompt_lengths must have shape [batch], but has []")
    validate = _checks.flag(op, "validate", validate)
    return token_ids, repetitions, frequencies, presences, prompt_lengths, [r, f, p], validate


@tracing.traced_whole
def apply_token_penalties(
    logits: Tensor,
    token_ids: Tensor,
    *,
    repetition: Penalty = 1.0,
    frequency: Penalty = 0.0,
    presence: Penalty = 0.0,
    prompt_lengths: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """Penalize the logit of each token in a row's history. It has no gradient.

    Each distinct token is scaled once by `repetition`, as in `sampling_scaling_penalties`. If it
    came `count` times after the prompt, `frequency * count + presence` is then subtracted. Each
    penalty is a number, or a float tensor with a value for each row.

    Args:
        logits: `[batch, vocabulary]`, in float32, float16 or bfloat16.
        token_ids: `[batch, length]`, int64 or int32. Negative ids are padding.
        repetition: Finite and positive.
        frequency: Finite.
        presence: Finite.
        prompt_lengths: `[batch]`. The length of each row's prompt, including padding. Prompt
            tokens get only the repetition penalty.
        validate: Whether an id past the vocabulary or a bad penalty in a tensor raises
            `ValueError`, which waits for the device. If not, the id is ignored and the penalty is
            applied as it is.

    Example:
        >>> logits, history = paddle.to_tensor([[2.0, -2.0, 4.0]]), paddle.to_tensor([[0, 1, 1]])
        >>> apply_token_penalties(logits, history, repetition=2, frequency=0.5).tolist()
        [[0.5, -5.0, 4.0]]
    """
    op = "apply_token_penalties"
    arguments = _token_arguments(
        op, logits, token_ids, repetition, frequency, presence, prompt_lengths, validate
    )
    return ops.call("pco_token_penalties", logits, *arguments)[0]


@tracing.traced_whole
def apply_token_penalties_(
    logits: Tensor,
    token_ids: Tensor,
    *,
    repetition: Penalty = 1.0,
    frequency: Penalty = 0.0,
    presence: Penalty = 0.0,
    prompt_lengths: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """The in-place form of `apply_token_penalties`, which touches only the logits that it names."""
    op = "apply_token_penalties_"
    arguments = _token_arguments(
        op, logits, token_ids, repetition, frequency, presence, prompt_lengths, validate
    )
    return inplace.update(op, "pco_token_penalties", logits, arguments, has_gradient=False)
