"""Merging partial results."""

import functools

import torch
from torch import Tensor

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import is_aligned
from headlong._backends.cuda.jit.program import Program
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.structs import FORMATS
from headlong._core.calls import MergeCall, Plan, Repeat

_THREADS = 256


@functools.cache
def source(output_format: torch.dtype, columns: int) -> Source:
    sizes = {"columns": columns, "threads": _THREADS, "max_parts": registry.MERGE.limits["parts"]}
    return Source.of(registry.MERGE.path, {"output_format": output_format, **sizes}, _THREADS)


def decline(call: MergeCall) -> str | None:
    widest = max((*call.outs, call.lses[0]), key=lambda part: part.itemsize)
    return registry.MERGE.decline(widest, sizes={"parts": len(call.outs)})


def plan(call: MergeCall) -> Plan:
    return Plan(kernel=registry.MERGE.name, tiles=f"{_THREADS} threads × {_columns_a_thread(call)} columns")


def run(call: MergeCall, out: Tensor, lse: Tensor) -> Repeat:
    program, columns = Program(call.device), _columns_a_thread(call)
    no_batch = (0,) * (4 - out.dim())
    batch, tokens, heads, width = (1, *out.shape)[-4:]
    program.add(
        source(out.dtype, columns),
        (-(-out.numel() // (columns * _THREADS)), 1),
        **dict(
            out=out, lse=lse, batch=batch, tokens=tokens, heads=heads, chunks=width // columns, count=len(call.outs)
        ),
        parts=[
            dict(
                out=x,
                lse=y,
                out_strides=no_batch + x.stride(),
                lse_strides=no_batch + y.stride(),
                format=FORMATS[x.dtype],
            )
            for x, y in zip(call.outs, call.lses, strict=True)
        ],
    )
    return program.run()


def _columns_a_thread(call: MergeCall) -> int:
    return 8 if call.outs[0].shape[-1] % 8 == 0 and all(is_aligned(part) for part in call.outs) else 1
