"""Calls that have no gradient. FlashAttention runs them on tensors that need one, so the refusal waits for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def run(what: str, inputs: Sequence[object], function: Callable[[], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
    """`function` gives the output and perhaps the LSE. A backward pass from those to `inputs` raises, naming `what`."""
    if not torch.is_grad_enabled():
        return function()
    tracked = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    with torch.no_grad():
        out, lse = function()
    if not tracked:
        return out, lse
    zero = _Refusal.apply(what, *tracked)
    return out + zero, None if lse is None else lse + zero


class _Refusal(torch.autograd.Function):
    """A zero that depends on the inputs."""

    @staticmethod
    def forward(context: Any, what: str, *inputs: Tensor) -> Tensor:
        context.what, context.forms = what, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse(gradient, context.what)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in context.forms)


# An op, since `torch.compile` traces the backward pass whether or not it will run.
@torch.library.custom_op("headlong::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor, what: str) -> Tensor:
    raise NotImplementedError(f"{what} has no gradient; detach its inputs or its result, or call under torch.no_grad()")


_refuse.register_fake(lambda gradient, what: torch.empty_like(gradient))
