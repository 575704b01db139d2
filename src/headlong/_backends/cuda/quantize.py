"""Taking a tensor to FP8."""

import functools

import torch
from torch import Tensor

from headlong._backends.cuda import registry
from headlong._backends.cuda.jit.program import Counters, Program
from headlong._backends.cuda.jit.source import Constants, Source
from headlong._backends.folding import Folded, fold
from headlong._core.calls import Plan, QuantizeCall, Repeat
from headlong._core.limits import MIN_SCALE

_THREADS = 256
_CTAS_PER_SM = 4  # at least
_RUN = 4  # tokens that a thread loads at a time. With the two above, 64 KiB are in flight on an SM
_MAX_GRID = 2**22  # the kernel counts its threads in 32 bits


@functools.cache
def source(source_format: torch.dtype, data_format: torch.dtype | None) -> Source:
    """With no `data_format`, the kernel finds the scales."""
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "converts": data_format is not None,
        "data_format": data_format or torch.float8_e4m3fn,
        "threads": _THREADS,
        "ctas_per_sm": _CTAS_PER_SM,
        "run": _RUN,
        "max_scales": registry.QUANTIZE.limits["scales"],
    }
    return Source.of(registry.QUANTIZE.path, constants, _THREADS)


def decline(call: QuantizeCall) -> str | None:
    x = call.x
    if (folded := _fold(call)) is None:
        return "x has more than four dimensions that its strides keep apart"
    (batch, tokens, heads, columns), (*strides, column_stride) = folded
    if column_stride != 1 or x.data_ptr() % 16 or any(count * x.itemsize % 16 for count in (*strides, columns)):
        return "the rows of x are not contiguous, or do not start and end on multiples of 16 bytes"
    sizes = {"scales": heads * call.per_head, "tokens": batch * tokens, "bytes a token": heads * columns * x.itemsize}
    return registry.QUANTIZE.decline(x, sizes=sizes)


def plan(call: QuantizeCall) -> Plan:
    tiles = f"{_THREADS} threads × {_RUN} tokens × {16 // call.x.itemsize} columns"
    return Plan(str(registry.QUANTIZE), tiles)


def run(call: QuantizeCall, data: Tensor, scale: Tensor) -> Repeat:
    x, program, folded = call.x, Program(call.device), _fold(call)
    assert folded is not None
    (batch, tokens, heads, columns), strides = folded
    chunk_columns = 16 // x.itemsize
    chunks = columns // chunk_columns
    fields = dict(
        source=x,
        data=data,
        scales=scale,
        counters=Counters(),
        strides=[stride // chunk_columns for stride in strides[:3]],
        batch=batch,
        tokens=tokens,
        heads=heads,
        chunks=chunks,
        scale_count=scale.numel(),
        format_largest=torch.finfo(call.dtype).max,
        least_scale=MIN_SCALE,
    )
    token_ctas, all_ctas = (-(-runs * heads * chunks // _THREADS) for runs in (1, batch * -(-tokens // _RUN)))
    # Each CTA of the first launch ends with atomics, so those CTAs are few and last long.
    resident = max(_CTAS_PER_SM * program.target.sms, token_ctas)
    for data_format, most in ((None, resident), (call.dtype, _MAX_GRID)):
        program.add(source(x.dtype, data_format), (min(all_ctas, most), 1), **fields)
    return program.run()


def _fold(call: QuantizeCall) -> Folded | None:
    return fold(call.x.shape, call.x.stride(), call.per_head)
