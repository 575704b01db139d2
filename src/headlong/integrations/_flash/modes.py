"""FlashAttention's behaviour under autocast and autograd.

Its kernels ignore autocast, so bf16 under the default fp16 autocast keeps its range. It runs calls that have no
gradient on tensors that need one, so their error waits for the backward pass.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import headlong


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def own_precision(q: Tensor, *others: Tensor) -> AbstractContextManager[Any]:
    """Leave to autocast only what FlashAttention would refuse: fp32, and a mix of dtypes."""
    if all(isinstance(tensor, Tensor) and tensor.dtype == q.dtype != torch.float32 for tensor in (q, *others)):
        return without_autocast(q)
    return nullcontext()


def rotate_pair(q: Tensor, k: Tensor, rope: headlong.Rope, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    with without_autocast(q):
        return headlong.qk_norm_rope(q, k, positions, rope=rope)


def rotate(x: Tensor, rope: headlong.Rope, positions: Tensor | None) -> Tensor:
    return rotate_pair(x, x.detach()[..., :1, :], rope, positions)[0]  # the kernel wants a k of at least one head


def forward_only(what: str, inputs: Sequence[object], function: Callable[[], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
    """`function` gives the output and perhaps the LSE. A backward pass from those to `inputs` raises, naming `what`."""
    if not torch.is_grad_enabled():
        return function()
    tracked = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    with torch.no_grad():
        out, lse = function()
    if not tracked:
        return out, lse
    zero = _NoGradient.apply(what, *tracked)
    return out + zero, None if lse is None else lse + zero


class _NoGradient(torch.autograd.Function):
    """A zero that depends on the inputs."""

    @staticmethod
    def forward(context: Any, what: str, *inputs: Tensor) -> Tensor:
        context.what, context.signatures = what, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse(gradient, context.what)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in context.signatures)


# An op, since `torch.compile` traces the backward pass whether or not it will run.
@torch.library.custom_op("headlong::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor, what: str) -> Tensor:
    raise NotImplementedError(f"{what} has no gradient; detach its inputs or its result, or call under torch.no_grad()")


_refuse.register_fake(lambda gradient, what: torch.empty_like(gradient))
