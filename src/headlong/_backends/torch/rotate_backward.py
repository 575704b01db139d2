"""The gradients of the norm and RoPE, as PyTorch's elementwise operations and sums."""

import math

from torch import Tensor

from headlong._backends.torch import rotate
from headlong._core.calls import Plan, RotateBackwardCall


def decline(call: RotateBackwardCall) -> str | None:
    return None


def plan(call: RotateBackwardCall) -> Plan:
    return rotate.plan(call.forward)


def run(call: RotateBackwardCall, dq: Tensor, dk: Tensor, dq_weight: Tensor | None, dk_weight: Tensor | None) -> None:
    q, k, rotation, _ = call.forward
    turn, stray = rotate.token_turns(call.forward)
    for x, weight, dout, dx, dweight in (
        (q, rotation.q_weight, call.dq, dq, dq_weight),
        (k, rotation.k_weight, call.dk, dk, dk_weight),
    ):
        gradient = rotate.widen(dout)
        if turn is not None and stray is not None:
            cos, sin = turn
            gradient = rotate.rotate(gradient, cos, -sin, rotation.interleaved).masked_fill_(stray, math.nan)
        if weight is not None and dweight is not None:
            x = rotate.widen(x)
            inverse_root = rotate.inverse_root(x, rotation.eps)
            normal = x * inverse_root
            dweight.copy_((gradient * normal).flatten(0, -2).sum(0))
            gradient = gradient * (weight.to(x.dtype) + rotation.weight_offset)
            gradient = inverse_root * (gradient - normal * (gradient * normal).mean(-1, keepdim=True))
        dx.copy_(gradient)
