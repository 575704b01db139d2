"""The launcher of `kernels/forward.cu`."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.runtime import tensor_maps
from headlong._backends.cuda.runtime.arguments import HEAD_TABLE, INDEX_TABLE, head_table, index_table
from headlong._backends.cuda.runtime.counters import counters_address
from headlong._backends.cuda.runtime.driver import CurrentQueue
from headlong._backends.cuda.runtime.instructions import wgmma_header
from headlong._backends.cuda.runtime.kernel import Kernel, load_kernel
from headlong._backends.cuda.runtime.source import Source, constants_header
from headlong._backends.cuda.runtime.tensor_maps import Layout, View, is_aligned, tensor_map
from headlong._backends.cuda.tiles import MAX_HEAD_DIM, Tiles, choose_heads_per_tile, choose_tiles
from headlong._core.calls import AttentionCall, Plan
from headlong._core.limits import MAX_DISTANCE

# `Arguments` in the kernel: maps; Batch; Schedule; sinks and slopes; outputs; Window; sizes and scales; padding.
_FIELDS = f"128s128s128s128s {INDEX_TABLE * 5} 5i0P P7i0P {HEAD_TABLE * 2} PP 2i 2i2f"
_ARGUMENTS = struct.Struct(f"{_FIELDS} {-struct.calcsize(_FIELDS) % 64}x")

# Each half of the L2 cache keeps its own copy of what its multiprocessors read, and Q and O stream through it too.
_CACHED_BYTES = 16 << 20

# Tickets, and tokens padded to whole tiles, are 32-bit integers in the kernel.
_MAX_ROWS, _MAX_SEQUENCES = 2**30, 2**22

_SMALLEST_SCALE = 1e-30


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    output_format: torch.dtype
    packed: bool
    softcap: bool
    biased: bool  # ALiBi, or a scale that the softmax cannot take as it is


def source(variant: Variant, tiles: Tiles) -> Source:
    constants = variant._asdict() | tiles.constants() | {"argument_bytes": _ARGUMENTS.size}
    headers = (
        ("constants.cuh", constants_header(constants)),
        ("instructions.cuh", wgmma_header(tiles.widths, variant.input_format)),
    )
    return Source("forward", headers, threads=128 * (1 + tiles.consumers), shared_bytes=tiles.shared_bytes)


def decline(call: AttentionCall) -> str | None:
    q = call.q
    if (reason := hardware.unsuitable(q.device)) is not None:
        return reason
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"it serves bf16 and fp16, not {q.dtype}"
    if call.mask is not None or call.bias is not None or call.dropout_p > 0:
        return "it serves no mask, bias or dropout"
    shape, value_dim = q.shape, call.v.shape[-1]
    head_dim = shape[-1]
    if head_dim % 8 or value_dim % 8 or head_dim > MAX_HEAD_DIM or value_dim > MAX_HEAD_DIM:
        return f"it serves head dims that are multiples of 8 up to {MAX_HEAD_DIM}, not {head_dim} with {value_dim} in v"
    sequences = 0 if call.cu_seqlens_q is None else call.batch
    if sequences > _MAX_SEQUENCES or q.numel() // head_dim + sequences * shape[-2] > _MAX_ROWS:
        return f"it serves at most {_MAX_ROWS} rows (tokens × heads) and {_MAX_SEQUENCES} packed sequences"
    return None


def plan(call: AttentionCall) -> Plan:
    *_, tokens, heads, head_dim = call.q.shape
    tiles = choose_tiles(head_dim, call.v.shape[-1])
    together = choose_heads_per_tile(heads // call.k.shape[-2], tiles.rows, tokens, call.batch * call.packed)
    return Plan(
        kernel=f"headlong_forward (persistent, TMA and wgmma, head dims {tiles.head_dim}/{tiles.value_dim})",
        tiles=f"{tiles.rows} rows ({tiles.rows // together} tokens × {together} heads) × {tiles.block_keys} keys",
        copies=tuple(
            f"{name}, whose rows are not contiguous and 16-byte aligned"
            for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v))
            if tensor.numel() and not is_aligned(tensor)
        ),
    )


def run(call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    q, k, v = _readable(call.q, out), _readable(call.k, out), _readable(call.v, out)
    device, batch = q.get_device(), call.batch
    softcap, left, right = call.softcap, call.window_left, call.window_right
    score_scale = (call.scale if softcap is None else softcap) * math.log2(math.e)
    biased = call.alibi_slopes is not None or score_scale < _SMALLEST_SCALE
    variant = Variant(q.dtype, call.out_dtype, call.packed, softcap is not None, biased)

    with CurrentQueue(device) as queue:
        launch = _prepare(variant, device, batch, (q.shape, q.stride()), (k.shape, k.stride()), (v.shape, v.stride()))
        arguments = _ARGUMENTS.pack(
            tensor_map(launch.q, q.data_ptr()),
            tensor_map(launch.k, k.data_ptr()),
            tensor_map(launch.v, v.data_ptr()),
            tensor_map(launch.out, out.data_ptr()),
            *index_table(call.cu_seqlens_q),
            *index_table(call.cu_seqlens_k),
            *index_table(call.key_start),
            *index_table(call.key_end),
            *index_table(call.q_offsets),
            *(batch, q.shape[-3], call.k.shape[-3], call.q_offset or 0, call.q_offset is not None),
            counters_address(queue) if launch.schedule[0] > launch.blocks else 0,
            *launch.schedule,
            *head_table(call.sinks),
            *head_table(call.alibi_slopes),
            *(out.data_ptr(), 0 if lse is None else lse.data_ptr()),
            *(MAX_DISTANCE if left is None else left, MAX_DISTANCE if right is None else right),
            *launch.sizes,
            *(0 if softcap is None else call.scale / softcap, score_scale),
        )
        launch.kernel.launch(launch.blocks, queue.stream, arguments)


def _readable(tensor: Tensor, out: Tensor) -> Tensor:
    """The tensor, or a stand-in that a tensor map can describe."""
    if tensor.numel() == 0:  # no keys: nothing is read, but the map needs a real address
        return out.new_empty([max(size, 1) for size in tensor.shape], dtype=tensor.dtype)
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


class _Launch(NamedTuple):
    """The part of a launch that follows from shapes and strides alone."""

    kernel: Kernel
    blocks: int
    q: View
    k: View
    v: View
    out: View
    schedule: tuple[int, ...]  # `Schedule` in the kernel, after its counter
    sizes: tuple[int, ...]


_source = functools.cache(source)


@functools.lru_cache(maxsize=256)
def _prepare(variant: Variant, device: int, batch: int, *tensors: tuple[tuple[int, ...], tuple[int, ...]]) -> _Launch:
    q, k, v = (Layout.of(shape, strides) for shape, strides in tensors)
    tiles, group = choose_tiles(q.columns, v.columns), q.heads // k.heads
    heads_per_tile = choose_heads_per_tile(group, tiles.rows, q.rows, batch * variant.packed)
    tokens_per_tile, slices = tiles.rows // heads_per_tile, q.heads // heads_per_tile
    if variant.packed:  # as `tiles_before` in kernels/scheduler.cuh counts them
        tickets = slices * ((q.rows + (batch + 2) * (tokens_per_tile - 1)) // tokens_per_tile)
    else:
        tickets = slices * batch * -(-q.rows // tokens_per_tile)
    cached_keys = _CACHED_BYTES // (2 * (k.columns + v.columns))
    row_to_token = -(-(1 << 16) // heads_per_tile)
    return _Launch(
        kernel=load_kernel(_source(variant, tiles), device),
        blocks=min(tickets, hardware.multiprocessors(device)),
        q=tensor_maps.grouped_rows(q, heads_per_tile, tokens_per_tile),
        k=tensor_maps.bounded_rows(k, tiles.block_keys),
        v=tensor_maps.bounded_rows(v, tiles.block_keys),
        out=tensor_maps.bounded_groups(q.batch * q.rows, q.heads, v.columns, heads_per_tile, tokens_per_tile),
        schedule=(tickets, heads_per_tile, tokens_per_tile, slices, group // heads_per_tile, cached_keys, row_to_token),
        sizes=(q.heads, v.columns),
    )
