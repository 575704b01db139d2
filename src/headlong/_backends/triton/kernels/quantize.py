"""The two kernels that quantise. A tile is some tokens of one sequence, and some columns of one head."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.formats import E5M2, narrow_to_fp8
from headlong._backends.triton.kernels.memory import row_pointers
from headlong._core.limits import MIN_SCALE

_MIN_SCALE = tl.constexpr(MIN_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)


class Tiling(NamedTuple):
    heads: Value
    tokens: Value
    column_tiles: Value
    token_tiles: Value  # of a sequence
    tiles: Value  # of a head
    scales: Value  # 1 or `heads`


@triton.jit
def _locate(
    view: View, tiling: Tiling, head: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile's pointers, and which are inside the tensor. Columns count in 64 bits, having no limit."""
    columns, tile = tile % tiling.column_tiles * COLUMNS + tl.arange(0, COLUMNS), tile // tiling.column_tiles
    tokens, batch = tile % tiling.token_tiles * ROWS + tl.arange(0, ROWS), tile // tiling.token_tiles
    pointers = row_pointers(view, batch, tokens, head)[:, None] + (columns * view.column_stride)[None, :]
    return pointers, (tokens < tiling.tokens)[:, None] & (columns < view.columns)[None, :]


@triton.jit
def finite_magnitudes(tile: tl.tensor) -> tl.tensor:
    """Return the fp32 bits of each element's magnitude, which are in the same order; or 0 if it is not finite."""
    magnitudes = tile.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(magnitudes < _INFINITY_BITS, magnitudes, 0)


@triton.jit
def scale_for(largest: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return the dynamic scale of a row, from the largest of the `finite_magnitudes`."""
    limit = tl.full(largest.shape, 57344.0 if FP8 == E5M2 else 448.0, tl.float32)
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), limit)
    return tl.maximum(scale, _MIN_SCALE)


@triton.jit
def find_largest(
    x: View,
    tiling: Tiling,
    largest: tl.tensor,
    programs_per_head: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Raise `largest`, from 0, to the fp32 bits of the largest finite magnitudes."""
    program = first_program + tl.program_id(0).to(tl.int64)
    head, tile = program % tiling.heads, program // tiling.heads
    so_far = tl.zeros([ROWS, COLUMNS], tl.int32)
    while tile < tiling.tiles:
        pointers, inside = _locate(x, tiling, head, tile, ROWS, COLUMNS)
        so_far = tl.maximum(so_far, finite_magnitudes(tl.load(pointers, inside, other=0)))
        tile += programs_per_head
    tl.atomic_max(largest + head % tiling.scales, tl.max(so_far), sem="relaxed")


@triton.jit
def scale_to_fp8(
    x: View,
    tiling: Tiling,
    largest: tl.tensor,
    data: View,
    scales: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """A program takes one tile. The last go first, since the L2 cache may still hold them."""
    program = first_program + tl.program_id(0).to(tl.int64)
    head, tile = program % tiling.heads, tiling.tiles - 1 - program // tiling.heads
    bits = tl.load(largest + head % tiling.scales)
    scale = tl.where(bits == 0, 1.0, scale_for(bits, FP8))
    tl.store(scales + program, scale, program < tiling.scales)

    pointers, inside = _locate(x, tiling, head, tile, ROWS, COLUMNS)
    values = tl.div_rn(tl.load(pointers, inside, other=0).to(tl.float32), scale)
    tl.store(_locate(data, tiling, head, tile, ROWS, COLUMNS)[0], narrow_to_fp8(values, FP8), inside)
