"""The launcher of `kernels/rotate_backward.cu`."""

import struct

import torch
from torch import Tensor

from headlong._backends.cuda import alignment, hardware, rotate
from headlong._backends.cuda.launchers import rotation
from headlong._backends.cuda.runtime.arguments import HEADS, heads
from headlong._backends.cuda.runtime.program import Program
from headlong._backends.cuda.runtime.source import Source
from headlong._core.calls import Plan, RotateBackwardCall

_SIDE = f"{HEADS * 2} Pi0P"
_ARGUMENTS = struct.Struct(f"{rotation.ROTATION} {_SIDE * 2} P 2i")
_BLOCKS_A_MULTIPROCESSOR = 2  # for each of q and k


def source(input_format: torch.dtype, variant: rotation.Variant) -> Source:
    return rotation.source("rotate_backward", variant, input_format=input_format, argument_bytes=_ARGUMENTS.size)


def decline(call: RotateBackwardCall) -> str | None:
    return rotate.decline(call.forward)


def plan(call: RotateBackwardCall) -> Plan:
    _, tiles, copies = rotate.plan(call.forward)
    return Plan("headlong_rotate_backward", tiles, copies + alignment.copies(dq=call.dq, dk=call.dk))


def run(call: RotateBackwardCall, dq: Tensor, dk: Tensor, dq_weight: Tensor | None, dk_weight: Tensor | None) -> None:
    q, k, q_gradient, k_gradient = map(alignment.readable, (call.forward.q, call.forward.k, call.dq, call.dk))
    head_dim, tokens, device = q.shape[-1], q.shape[:-2].numel(), call.device.index
    variant = rotation.Variant.of(call.forward.rotation, head_dim)
    bundles = -(-max(q.shape[-2], k.shape[-2]) // rotation.HEADS_AT_ONCE)
    blocks = min(variant.blocks(tokens * bundles), _BLOCKS_A_MULTIPROCESSOR * hardware.multiprocessors(device))
    sums = q.new_empty(2, blocks, head_dim, dtype=torch.float32)
    fields = (
        *rotation.fields(call.forward.rotation, head_dim),
        *(*heads(q), *heads(q_gradient), dq, q.shape[-2]),
        *(*heads(k), *heads(k_gradient), dk, k.shape[-2]),
        *(sums, tokens, q.shape[-3]),
    )
    program = Program(call.device)
    program.add(source(q.dtype, variant), (blocks, 2), _ARGUMENTS, fields)
    program.run()
    if dq_weight is not None and dk_weight is not None:
        for gradient, total in zip((dq_weight, dk_weight), sums.sum(1), strict=True):
            gradient.copy_(total)
