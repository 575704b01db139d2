"""RMSNorm and RoPE on a tile of rows, in fp32."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import load_rows
from headlong._backends.triton.kernels.tokens import Rows, Sizes, pointers_to


class Heads(NamedTuple):
    """q or k."""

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
def load_wide(view: View, rows: Rows, columns: tl.tensor) -> tl.tensor:
    return load_rows(view, pointers_to(view, rows), columns, rows.live).to(tl.float32)


@triton.jit
def load_positions(tables: Tables, rows: Rows, default: tl.tensor) -> tl.tensor:
    if tables.positions is not None:
        default = tl.load(pointers_to(tables.positions, rows), rows.live, other=0)
    return default.to(tl.int64)


@triton.jit
def in_tables(tables: Tables, positions: tl.tensor) -> tl.tensor:
    return (positions >= 0) & (positions < tables.max_positions)


@triton.jit
def load_gains(heads: Heads, rows: Rows, columns: tl.tensor) -> tl.tensor:
    """Loaded for every row, since a single one would reach the tile's layout through shared memory."""
    weights = load_rows(heads.weight, heads.weight.pointer + tl.zeros_like(rows.head), columns)
    return weights.to(tl.float32) + heads.weight_offset


@triton.jit
def row_means(heads: Heads, tile: tl.tensor) -> tl.tensor:
    """[rows, 1], of a tile that is 0 past the last column."""
    return tl.div_rn(tl.sum(tile, 1), heads.source.columns.to(tl.float32))[:, None]


@triton.jit
def inverse_rms(heads: Heads, tile: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(row_means(heads, tile * tile) + heads.eps))


@triton.jit
def pair_up(tables: Tables, columns: tl.tensor, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each column's partner, its column in the tables, and whether it is the first of its pair.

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
def turn(
    tables: Tables,
    tile: tl.tensor,
    partners: tl.tensor,
    pairs: tl.tensor,
    subtract: tl.tensor,
    positions: tl.tensor,
    turned: tl.tensor,
) -> tl.tensor:
    """`tile * cos ± partners * sin` in the rows that are `turned`; or NaN, if the position is not in the tables."""
    known = in_tables(tables, positions)
    cos = load_rows(tables.cos, tables.cos.pointer + positions * tables.cos.head_stride, pairs, turned & known)
    sin = load_rows(tables.sin, tables.sin.pointer + positions * tables.sin.head_stride, pairs, turned & known)
    partners = tl.where(subtract[None, :], -partners, partners)
    mixed = tl.fma(tile, cos.to(tl.float32), partners * sin.to(tl.float32))
    tile = tl.where(turned[:, None] & (pairs < tables.cos.columns.to(tl.int32))[None, :], mixed, tile)
    return tl.where((turned & ~known)[:, None], float("nan"), tile)


@triton.jit
def rotate_rows(
    heads: Heads,
    tables: Tables,
    rows: Rows,
    columns: tl.tensor,
    default_positions: tl.tensor,
    turned: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The rows after the norm and, where they are `turned`, RoPE; rounded once, to their own dtype."""
    tile = load_wide(heads.source, rows, columns)
    if heads.weight is not None:
        inverse = inverse_rms(heads, tile)
        tile = tile * inverse * load_gains(heads, rows, columns)
    if tables.cos is not None:
        partner_columns, pairs, first = pair_up(tables, columns, INTERLEAVED)
        partners = load_wide(heads.source, rows, partner_columns)
        if heads.weight is not None:
            partners = partners * inverse * load_gains(heads, rows, partner_columns)
        tile = turn(tables, tile, partners, pairs, first, load_positions(tables, rows, default_positions), turned)
    return tile.to(heads.source.pointer.dtype.element_ty)
