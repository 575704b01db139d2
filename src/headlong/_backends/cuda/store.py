"""The launcher of `kernels/scatter.cu`."""

import functools
import struct

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.alignment import is_aligned
from headlong._backends.cuda.runtime.arguments import SOURCE_FORMATS
from headlong._backends.cuda.runtime.program import Field, Program
from headlong._backends.cuda.runtime.source import Constants, Source
from headlong._core.calls import Plan, Repeat, StoreCall
from headlong._core.limits import FP8_DTYPES
from headlong._core.spec import Scale

_THREADS = 256
_MAX_BLOCKS = 2**31 - 1  # past this, each thread takes several pieces
_ARGUMENTS = struct.Struct(2 * "PP 4q 4q Q P2q f0P " + "P 2q q 3Q 3Q")


@functools.cache
def source(source_format: torch.dtype, cache_format: torch.dtype, columns: int) -> Source:
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "cache_format": cache_format,
        "cache_bytes": cache_format.itemsize,
        "same_format": cache_format is source_format,
        "columns": columns,
        "threads": _THREADS,
        "argument_bytes": _ARGUMENTS.size,
    }
    return Source.of("scatter", constants, _THREADS)


def decline(call: StoreCall) -> str | None:
    if (reason := hardware.unsuitable(call.device)) is not None:
        return reason
    if call.k.dtype not in SOURCE_FORMATS or call.cache.k.dtype not in SOURCE_FORMATS + FP8_DTYPES:
        return f"it does not store {call.k.dtype} to {call.cache.k.dtype}"
    return None


def plan(call: StoreCall) -> Plan:
    return Plan(kernel="headlong_scatter", tiles=f"{_THREADS} threads × {_columns_a_thread(call)} columns")


def run(call: StoreCall) -> Repeat:
    program, columns, slots = Program(call.device), _columns_a_thread(call), call.slots
    pages, page_size, heads, key_width = call.cache.k.shape
    pieces = max(key_width, call.cache.v.shape[-1]) // columns
    all_pieces = slots.numel() * heads * pieces
    fields: tuple[Field, ...] = (
        *_side(call.k, call.cache.k, call.scales.k),
        *_side(call.v, call.cache.v, call.scales.v),
        slots,
        *(*(0, *slots.stride())[-2:], slots.itemsize),
        *(slots.shape[-1], heads, pieces),
        *(all_pieces, page_size, pages * page_size),
    )
    grid = min(-(-all_pieces // _THREADS), _MAX_BLOCKS), 1
    program.add(source(call.k.dtype, call.cache.k.dtype, columns), grid, _ARGUMENTS, fields)
    return program.run()


def _side(new: Tensor, cache: Tensor, scale: Scale) -> tuple[Field, ...]:
    table = (0, 0, 0) if scale.tensor is None else (scale.tensor, *scale.strides())
    return new, cache, *(0, *new.stride())[-4:], *cache.stride(), new.shape[-1], *table, scale.factor


def _columns_a_thread(call: StoreCall) -> int:
    columns = 16 // min(call.k.itemsize, call.cache.k.itemsize)
    tensors = (call.k, call.v, call.cache.k, call.cache.v)
    return columns if all(tensor.shape[-1] % columns == 0 and is_aligned(tensor) for tensor in tensors) else 1
