"""The launcher of `kernels/rotate.cu`."""

import struct

import torch
from torch import Tensor

from headlong._backends.cuda import alignment, hardware
from headlong._backends.cuda.launchers import rotation
from headlong._backends.cuda.runtime.arguments import HEADS, heads
from headlong._backends.cuda.runtime.program import Program
from headlong._backends.cuda.runtime.source import Source
from headlong._core.calls import Plan, Repeat, RotateCall

_ARGUMENTS = struct.Struct(f"{rotation.ROTATION} {HEADS * 2} PP 4i")


def source(input_format: torch.dtype, variant: rotation.Variant) -> Source:
    return rotation.source("rotate", variant, input_format=input_format, argument_bytes=_ARGUMENTS.size)


def decline(call: RotateCall) -> str | None:
    return hardware.unsuitable(call.device) or rotation.unsuitable(call.rotation, call.q, call.k)


def plan(call: RotateCall) -> Plan:
    lanes = rotation.Variant.of(call.rotation, call.q.shape[-1]).rotation_lanes
    copies = alignment.copies(q=call.q, k=call.k, **rotation.tables(call.rotation))
    return Plan("headlong_rotate", f"{lanes} lanes × {rotation.HEADS_AT_ONCE} heads", copies)


def run(call: RotateCall, q_out: Tensor, k_out: Tensor) -> Repeat:
    q, k = alignment.readable(call.q), alignment.readable(call.k)
    variant, tokens = rotation.Variant.of(call.rotation, q.shape[-1]), q.shape[:-2].numel()
    bundles = sum(-(-tensor.shape[-2] // rotation.HEADS_AT_ONCE) for tensor in (q, k))
    fields = (
        *rotation.fields(call.rotation, q.shape[-1]),
        *(*heads(q), *heads(k), q_out, k_out),
        *(tokens, q.shape[-3], q.shape[-2], k.shape[-2]),
    )
    program = Program(call.device)
    program.add(source(q.dtype, variant), (variant.blocks(tokens * bundles), 1), _ARGUMENTS, fields)
    return program.run()
