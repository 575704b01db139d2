"""Storing new keys and values in their slots."""

import functools

import torch
from torch import Tensor

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import INT_MAX, Fields, copies, is_aligned, readable
from headlong._backends.cuda.jit.program import Program, Resizing
from headlong._backends.cuda.jit.source import Constants, Source
from headlong._core.calls import Plan, Repeat, StoreCall
from headlong._core.latent import Layout, layout_of
from headlong._core.spec import Scale

_THREADS = 256


@functools.cache
def source(
    source_format: torch.dtype,
    cache_format: torch.dtype,
    columns: int,
    dynamic_scales: bool = False,
    keys_only: bool = False,
) -> Source:
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "cache_format": cache_format,
        "cache_bytes": cache_format.itemsize,
        "same_format": cache_format is source_format,
        "columns": columns,
        "dynamic_scales": dynamic_scales,
        "keys_only": keys_only,
        "threads": _THREADS,
    }
    return Source.of(registry.SCATTER.path, constants, _THREADS)


@functools.cache
def latent_source(source_format: torch.dtype, layout: Layout) -> Source:
    constants: Constants = {
        "source_format": source_format,
        "source_bytes": source_format.itemsize,
        "columns": 16,
        "threads": _THREADS,
        **{name: getattr(layout, name) for name in ("fp8_dim", "block", "row_bytes", "least_exponent", "e8m0")},
    }
    return Source.of(registry.STORE_LATENT.path, constants, _THREADS)


def decline(call: StoreCall) -> str | None:
    if layout_of(pool := call.cache.k) is not None:
        aligned = pool.data_ptr() % 8 == 0 and (len(pool) == 1 or pool.stride(0) % 8 == 0)
        return registry.STORE_LATENT.decline(call.k) or (None if aligned else "it needs 8-byte aligned pages")
    features = {"an fp64 cache": pool.dtype == torch.float64, **call.scales.features()}
    if (reason := registry.SCATTER.decline(call.k, features=features)) is not None:
        return reason
    if call.scales.k.dynamic and _threads_a_head(call) > 32:
        return (
            "it sets dynamic scales only for aligned rows of up to 512 columns in multiples of 16, or any of up to 32"
        )
    return None


def plan(call: StoreCall) -> Plan:
    if layout_of(call.cache.k) is not None:
        return Plan(registry.STORE_LATENT.name, f"{_THREADS} threads, a warp for each token", copies(k=call.k))
    return Plan(kernel=registry.SCATTER.name, tiles=f"{_THREADS} threads × {_columns_a_thread(call)} columns")


def run(call: StoreCall) -> Repeat:
    program, slots, pool = Program(call.device), call.slots, call.cache.k
    pages, page_size, heads, _ = pool.shape
    if (layout := layout_of(pool)) is not None:
        kernel, chunks, k = latent_source(call.k.dtype, layout), 32, readable(call.k)
        first_scale, scale_stride = layout.scale_place(page_size)
        strides = [stride * k.itemsize for stride in (0, *k.stride())[-4:-2]]
        own: Fields = dict(source=k, source_strides=strides, cache=pool, page_stride=pool.stride(0))
        own |= dict(first_scale=first_scale, scale_stride=scale_stride)
    else:
        sides, chunks = [_side(*side) for side in call.sides()], _threads_a_head(call)
        kernel = source(call.k.dtype, pool.dtype, _columns_a_thread(call), call.scales.k.dynamic, call.v is None)
        own = dict(k=sides[0], v=sides[-1], heads=heads, chunks=chunks)
    row_chunks, packed, tokens = slots.shape[1:].numel() * heads * chunks, slots.dim() == 1, slots.shape[-1]

    def ctas(rows: int, batch: int = 0) -> int:
        return min(-(-rows * row_chunks // _THREADS), INT_MAX)  # past this, each thread takes several chunks

    table = dict(pointer=slots, strides=(0, *slots.stride())[-2:], bytes=slots.itemsize)
    program.add(
        kernel,
        (ctas(len(slots)), 1),
        Resizing("sequences", ctas),
        slots=dict(**table, page_size=page_size, count=pages * page_size),
        sequences=1 if packed else len(slots),
        tokens=tokens,
        **own,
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
    threads = max(tokens.shape[-1] for tokens, _, _ in call.sides()) // _columns_a_thread(call)
    return 1 << (threads - 1).bit_length() if call.scales.k.dynamic else threads


def _columns_a_thread(call: StoreCall) -> int:
    columns = 16 // min(call.k.itemsize, call.cache.k.itemsize)
    tensors = [tensor for side in call.sides() for tensor in side[:2]]
    return columns if all(tensor.shape[-1] % columns == 0 and is_aligned(tensor) for tensor in tensors) else 1
