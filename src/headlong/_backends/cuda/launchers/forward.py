"""The launcher of `kernels/forward.cu`."""

import functools
import struct
from typing import NamedTuple

import torch

from headlong._backends.cuda import hardware
from headlong._backends.cuda.launchers.forward_tiles import Tiles, choose_heads_per_tile, choose_tiles
from headlong._backends.cuda.launchers.problem import PROBLEM, Call, Problem, is_invariant, score_scale
from headlong._backends.cuda.runtime import tensor_maps
from headlong._backends.cuda.runtime.instructions import wgmma_header
from headlong._backends.cuda.runtime.kernel import load_kernel
from headlong._backends.cuda.runtime.program import Counters, Mapped, Program
from headlong._backends.cuda.runtime.source import Source, constants_header
from headlong._backends.cuda.runtime.tensor_maps import Layout
from headlong._core.cache_calls import PagedCall
from headlong._core.calls import Plan
from headlong._core.limits import MAX_LENGTH

_FIELDS = f"{'128s' * 4} {PROBLEM} P7i0P"
_ARGUMENTS = struct.Struct(f"{_FIELDS} {-struct.calcsize(_FIELDS) % 64}x")

_SMALLEST_SCALE = 1e-30


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    cache_format: torch.dtype
    output_format: torch.dtype
    packed: bool
    paged: bool
    softcap: bool
    biased: bool  # ALiBi, or a scale that the softmax cannot take as it is


@functools.cache
def source(variant: Variant, tiles: Tiles) -> Source:
    constants = variant._asdict() | tiles.constants() | {"argument_bytes": _ARGUMENTS.size}
    headers = (
        ("constants.cuh", constants_header(constants)),
        ("instructions.cuh", wgmma_header(tiles.widths, variant.input_format)),
    )
    return Source("forward", headers, threads=128 * (1 + tiles.consumers), shared_bytes=tiles.shared_bytes)


def plan(call: Call) -> Plan:
    tiles, together = _shape(call)
    return Plan(
        kernel=f"headlong_forward (persistent, TMA and wgmma, head dims {tiles.head_dim}/{tiles.value_dim})",
        tiles=f"{tiles.rows} rows ({tiles.rows // together} tokens × {together} heads) × {tiles.block_keys} keys",
    )


def add(program: Program, problem: Problem, short_queries: int = 0) -> None:
    """Packed sequences in a cache that have at most `short_queries` are left to the decode kernel."""
    call, device = problem.call, program.device.index
    paged, batch = isinstance(call, PagedCall), call.batch
    quantised = problem.k.dtype != problem.q.dtype
    biased = call.alibi_slopes is not None or quantised or score_scale(call) < _SMALLEST_SCALE
    softcap = call.softcap is not None
    variant = Variant(problem.q.dtype, problem.k.dtype, call.out_dtype, call.packed, paged, softcap, biased)

    tiles, heads_per_tile = _shape(call)
    q, k, v = (Layout.of(tensor.shape, tensor.stride()) for tensor in (problem.q, problem.k, problem.v))
    tokens_per_tile, slices = tiles.rows // heads_per_tile, q.heads // heads_per_tile
    if call.packed:  # as `tiles_before` in kernels/scheduler.cuh counts them
        tickets = slices * ((q.rows + (batch + 2) * (tokens_per_tile - 1)) // tokens_per_tile)
    else:
        tickets = slices * batch * -(-q.rows // tokens_per_tile)
    blocks = min(tickets, hardware.multiprocessors(device))

    def key_map(layout: Layout, tensor: torch.Tensor) -> Mapped | bytes:
        if quantised:  # FP8 is gathered
            return b""
        view = tensor_maps.page_rows(layout) if paged else tensor_maps.bounded_rows(layout, tiles.block_keys)
        return Mapped(view, tensor)

    out_view = tensor_maps.bounded_groups(q.batch * q.rows, q.heads, v.columns, heads_per_tile, tokens_per_tile)
    fields = (
        Mapped(tensor_maps.grouped_rows(q, heads_per_tile, tokens_per_tile), problem.q),
        *(key_map(k, problem.k), key_map(v, problem.v), Mapped(out_view, problem.out)),
        *problem.fields(short_queries),
        Counters() if tickets > blocks else 0,
        *(tickets, heads_per_tile, tokens_per_tile, slices, slices // k.heads),
        hardware.CACHED_BYTES // (2 * (k.columns + v.columns)),
        -(-(1 << 16) // heads_per_tile),
    )
    program.add(load_kernel(source(variant, tiles), device), (blocks, 1), _ARGUMENTS, fields)


def _shape(call: Call) -> tuple[Tiles, int]:
    """The tiles, and how many heads share one."""
    *_, tokens, heads, head_dim = call.q.shape
    tiles, sequences = choose_tiles(head_dim, call.v.shape[-1]), call.batch * call.packed
    if is_invariant(call):  # a tile's tokens decide where its blocks of keys start
        tokens, sequences = MAX_LENGTH, 0
    return tiles, choose_heads_per_tile(heads // call.k.shape[-2], tiles.rows, tokens, sequences)
