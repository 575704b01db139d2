"""The gradients of QK-norm and RoPE."""

import torch
from torch import Tensor

from headlong._backends.cuda import registry, rotate
from headlong._backends.cuda.arguments import copies, heads, readable
from headlong._backends.cuda.jit.program import Program
from headlong._core.calls import Plan, RotateBackwardCall

_CTAS_PER_SM = 2  # for each of q and k


def decline(call: RotateBackwardCall) -> str | None:
    return rotate.decline_with(registry.ROTATE_BACKWARD, call.forward.rotation, call.forward.q, call.forward.k)


def plan(call: RotateBackwardCall) -> Plan:
    _, tiles, copied = rotate.plan(call.forward)
    return Plan(registry.ROTATE_BACKWARD.name, tiles, copied + copies(dq=call.dq, dk=call.dk))


def run(call: RotateBackwardCall, dq: Tensor, dk: Tensor, dq_weight: Tensor | None, dk_weight: Tensor | None) -> None:
    program, (q, k, rotation, _) = Program(call.device), call.forward
    head_dim, tokens = q.shape[-1], q.shape[:-2].numel()
    variant = rotate.Variant.of(rotation, head_dim)
    head_groups = -(-max(q.shape[-2], k.shape[-2]) // rotate.HEADS_AT_ONCE)
    ctas = min(variant.ctas(tokens * head_groups), _CTAS_PER_SM * program.target.sms)
    sums = q.new_empty(2, ctas, head_dim, dtype=torch.float32)
    program.add(
        rotate.source(registry.ROTATE_BACKWARD.path, variant, q.dtype),
        (ctas, 2),
        rotation=rotate.fields(rotation, head_dim),
        sides=[
            dict(heads=heads(readable(x)), gradients=heads(readable(gradient)), out=out, count=x.shape[-2])
            for x, gradient, out in ((q, call.dq, dq), (k, call.dk, dk))
        ],
        weight_sums=sums,
        tokens=tokens,
        rows=q.shape[-3],
    )
    program.run()
    if dq_weight is not None and dk_weight is not None:
        for gradient, total in zip((dq_weight, dk_weight), sums.sum(1), strict=True):
            gradient.copy_(total)
