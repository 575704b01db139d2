"""dbias. A program sums dS over every tile of scores to which one tile of the bias is broadcast."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.backward.common import (
    Operands,
    compute_ds,
    load_renorm,
    load_stats,
    recompute_p,
    split_range,
)
from headlong._backends.triton.kernels.gemm import stream_gemm
from headlong._backends.triton.kernels.mask import apply_mask, tile_rows, within
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.scores import Dropout, Score, compute_scores, load_slopes
from headlong._backends.triton.kernels.sequences import Batch, load_sequence


class Axes(NamedTuple):
    """A number for each axis along which a bias may be broadcast. Queries count in tiles."""

    sequence: Value
    head: Value
    query: Value


@triton.jit
def _unravel(index: tl.tensor, sizes: Axes) -> Axes:
    query, index = index % sizes.query, index // sizes.query
    return Axes(index // sizes.head, index % sizes.head, query)


@triton.jit
def bias_gradients(
    operands: Operands,
    batch: Batch,  # with a group of 1, so that a tile's rows are of one head
    score: Score,
    dropout: Dropout,
    dbias: View,  # with `splits` heads for each of the bias's
    bias_queries: tl.tensor,
    group: tl.tensor,
    key_tiles: tl.tensor,
    own: Axes,  # the bias's sizes
    repeats: Axes,  # the scores' sizes where the bias is broadcast, and elsewhere 1
    splits: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program = first_program + tl.program_id(0).to(tl.int64)
    split, program = program % splits, program // splits
    first, tile = (program % key_tiles).to(tl.int32) * KEYS, _unravel(program // key_tiles, own)
    in_tile = tl.arange(0, KEYS)
    keys = first + in_tile
    acc = tl.zeros([ROWS, KEYS], tl.float32)

    steps = repeats.sequence.to(tl.int64) * repeats.head * repeats.query
    start, end = split_range(steps, split, splits)
    for step in range(start, end):
        # On each axis, the tile's index or the repeat's is 0.
        repeat = _unravel(tl.cast(step, tl.int64), repeats)
        number, head = tile.sequence + repeat.sequence, tile.head + repeat.head
        sequence = load_sequence(batch, number)
        rows, bounds = tile_rows(batch, sequence, head, (tile.query + repeat.query) * ROWS, ROWS)
        if (first < bounds.end) & (first + KEYS > bounds.start):
            wanted = within(first, in_tile, bounds.start, bounds.end)
            q_rows = row_pointers(operands.q, number, rows.query, head)
            k_rows = row_pointers(operands.k, number, keys, head // group)
            qk = stream_gemm(operands.q, q_rows, None, operands.k, k_rows, wanted, DEPTH, PRECISION)
            slopes = load_slopes(score, sequence, rows)
            scores = compute_scores(qk, score, score.scale, slopes, sequence, rows, keys, UNIT)
            scores = apply_mask(scores, rows, first)
            stats = load_stats(row_pointers(operands.stats, number, rows.query, head), None)
            renorm = load_renorm(operands.renorm, number, rows.query, head)
            p = recompute_p(scores, qk, score, stats, renorm, UNIT)

            dout_rows = row_pointers(operands.dout, number, rows.query, head)
            v_rows = row_pointers(operands.v, number, keys, head // group)
            dp = stream_gemm(operands.dout, dout_rows, None, operands.v, v_rows, wanted, DEPTH, PRECISION)
            counts = rows.live[:, None] & (scores != float("-inf"))
            acc += tl.where(counts, compute_ds(p, dp, stats, dropout, keys), 0.0)

    # Where the bias has one row, the tile's are summed into it, and the rest lie outside.
    if bias_queries == 1:
        acc = tl.broadcast_to(tl.sum(acc, 0)[None, :], acc.shape)
    queries = tile.query * ROWS + tl.arange(0, ROWS)
    dbias_rows = row_pointers(dbias, tile.sequence, queries, tile.head * splits + split)
    store_rows(dbias, dbias_rows, keys, queries < bias_queries, acc)
