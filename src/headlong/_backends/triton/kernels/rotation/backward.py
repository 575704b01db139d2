"""The gradients of `qk_norm_rope`. The grid has the programs of q, then those of k.

Each program takes every so many tiles, and leaves its share of the weight's gradient in a row of its own. Nothing is
added atomically, so the bits repeat.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import store_rows
from headlong._backends.triton.kernels.rotation.rows import (
    Heads,
    Tables,
    inverse_rms,
    load_gains,
    load_positions,
    load_wide,
    pair_up,
    row_means,
    turn,
)
from headlong._backends.triton.kernels.tokens import find_rows, pointers_to


class Gradients(NamedTuple):
    """Of q or of k."""

    of_result: View
    of_source: View
    shares: Value  # contiguous fp32 [programs, D], or None with no norm
    programs: Value
    end: None = None


@triton.jit
def _differentiate(heads: Heads, gradients: Gradients, tables: Tables, program: tl.tensor, TILE: tl.constexpr) -> None:
    columns = tl.arange(0, TILE.dims)
    inside = columns < heads.source.columns.to(tl.int32)
    share = tl.zeros([tl.constexpr(TILE.rows), tl.constexpr(TILE.dims)], tl.float32)  # a list takes no plain integers
    tile = program
    while tile < heads.tiles:
        rows = find_rows(heads.sizes, tile, TILE.rows)
        gradient = load_wide(gradients.of_result, rows, columns)
        if tables.cos is not None:
            # The transpose of a rotation turns the other way.
            partner_columns, pairs, first = pair_up(tables, columns, TILE.interleaved)
            partners = load_wide(gradients.of_result, rows, partner_columns)
            positions = load_positions(tables, rows, rows.token)
            gradient = turn(tables, gradient, partners, pairs, ~first, positions, rows.live)
        if heads.weight is not None:
            source = load_wide(heads.source, rows, columns)
            inverse = inverse_rms(heads, source)
            unit = source * inverse
            share += tl.where(rows.live[:, None], gradient * unit, 0.0)  # with no eps, the other rows are NaN
            gradient *= load_gains(heads, rows, columns)
            gradient = inverse * (gradient - unit * row_means(heads, gradient * unit))
        store_rows(gradients.of_source, pointers_to(gradients.of_source, rows), columns, rows.live, gradient)
        tile += gradients.programs
    if heads.weight is not None:
        tl.store(gradients.shares + program * heads.source.columns + columns, tl.sum(share, 0), inside)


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
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < q_gradients.programs:
        _differentiate(q, q_gradients, tables, program, TILE)
    else:
        _differentiate(k, k_gradients, tables, program - q_gradients.programs, TILE)
