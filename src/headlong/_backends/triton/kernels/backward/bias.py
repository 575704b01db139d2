"""dbias. A program sums the scores' gradients over every tile of scores to which one tile of the bias is broadcast."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.backward.weights import find_weights, load_gains, load_terms, score_gradients
from headlong._backends.triton.kernels.backward.work import Operands, piece_of
from headlong._backends.triton.kernels.dropout import Dropout
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.products import stream_products
from headlong._backends.triton.kernels.scores import Modifiers, hide_unseen, load_slopes, modify
from headlong._backends.triton.kernels.sequences import Batch, load_sequence
from headlong._backends.triton.kernels.visibility import tile_rows, within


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
    modifiers: Modifiers,
    dropout: Dropout,
    dbias: View,  # with `pieces` heads for each of the bias's
    bias_queries: tl.tensor,
    group: tl.tensor,
    key_tiles: tl.tensor,
    own: Axes,  # the bias's sizes
    repeats: Axes,  # the scores' sizes where the bias is broadcast, and elsewhere 1
    pieces: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program = first_program + tl.program_id(0).to(tl.int64)
    piece, program = program % pieces, program // pieces
    first, tile = (program % key_tiles).to(tl.int32) * KEYS, _unravel(program // key_tiles, own)
    places = tl.arange(0, KEYS)
    keys = first + places
    sums = tl.zeros([ROWS, KEYS], tl.float32)

    steps = repeats.sequence.to(tl.int64) * repeats.head * repeats.query
    start, end = piece_of(steps, piece, pieces)
    for step in range(start, end):
        # On each axis, the tile's index or the repeat's is 0.
        repeat = _unravel(tl.cast(step, tl.int64), repeats)
        number, head = tile.sequence + repeat.sequence, tile.head + repeat.head
        sequence = load_sequence(batch, number)
        rows, reach = tile_rows(batch, sequence, head, (tile.query + repeat.query) * ROWS, ROWS)
        if (first < reach.end) & (first + KEYS > reach.start):
            wanted = within(first, places, reach.start, reach.end)
            q_rows = row_pointers(operands.q, number, rows.query, head)
            k_rows = row_pointers(operands.k, number, keys, head // group)
            products = stream_products(operands.q, q_rows, None, operands.k, k_rows, wanted, DEPTH, PRECISION)
            slopes = load_slopes(modifiers, sequence, rows)
            scores = modify(products, modifiers, modifiers.scale, slopes, sequence, rows, keys, UNIT)
            scores = hide_unseen(scores, rows, first)
            terms = load_terms(row_pointers(operands.terms, number, rows.query, head), None)
            gains = load_gains(operands.gains, number, rows.query, head)
            weights = find_weights(scores, products, modifiers, terms, gains, UNIT)

            dout_rows = row_pointers(operands.dout, number, rows.query, head)
            v_rows = row_pointers(operands.v, number, keys, head // group)
            flows = stream_products(operands.dout, dout_rows, None, operands.v, v_rows, wanted, DEPTH, PRECISION)
            counts = rows.live[:, None] & (scores != float("-inf"))
            sums += tl.where(counts, score_gradients(weights, flows, terms, dropout, keys), 0.0)

    # Where the bias has one row, the tile's are summed into it, and the rest lie outside.
    if bias_queries == 1:
        sums = tl.broadcast_to(tl.sum(sums, 0)[None, :], sums.shape)
    queries = tile.query * ROWS + tl.arange(0, ROWS)
    dbias_rows = row_pointers(dbias, tile.sequence, queries, tile.head * pieces + piece)
    store_rows(dbias, dbias_rows, keys, queries < bias_queries, sums)
