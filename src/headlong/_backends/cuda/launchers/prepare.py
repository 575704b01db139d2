"""The launcher of `kernels/prepare.cu`."""

import functools
import struct

import torch
from torch import Tensor

from headlong._backends.cuda.launchers.problem import PROBLEM, Problem
from headlong._backends.cuda.runtime.arguments import HEADS, heads
from headlong._backends.cuda.runtime.program import Program, Scratch
from headlong._backends.cuda.runtime.source import Constants, Source
from headlong._core.calls import Gradients

TICKET_COUNTERS = 2  # one for each pass
MAX_TICKETS = 2**30

_ARGUMENTS = struct.Struct(f"{PROBLEM} {HEADS * 2} PP 3P Pq P 2i")
_THREADS, _TOKENS = 128, 16
_HEADS_A_BLOCK, _MAX_GRID_HEIGHT = 8, 65535


@functools.cache
def source(input_format: torch.dtype, output_format: torch.dtype, gradient_format: torch.dtype, packed: bool) -> Source:
    constants: Constants = {
        "input_format": input_format,
        "output_format": output_format,
        "gradient_format": gradient_format,
        "packed": packed,
        "threads": _THREADS,
        "tokens": _TOKENS,
        "ticket_counters": TICKET_COUNTERS,
        "max_tickets": MAX_TICKETS,
        "argument_bytes": _ARGUMENTS.size,
    }
    return Source.of("prepare", constants, _THREADS)


def add(
    program: Program,
    problem: Problem,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Gradients,
    counters: Scratch,
    snapshot: Scratch,
) -> None:
    call, q, k, _, out, _ = problem
    batch = 1 if call.packed else call.batch
    query_blocks, key_blocks = (-(-batch * tensor.shape[-3] // _TOKENS) for tensor in (q, k))
    fields = (
        *problem.fields(0),
        *(*heads(out), *heads(dout)),
        *(0 if dlse is None else dlse, gradients.delta, gradients.dq, gradients.dk, gradients.dv),
        *(counters, counters.size // 4, snapshot, query_blocks, batch),
    )
    kernel = source(q.dtype, out.dtype, gradients.dq.dtype, call.packed)
    height = min(-(-q.shape[-2] // _HEADS_A_BLOCK), _MAX_GRID_HEIGHT)
    program.add(kernel, (query_blocks + key_blocks, height), _ARGUMENTS, fields)
