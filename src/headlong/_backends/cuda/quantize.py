"""The launcher of `kernels/quantize.cu`."""

import functools
import struct

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.runtime.arguments import SOURCE_FORMATS
from headlong._backends.cuda.runtime.program import Counters, Field, Program
from headlong._backends.cuda.runtime.source import Constants, Source
from headlong._backends.folding import Folded, fold
from headlong._core.calls import Plan, QuantizeCall, Repeat
from headlong._core.limits import MIN_SCALE

_THREADS = 256
_BLOCKS = 4  # on a multiprocessor, at least
_RUN = 4  # tokens that a thread loads at a time. With the two above, 64 KiB are in flight on a multiprocessor
_MAX_SCALES = 1024  # each takes a counter, and a word of shared memory
# The kernel counts these in 32 bits.
_MAX_TOKENS, _MAX_TOKEN_BYTES, _MAX_GRID = 2**31, 2**24, 2**22
_ARGUMENTS = struct.Struct("4P 3q 4I I 2f 0P")


@functools.cache
def source(source_format: torch.dtype, data_format: torch.dtype | None) -> Source:
    """With no `data_format`, the kernel that finds the scales."""
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "converts": data_format is not None,
        "data_format": data_format or torch.float8_e4m3fn,
        "threads": _THREADS,
        "blocks": _BLOCKS,
        "run": _RUN,
        "max_scales": _MAX_SCALES,
        "argument_bytes": _ARGUMENTS.size,
    }
    return Source.of("quantize", constants, _THREADS)


def decline(call: QuantizeCall) -> str | None:
    if (reason := hardware.unsuitable(call.device)) is not None:
        return reason
    x = call.x
    if x.dtype not in SOURCE_FORMATS:
        return f"it does not quantise {x.dtype}"
    if (folded := _fold(call)) is None:
        return "x has more than four dimensions that its strides keep apart"
    (batch, tokens, heads, columns), (*strides, column_stride) = folded
    if column_stride != 1 or x.data_ptr() % 16 or any(count * x.itemsize % 16 for count in (*strides, columns)):
        return "the rows of x are not contiguous, or do not start and end on multiples of 16 bytes"
    if call.per_head and heads > _MAX_SCALES:
        return f"it takes at most {_MAX_SCALES} heads, and x has {heads}"
    if batch * tokens > _MAX_TOKENS or heads * columns * x.itemsize > _MAX_TOKEN_BYTES:
        return f"it takes at most {_MAX_TOKENS} tokens of {_MAX_TOKEN_BYTES} bytes"
    return None


def plan(call: QuantizeCall) -> Plan:
    tiles = f"{_THREADS} threads × {_RUN} tokens × {16 // call.x.itemsize} columns"
    return Plan("headlong_quantize, for the scales and then for the data", tiles)


def run(call: QuantizeCall, data: Tensor, scale: Tensor) -> Repeat:
    x, device, folded = call.x, call.device.index, _fold(call)
    assert folded is not None
    (batch, tokens, heads, columns), strides = folded
    piece_columns = 16 // x.itemsize
    pieces = columns // piece_columns
    fields: tuple[Field, ...] = (
        *(x, data, scale, Counters()),
        *(stride // piece_columns for stride in strides[:3]),
        *(batch, tokens, heads, pieces),
        *(scale.numel(), torch.finfo(call.dtype).max, MIN_SCALE),
    )
    team_blocks, all_blocks = (-(-runs * heads * pieces // _THREADS) for runs in (1, batch * -(-tokens // _RUN)))
    # Each block of the first launch ends with atomics, so those blocks are few and last long.
    resident = max(_BLOCKS * hardware.multiprocessors(device), team_blocks)
    program = Program(call.device)
    for data_format, most in ((None, resident), (call.dtype, _MAX_GRID)):
        program.add(source(x.dtype, data_format), (min(all_blocks, most), 1), _ARGUMENTS, fields)
    return program.run()


def _fold(call: QuantizeCall) -> Folded | None:
    return fold(call.x.shape, call.x.stride(), call.per_head)
