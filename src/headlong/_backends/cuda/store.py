"""Storing new keys and values in their slots."""

import functools

import torch
from torch import Tensor

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import INT_MAX, Fields, is_aligned
from headlong._backends.cuda.jit.program import Program, Resizing
from headlong._backends.cuda.jit.source import Constants, Source
from headlong._core.calls import Plan, Repeat, StoreCall
from headlong._core.spec import Scale

_THREADS = 256


@functools.cache
def source(source_format: torch.dtype, cache_format: torch.dtype, columns: int, dynamic_scales: bool = False) -> Source:
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "cache_format": cache_format,
        "cache_bytes": cache_format.itemsize,
        "same_format": cache_format is source_format,
        "columns": columns,
        "dynamic_scales": dynamic_scales,
        "threads": _THREADS,
    }
    return Source.of(registry.SCATTER.path, constants, _THREADS)


def decline(call: StoreCall) -> str | None:
    features = {
        "an fp64 cache": call.cache.k.dtype == torch.float64,
        "latent rows": call.v is None,
        **call.scales.features(),
    }
    if (reason := registry.SCATTER.decline(call.k, features=features)) is not None:
        return reason
    if call.scales.k.dynamic and _threads_a_head(call) > 32:
        return (
            "it sets dynamic scales only for aligned rows of up to 512 columns in multiples of 16, or any of up to 32"
        )
    return None


def plan(call: StoreCall) -> Plan:
    return Plan(kernel=registry.SCATTER.name, tiles=f"{_THREADS} threads × {_columns_a_thread(call)} columns")


def run(call: StoreCall) -> Repeat:
    program, columns, slots = Program(call.device), _columns_a_thread(call), call.slots
    pages, page_size, heads, _ = call.cache.k.shape
    chunks = _threads_a_head(call)
    row_chunks, packed, tokens = slots.shape[1:].numel() * heads * chunks, slots.dim() == 1, slots.shape[-1]

    def ctas(rows: int, batch: int = 0) -> int:
        return min(-(-rows * row_chunks // _THREADS), INT_MAX)  # past this, each thread takes several chunks

    program.add(
        source(call.k.dtype, call.cache.k.dtype, columns, call.scales.k.dynamic),
        (ctas(len(slots)), 1),
        Resizing("sequences", ctas),
        k=_side(call.k, call.cache.k, call.scales.k),
        v=_side(call.v, call.cache.v, call.scales.v),
        slots=slots,
        slot_strides=(0, *slots.stride())[-2:],
        slot_bytes=slots.itemsize,
        sequences=1 if packed else len(slots),
        tokens=tokens,
        heads=heads,
        chunks=chunks,
        page_size=page_size,
        all_slots=pages * page_size,
    )
    return program.run(lambda rows, batch: (1, rows) if packed else (rows, tokens))


def _side(new: Tensor, cache: Tensor, scale: Scale) -> Fields:
    if scale.dynamic and scale.tensor is not None:
        outer, inner, head, _ = scale.tensor.stride()
    else:
        (outer, head), inner = scale.strides(), 0
    strides = dict(
        source_strides=(0, *new.stride())[-4:], cache_strides=cache.stride(), scale_strides=(outer, inner, head)
    )
    return dict(source=new, cache=cache, **strides, width=new.shape[-1], scale=scale.tensor, factor=scale.factor)


def _threads_a_head(call: StoreCall) -> int:
    threads = max(call.k.shape[-1], call.v.shape[-1]) // _columns_a_thread(call)
    return 1 << (threads - 1).bit_length() if call.scales.k.dynamic else threads


def _columns_a_thread(call: StoreCall) -> int:
    columns = 16 // min(call.k.itemsize, call.cache.k.itemsize)
    tensors = (call.k, call.v, call.cache.k, call.cache.v)
    return columns if all(tensor.shape[-1] % columns == 0 and is_aligned(tensor) for tensor in tensors) else 1
