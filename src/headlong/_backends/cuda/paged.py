"""Attention over a cache: short sequences of queries on the decode kernel, and long ones on the forward kernel."""

from typing import NamedTuple

from torch import Tensor

from headlong._backends.cuda import alignment, hardware
from headlong._backends.cuda.launchers import decode, decode_tiles, forward, forward_tiles
from headlong._backends.cuda.launchers.decode_tiles import MAX_QUERIES
from headlong._backends.cuda.launchers.problem import Problem, unsuitable
from headlong._backends.cuda.runtime.program import Program
from headlong._core.calls import Plan, Repeat
from headlong._core.limits import FP8_DTYPES
from headlong._core.spec import Spec


class _Kernels(NamedTuple):
    decode: decode.Shape | None
    forward: bool


def decline(call: Spec, step: bool = False) -> str | None:
    if (reason := hardware.unsuitable(call.device) or unsuitable(call)) is not None:
        return reason
    q, k, v = call.q, call.k, call.v
    if q.dtype in FP8_DTYPES:
        return "it serves no FP8 queries against a cache"
    if k.dtype not in (q.dtype, *FP8_DTYPES):
        return f"it serves a cache in the queries' dtype or in FP8, not {k.dtype} under {q.dtype}"
    dims, multiple = (k.shape[3], v.shape[3]), 16 // k.itemsize
    if dims[0] % multiple or dims[1] % multiple or max(dims) > decode_tiles.MAX_HEAD_DIM:
        return (
            f"it serves head dims that are multiples of {multiple} up to {decode_tiles.MAX_HEAD_DIM}, "
            f"not {dims[0]} with {dims[1]} in v"
        )
    if k.numel() and not (alignment.is_aligned(k) and alignment.is_aligned(v)):
        return "it needs a cache whose rows are contiguous and 16-byte aligned"
    if call.batch_invariant and max(dims) > forward_tiles.MAX_HEAD_DIM:  # the rest of the batch would pick the back end
        return f"it serves batch_invariant for head dims up to {forward_tiles.MAX_HEAD_DIM}"
    kernels = choose_kernels(call, step)
    if kernels.forward and max(dims) > forward_tiles.MAX_HEAD_DIM:
        return f"it serves head dims above {forward_tiles.MAX_HEAD_DIM} for at most {MAX_QUERIES} queries a sequence"
    if kernels.decode is not None and decode.too_long(call, kernels.decode):
        return f"{call.batch} sequences with room for {call.kv.capacity} keys each are more than it can count"
    return None


def plan(call: Spec, step: bool = False) -> Plan:
    shape, prefills = choose_kernels(call, step)
    plans = [*([] if shape is None else [decode.plan(call, shape)]), *([forward.plan(call)] if prefills else [])]
    return Plan(
        kernel=", then ".join(part.kernel for part in plans),
        tiles="; ".join(part.tiles for part in plans),
        copies=alignment.copies(q=call.q),
    )


def run(call: Spec, out: Tensor, lse: Tensor | None) -> Repeat:
    program = Program(call.device)
    add(program, call, out, lse)
    return program.run()


def add(program: Program, call: Spec, out: Tensor, lse: Tensor | None) -> None:
    problem = Problem.of(call, out, lse)
    shape, prefills = choose_kernels(call)
    if shape is not None:
        decode.add(program, problem, shape, alone=not prefills)
    if prefills:
        forward.add(program, problem, 0 if shape is None else shape.queries)


def choose_kernels(call: Spec, step: bool = False) -> _Kernels:
    """With `batch_invariant`, which kernel serves a sequence depends on its own number of queries alone.

    The decode kernel takes on a `step` only where it serves every sequence.
    """
    most = max(call.most_queries, 1)
    one_tile = decode.choose_shape(call, None)
    if most <= (one_tile.queries if call.batch_invariant else MAX_QUERIES):
        return _Kernels(decode.choose_shape(call, most, step), forward=False)
    return _Kernels(one_tile if call.packed else None, forward=True)
