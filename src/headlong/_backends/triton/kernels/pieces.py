"""Split-KV. The device cuts each sequence's keys into pieces, and a program takes one tile of rows through one piece.

Each leaves its top, total and sums in a workspace, and `merge_pieces` then finishes the rows. It cuts the keys in the
same way, so it reads only what was written, and the workspace needs no clearing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import ALIGNMENT, Value, View
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.results import Results, store_results
from headlong._backends.triton.kernels.sequences import Batch, Grid, Sequence, find_tile, with_keys
from headlong._backends.triton.kernels.softmax import add_tile
from headlong._backends.triton.kernels.visibility import Rows, live_keys, tile_rows
from headlong._backends.triton.splits import PIECE_STEP

_STEP = tl.constexpr(PIECE_STEP)
_KEY_ALIGNMENT = tl.constexpr(ALIGNMENT)  # as a tile's first key is aligned


class Split(NamedTuple):
    """The defaults describe keys that are not split, and compile to nothing."""

    most_pieces: Value = None
    fewest_keys: Value = None  # in a piece, but for the last
    first_tile: Value = None  # a launch takes these of the grid's tiles, and pieces are its programs' slowest digit
    tiles: Value = None
    sums: View | None = None  # [tiles, pieces, rows, columns]
    tops: View | None = None  # likewise, with one column
    totals: View | None = None  # NaN if the sequence is bad
    end: None = None


@triton.jit
def cut_keys(split: Split, batch: Batch, sequence: Sequence, piece: tl.tensor) -> tuple[Sequence, tl.tensor]:
    """The sequence with only the keys of one piece, and the number of pieces, which is at least 1."""
    start, end = live_keys(batch, sequence)
    origin = start // _KEY_ALIGNMENT * _KEY_ALIGNMENT
    size = tl.maximum(tl.cdiv(end - origin, split.most_pieces.to(tl.int32)), split.fewest_keys.to(tl.int32))
    size = tl.cdiv(size, _STEP) * _STEP
    first = origin + piece.to(tl.int32) * size
    own = with_keys(sequence, tl.maximum(first, start), tl.minimum(first + size, end), sequence.bad)
    return own, tl.maximum(tl.cdiv(end - origin, size), 1)


@triton.jit
def store_piece(
    split: Split,
    place: tl.tensor,
    piece: tl.tensor,
    sequence: Sequence,
    rows: Rows,
    columns: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    with_totals: tl.tensor,
) -> None:
    row = tl.arange(0, sums.shape[0])
    store_rows(split.sums, row_pointers(split.sums, place, piece, row), columns, rows.live, sums)
    tl.store(row_pointers(split.tops, place, piece, row), top, rows.live & with_totals)
    total = tl.where(sequence.bad, float("nan"), total)
    tl.store(row_pointers(split.totals, place, piece, row), total, rows.live & with_totals)


@triton.jit
def merge_pieces(
    results: Results,
    batch: Batch,
    grid: Grid,
    split: Split,
    height: tl.tensor,
    rows_in_use: tl.tensor,
    first_program: tl.tensor,
    PIECES: tl.constexpr,
    VALUES: tl.constexpr,
    UNIT: tl.constexpr,
    OUT_FP8: tl.constexpr,
) -> None:
    """A program finishes one row. Of a tile's `height` rows, only the first `rows_in_use` can be live."""
    program = first_program + tl.program_id(0).to(tl.int64)
    row, place = program % rows_in_use, program // rows_in_use
    sequence, kv_head, tile = find_tile(batch, grid, split.first_tile + place, height)
    if tile * height + row >= sequence.queries.to(tl.int64) * batch.group:
        return
    count = cut_keys(split, batch, sequence, tl.zeros([], tl.int32))[1]
    columns = tl.arange(0, VALUES)

    top = tl.full([1], float("-inf"), tl.float32)
    total = tl.zeros([1], tl.float32)
    sums = tl.zeros([1, VALUES], tl.float32)
    for first in range(0, count, PIECES):
        pieces = first + tl.arange(0, PIECES)
        wanted = pieces < count
        tops = tl.load(row_pointers(split.tops, place, pieces, row), wanted, other=float("-inf"))
        totals = tl.load(row_pointers(split.totals, place, pieces, row), wanted, other=0)
        parts = load_rows(split.sums, row_pointers(split.sums, place, pieces, row), columns, wanted)
        top, _, factor, weights = add_tile(top, total, tops[None, :], UNIT)
        total = tl.fma(total, factor, tl.sum(weights * totals[None, :], 1))
        sums = tl.fma(sums, factor[:, None], tl.sum(parts * tl.trans(weights), 0)[None, :])

    rows = tile_rows(batch, sequence, kv_head, tile * height + row, 1)[0]
    store_results(results, sequence, kv_head, rows, columns, top * (1.0 / UNIT), total, sums, True, OUT_FP8)
