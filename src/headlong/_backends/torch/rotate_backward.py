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
    cos_sin, out_of_range = rotate.token_cos_sin(call.forward)
    for x, weight, dout, dx, dweight in (
        (q, rotation.q_weight, call.dq, dq, dq_weight),
        (k, rotation.k_weight, call.dk, dk, dk_weight),
    ):
        gradient = rotate.widen(dout)
        if cos_sin is not None and out_of_range is not None:
            cos, sin = cos_sin
            gradient = rotate.rotate(gradient, cos, -sin, rotation.interleaved).masked_fill_(out_of_range, math.nan)
        if weight is not None and dweight is not None:
            x = rotate.widen(x)
            inverse_rms = rotate.inverse_rms(x, rotation.eps)
            normal = x * inverse_rms
            dweight.copy_((gradient * normal).flatten(0, -2).sum(0))
            gradient = gradient * (weight.to(x.dtype) + rotation.weight_offset)
            gradient = inverse_rms * (gradient - normal * (gradient * normal).mean(-1, keepdim=True))
        dx.copy_(gradient)
