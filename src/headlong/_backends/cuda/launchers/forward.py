"""The launcher of `kernels/forward.cu` and `kernels/forward_fp8.cu`."""

import functools
from typing import NamedTuple

import torch

from headlong._backends.cuda import hardware
from headlong._backends.cuda.launchers.forward_tiles import (
    Fp8Tiles,
    Tiles,
    choose_fp8_tiles,
    choose_heads_per_tile,
    choose_tiles,
)
from headlong._backends.cuda.launchers.problem import PROBLEM, Problem, score_scale
from headlong._backends.cuda.runtime import tensor_maps
from headlong._backends.cuda.runtime.arguments import HEAD_TABLE, scale_table
from headlong._backends.cuda.runtime.instructions import fp8_wgmma_header, wgmma_header
from headlong._backends.cuda.runtime.program import Counters, Mapped, Program
from headlong._backends.cuda.runtime.source import Source
from headlong._backends.cuda.runtime.tensor_maps import Layout
from headlong._core.calls import Plan
from headlong._core.limits import FP8_DTYPES, MAX_LENGTH
from headlong._core.spec import Spec

# The problem; the schedule; and in FP8, the scales of q and the output.
_ARGUMENTS = tensor_maps.layout_with_maps(4, f"{PROBLEM} P8i")
_FP8_ARGUMENTS = tensor_maps.layout_with_maps(3, f"{PROBLEM} P8i {HEAD_TABLE * 2} 2f")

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
def source(variant: Variant, tiles: Tiles | Fp8Tiles) -> Source:
    if isinstance(tiles, Fp8Tiles):
        stem, layout = "forward_fp8", _FP8_ARGUMENTS
        instructions = fp8_wgmma_header(tiles.widths, variant.input_format, variant.cache_format)
    else:
        stem, layout, instructions = "forward", _ARGUMENTS, wgmma_header(tiles.widths, variant.input_format)
    constants = variant._asdict() | tiles.constants() | {"argument_bytes": layout.size}
    return Source.of(stem, constants, 128 * (1 + tiles.consumers), tiles.shared_bytes, instructions)


def plan(call: Spec) -> Plan:
    tiles, together = _shape(call)
    name = "headlong_forward_fp8" if isinstance(tiles, Fp8Tiles) else "headlong_forward"
    return Plan(
        kernel=f"{name} (persistent, TMA and wgmma, head dims {tiles.head_dim}/{tiles.value_dim})",
        tiles=f"{tiles.rows} rows ({tiles.rows // together} tokens × {together} heads) × {tiles.block_keys} keys",
    )


def add(program: Program, problem: Problem, short_queries: int = 0) -> None:
    """Packed sequences in a cache that have at most `short_queries` are left to the decode kernel."""
    call, device = problem.call, program.device.index
    tiles, heads_per_tile = _shape(call)
    paged, batch, fp8 = call.kv.paged, call.batch, isinstance(tiles, Fp8Tiles)
    widened = not fp8 and problem.k.dtype != problem.q.dtype
    softcap = call.score.softcap is not None
    biased = call.score.alibi_slopes is not None or widened or (not fp8 and score_scale(call) < _SMALLEST_SCALE)
    variant = Variant(problem.q.dtype, problem.k.dtype, call.out_dtype, call.packed, paged, softcap, biased)

    layouts = (Layout.of(tensor.shape, tensor.stride()) for tensor in (problem.q, problem.k, problem.v))
    q, k, v = (layout.in_pairs() if fp8 else layout for layout in layouts)
    tokens_per_tile, slices = tiles.rows // heads_per_tile, q.heads // heads_per_tile
    if call.packed:  # as `tiles_before` in kernels/forward/scheduler.cuh counts them
        tickets = slices * ((q.rows + (batch + 2) * (tokens_per_tile - 1)) // tokens_per_tile)
    else:
        tickets = slices * batch * -(-q.rows // tokens_per_tile)
    blocks = min(tickets, hardware.multiprocessors(device))

    def key_map(layout: Layout, tensor: torch.Tensor) -> Mapped | bytes:
        if widened:  # such keys are gathered
            return b""
        view = tensor_maps.page_rows(layout) if paged else tensor_maps.bounded_rows(layout, tiles.block_keys)
        return Mapped(view, tensor)

    maps = (
        Mapped(tensor_maps.grouped_rows(q, heads_per_tile, tokens_per_tile), problem.q),
        *(key_map(k, problem.k), key_map(v, problem.v)),
    )
    work = (
        *problem.fields(short_queries),
        Counters() if tickets > blocks else 0,
        *(tickets, 2**31 - 1, heads_per_tile, tokens_per_tile, slices, slices // k.heads),
        hardware.CACHED_BYTES // (2 * (k.columns + v.columns)),
        -(-(1 << 16) // heads_per_tile),
    )
    kernel = source(variant, tiles)
    if fp8:
        scales = (
            *scale_table(call.scales.q),
            *scale_table(call.scales.out),
            call.scales.q.factor,
            call.scales.out.factor,
        )
        program.add(kernel, (blocks, 1), _FP8_ARGUMENTS, (*maps, *work, *scales))
    else:
        out_view = tensor_maps.bounded_groups(q.batch * q.rows, q.heads, v.columns, heads_per_tile, tokens_per_tile)
        program.add(kernel, (blocks, 1), _ARGUMENTS, (*maps, Mapped(out_view, problem.out), *work))


def _shape(call: Spec) -> tuple[Tiles | Fp8Tiles, int]:
    """The tiles, and how many heads share one."""
    *_, tokens, heads, head_dim = call.q.shape
    choose = choose_fp8_tiles if call.q.dtype in FP8_DTYPES else choose_tiles
    tiles, sequences = choose(head_dim, call.v.shape[-1]), call.batch * call.packed
    if call.batch_invariant:  # a tile's tokens decide where its blocks of keys start
        tokens, sequences = MAX_LENGTH, 0
    return tiles, choose_heads_per_tile(heads // call.k.shape[-2], tiles.rows, tokens, sequences)
