"""Split-KV. The device divides each sequence's keys into splits, and a program takes one Q tile through one split.

Each leaves its running max, row sum and accumulator in a workspace, and `merge_splits` then runs the epilogue. It
divides the keys in the same way, so it reads only what was written, and the workspace needs no clearing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.forward_tiles import SPLIT_STEP
from headlong._backends.triton.kernels.mask import KEY_ALIGNMENT, Rows, live_keys, tile_rows
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.sequences import Batch, Grid, Sequence, find_tile, with_keys
from headlong._backends.triton.kernels.softmax import Results, add_tile, store_results

_STEP = tl.constexpr(SPLIT_STEP)


class SplitKV(NamedTuple):
    """The defaults describe keys that are not split, and compile to nothing."""

    max_splits: Value = None
    min_keys: Value = None  # in a split, but for the last
    first_tile: Value = None  # a launch takes these of the grid's tiles, and splits are its programs' slowest digit
    tiles: Value = None
    acc: View | None = None  # [tiles, splits, rows, columns]
    row_max: View | None = None  # likewise, with one column
    row_sum: View | None = None  # NaN if the sequence is bad
    end: None = None


@triton.jit
def split_keys(split_kv: SplitKV, batch: Batch, sequence: Sequence, split: tl.tensor) -> tuple[Sequence, tl.tensor]:
    """Return the sequence with only the keys of one split, and the number of splits, which is at least 1."""
    start, end = live_keys(batch, sequence)
    origin = start // KEY_ALIGNMENT * KEY_ALIGNMENT  # as a KV tile's first key is aligned
    size = tl.maximum(tl.cdiv(end - origin, split_kv.max_splits.to(tl.int32)), split_kv.min_keys.to(tl.int32))
    size = tl.cdiv(size, _STEP) * _STEP
    first = origin + split.to(tl.int32) * size
    own = with_keys(sequence, tl.maximum(first, start), tl.minimum(first + size, end), sequence.bad)
    return own, tl.maximum(tl.cdiv(end - origin, size), 1)


@triton.jit
def store_split(
    split_kv: SplitKV,
    slot: tl.tensor,
    split: tl.tensor,
    sequence: Sequence,
    rows: Rows,
    columns: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    with_stats: tl.tensor,
) -> None:
    row = tl.arange(0, acc.shape[0])
    store_rows(split_kv.acc, row_pointers(split_kv.acc, slot, split, row), columns, rows.live, acc)
    tl.store(row_pointers(split_kv.row_max, slot, split, row), row_max, rows.live & with_stats)
    row_sum = tl.where(sequence.bad, float("nan"), row_sum)
    tl.store(row_pointers(split_kv.row_sum, slot, split, row), row_sum, rows.live & with_stats)


@triton.jit
def merge_splits(
    results: Results,
    batch: Batch,
    grid: Grid,
    split_kv: SplitKV,
    height: tl.tensor,
    rows_in_use: tl.tensor,
    first_program: tl.tensor,
    SPLITS: tl.constexpr,
    VALUES: tl.constexpr,
    UNIT: tl.constexpr,
    OUT_FP8: tl.constexpr,
) -> None:
    """A program finishes one row. Of a tile's `height` rows, only the first `rows_in_use` can be live."""
    program = first_program + tl.program_id(0).to(tl.int64)
    row, slot = program % rows_in_use, program // rows_in_use
    sequence, kv_head, tile = find_tile(batch, grid, split_kv.first_tile + slot, height)
    if tile * height + row >= sequence.queries.to(tl.int64) * batch.group:
        return
    count = split_keys(split_kv, batch, sequence, tl.zeros([], tl.int32))[1]
    columns = tl.arange(0, VALUES)

    row_max = tl.full([1], float("-inf"), tl.float32)
    row_sum = tl.zeros([1], tl.float32)
    acc = tl.zeros([1, VALUES], tl.float32)
    for first in range(0, count, SPLITS):
        splits = first + tl.arange(0, SPLITS)
        wanted = splits < count
        maxes = tl.load(row_pointers(split_kv.row_max, slot, splits, row), wanted, other=float("-inf"))
        sums = tl.load(row_pointers(split_kv.row_sum, slot, splits, row), wanted, other=0)
        parts = load_rows(split_kv.acc, row_pointers(split_kv.acc, slot, splits, row), columns, wanted)
        row_max, _, factor, p = add_tile(row_max, row_sum, maxes[None, :], UNIT)
        row_sum = tl.fma(row_sum, factor, tl.sum(p * sums[None, :], 1))
        acc = tl.fma(acc, factor[:, None], tl.sum(parts * tl.trans(p), 0)[None, :])

    rows = tile_rows(batch, sequence, kv_head, tile * height + row, 1)[0]
    store_results(results, sequence, kv_head, rows, columns, row_max * (1.0 / UNIT), row_sum, acc, True, OUT_FP8)
