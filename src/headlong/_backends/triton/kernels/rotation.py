"""RMSNorm and RoPE on q and k, in fp32: the steps, the kernel of `qk_norm_rope`, and that of its gradients.

A program takes a tile of whole rows of q or of k. RoPE mixes each column with a partner. Loading the row again in the
partners' order hits the cache, and serves both pairings and any rotary dim.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import Sizes, TokenRows, find_rows, load_rows, pointers_to, store_rows


class Heads(NamedTuple):
    """q or k, and its norm."""

    source: View
    weight: Value  # a view of one row, or None
    eps: Value
    weight_offset: Value
    sizes: Sizes
    tiles: Value
    end: None = None


class Tables(NamedTuple):
    """The defaults describe no RoPE, and compile to nothing."""

    cos: Value = None  # a view with positions as its heads
    sin: Value = None
    max_positions: Value = None
    positions: View | None = None
    end: None = None


class Tile(NamedTuple):
    """The kernels' constant `TILE`."""

    rows: int
    dims: int
    interleaved: bool


@triton.jit
def _load_fp32(view: View, rows: TokenRows, columns: tl.tensor) -> tl.tensor:
    return load_rows(view, pointers_to(view, rows), columns, rows.live).to(tl.float32)


@triton.jit
def _load_positions(tables: Tables, rows: TokenRows, default: tl.tensor) -> tl.tensor:
    if tables.positions is not None:
        default = tl.load(pointers_to(tables.positions, rows), rows.live, other=0)
    return default.to(tl.int64)


@triton.jit
def in_tables(tables: Tables, positions: tl.tensor) -> tl.tensor:
    return (positions >= 0) & (positions < tables.max_positions)


@triton.jit
def _load_weights(heads: Heads, rows: TokenRows, columns: tl.tensor) -> tl.tensor:
    """Load the norm's weights for every row, since one row would reach the tile's layout through shared memory."""
    weights = load_rows(heads.weight, heads.weight.pointer + tl.zeros_like(rows.head), columns)
    return weights.to(tl.float32) + heads.weight_offset


@triton.jit
def _row_means(heads: Heads, tile: tl.tensor) -> tl.tensor:
    """Return the means, [rows, 1], of a tile that is 0 past the last column."""
    return tl.div_rn(tl.sum(tile, 1), heads.source.columns.to(tl.float32))[:, None]


@triton.jit
def _inverse_rms(heads: Heads, tile: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(_row_means(heads, tile * tile) + heads.eps))


@triton.jit
def _pair_up(tables: Tables, columns: tl.tensor, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return each column's partner, its column in the tables, and whether it is the first of its pair.

    Past the rotary dim, the column in the tables is past their end.
    """
    if INTERLEAVED:
        partners, pairs, first = columns ^ 1, columns >> 1, (columns & 1) == 0
    else:
        half = tables.cos.columns.to(tl.int32)
        first = columns < half
        partners = tl.where(first, columns + half, columns - half)
        pairs = tl.where(first, columns, columns - half)
    return partners, pairs, first


@triton.jit
def _apply_rope(
    tables: Tables,
    tile: tl.tensor,
    partners: tl.tensor,
    pairs: tl.tensor,
    subtract: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """Return `tile * cos ± partners * sin` in the `wanted` rows; or NaN, if the position is not in the tables."""
    known = in_tables(tables, positions)
    cos = load_rows(tables.cos, tables.cos.pointer + positions * tables.cos.head_stride, pairs, wanted & known)
    sin = load_rows(tables.sin, tables.sin.pointer + positions * tables.sin.head_stride, pairs, wanted & known)
    partners = tl.where(subtract[None, :], -partners, partners)
    mixed = tl.fma(tile, cos.to(tl.float32), partners * sin.to(tl.float32))
    tile = tl.where(wanted[:, None] & (pairs < tables.cos.columns.to(tl.int32))[None, :], mixed, tile)
    return tl.where((wanted & ~known)[:, None], float("nan"), tile)


@triton.jit
def rotate_rows(
    heads: Heads,
    tables: Tables,
    rows: TokenRows,
    columns: tl.tensor,
    default_positions: tl.tensor,
    wanted: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Return the rows after the norm and, where it is `wanted`, RoPE; rounded once, to their own dtype."""
    tile = _load_fp32(heads.source, rows, columns)
    if heads.weight is not None:
        inverse = _inverse_rms(heads, tile)
        tile = tile * inverse * _load_weights(heads, rows, columns)
    if tables.cos is not None:
        partner_columns, pairs, first = _pair_up(tables, columns, INTERLEAVED)
        partners = _load_fp32(heads.source, rows, partner_columns)
        if heads.weight is not None:
            partners = partners * inverse * _load_weights(heads, rows, partner_columns)
        tile = _apply_rope(
            tables, tile, partners, pairs, first, _load_positions(tables, rows, default_positions), wanted
        )
    return tile.to(heads.source.pointer.dtype.element_ty)


@triton.jit
def _rotate_tile(heads: Heads, out: View, tables: Tables, tile: tl.tensor, TILE: tl.constexpr) -> None:
    rows, columns = find_rows(heads.sizes, tile, TILE.rows), tl.arange(0, TILE.dims)
    rotated = rotate_rows(heads, tables, rows, columns, rows.token, rows.live, TILE.interleaved)
    store_rows(out, pointers_to(out, rows), columns, rows.live, rotated)


@triton.jit
def rotate_heads(
    q: Heads, k: Heads, q_out: View, k_out: View, tables: Tables, first_program: tl.tensor, TILE: tl.constexpr
) -> None:
    """Run `qk_norm_rope`. The grid has the tiles of q, then those of k."""
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < q.tiles:
        _rotate_tile(q, q_out, tables, program, TILE)
    else:
        _rotate_tile(k, k_out, tables, program - q.tiles, TILE)


class Gradients(NamedTuple):
    """The gradients that go with q or with k."""

    of_result: View
    of_source: View
    partials: Value  # contiguous fp32 [programs, D], or None with no norm
    programs: Value
    end: None = None


@triton.jit
def _differentiate(heads: Heads, gradients: Gradients, tables: Tables, program: tl.tensor, TILE: tl.constexpr) -> None:
    columns = tl.arange(0, TILE.dims)
    inside = columns < heads.source.columns.to(tl.int32)
    partial = tl.zeros([tl.constexpr(TILE.rows), tl.constexpr(TILE.dims)], tl.float32)  # a list takes no plain integers
    tile = program
    while tile < heads.tiles:
        rows = find_rows(heads.sizes, tile, TILE.rows)
        gradient = _load_fp32(gradients.of_result, rows, columns)
        if tables.cos is not None:
            # The transpose of a rotation turns the other way.
            partner_columns, pairs, first = _pair_up(tables, columns, TILE.interleaved)
            partners = _load_fp32(gradients.of_result, rows, partner_columns)
            positions = _load_positions(tables, rows, rows.token)
            gradient = _apply_rope(tables, gradient, partners, pairs, ~first, positions, rows.live)
        if heads.weight is not None:
            source = _load_fp32(heads.source, rows, columns)
            inverse = _inverse_rms(heads, source)
            unit = source * inverse
            partial += tl.where(rows.live[:, None], gradient * unit, 0.0)  # with no eps, the other rows are NaN
            gradient *= _load_weights(heads, rows, columns)
            gradient = inverse * (gradient - unit * _row_means(heads, gradient * unit))
        store_rows(gradients.of_source, pointers_to(gradients.of_source, rows), columns, rows.live, gradient)
        tile += gradients.programs
    if heads.weight is not None:
        tl.store(gradients.partials + program * heads.source.columns + columns, tl.sum(partial, 0), inside)


@triton.jit
def rotation_gradients(
    q: Heads,
    k: Heads,
    q_gradients: Gradients,
    k_gradients: Gradients,
    tables: Tables,
    first_program: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Differentiate `qk_norm_rope`. The grid has the programs of q, then those of k.

    Each program strides over the tiles, and leaves its partial sum of the weight's gradient in a row of its own.
    Nothing is added atomically, so the bits repeat.
    """
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < q_gradients.programs:
        _differentiate(q, q_gradients, tables, program, TILE)
    else:
        _differentiate(k, k_gradients, tables, program - q_gradients.programs, TILE)
