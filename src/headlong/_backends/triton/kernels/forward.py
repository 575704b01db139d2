"""The forward kernel. A program takes one tile of rows through all the keys that they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.dropout import Dropout, kept, row_words
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.scores import Modifiers, hide_unseen, load_slopes, modify
from headlong._backends.triton.kernels.sequences import (
    Batch,
    count_key_tiles,
    find_packed,
    load_sequence,
    tile_rows,
    within,
)
from headlong._backends.triton.kernels.softmax import LOG2_E, add_score, add_tile, finish


class Tensors(NamedTuple):
    q: View
    k: View
    v: View
    out: View
    lse: View | None
    sinks: View | None
    end: None = None


class Grid(NamedTuple):
    """The digits of a program's index, fastest first. Dense sequences come last."""

    value_tiles: Value
    row_tiles: Value
    kv_heads: Value


@triton.jit
def _add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if left.dtype == tl.float32:
        # Summing each product apart keeps the rounding error of a long sum small. Triton would fold a plain `+` back
        # into the product.
        sums = tl.fma(tl.dot(left, right, input_precision=PRECISION), 1.0, sums)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def attention_forward(
    tensors: Tensors,
    batch: Batch,
    modifiers: Modifiers,
    dropout: Dropout,
    grid: Grid,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    LOOPS: tl.constexpr,
    STREAM_DIMS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Scores in base 2 save a multiplication each. But that rounds them, which fp32 cannot afford, and would overflow
    # a bias of the lowest finite number.
    UNIT: tl.constexpr = (
        1.0 if tensors.q.pointer.dtype.element_ty == tl.float32 or modifiers.bias is not None else LOG2_E
    )

    # Find the rows. Later ones go first, because under a causal mask they take the longest.
    program = first_program + tl.program_id(0).to(tl.int64)
    value_tile, program = program % grid.value_tiles, program // grid.value_tiles
    tile, program = grid.row_tiles - 1 - program % grid.row_tiles, program // grid.row_tiles
    kv_head, number = program % grid.kv_heads, program // grid.kv_heads
    if batch.cu_seqlens_q is not None:
        number, tile = find_packed(batch, tile, ROWS)
    sequence = load_sequence(batch, number)
    if tile * ROWS >= sequence.queries.to(tl.int64) * batch.group:
        return
    rows, key_range = tile_rows(batch, sequence, kv_head, tile * ROWS, ROWS)
    tokens = sequence.first_query + rows.query
    dims, places = tl.arange(0, DIMS), tl.arange(0, KEYS)
    columns = value_tile.to(tl.int32) * VALUES + tl.arange(0, VALUES)

    q_rows = row_pointers(tensors.q, number, tokens, rows.head)
    if not STREAM_DIMS:
        q = load_rows(tensors.q, q_rows, dims)
    k_first = row_pointers(tensors.k, number, sequence.first_key + places, kv_head)
    v_first = row_pointers(tensors.v, number, sequence.first_key + places, kv_head)
    slopes = load_slopes(modifiers, sequence, rows)
    words = row_words(dropout, sequence, rows)

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, VALUES], tl.float32)

    # The first loop takes the edge tiles, which need masks. The second takes the tiles that every row sees whole.
    leading, inner, edges = count_key_tiles(key_range, KEYS, LOOPS == 2)
    for loop in tl.static_range(LOOPS):
        for index in range(edges if loop == 0 else inner):
            if loop == 0:
                first = key_range.first_tile + tl.where(index < leading, index, index + inner) * KEYS
                wanted = within(first, places, key_range.start, key_range.end)
            else:
                first = key_range.first_tile + (leading + index) * KEYS
                wanted = None

            # Q Kᵀ
            k_rows = k_first + first.to(tl.int64) * tensors.k.token_stride
            if STREAM_DIMS:
                products = tl.zeros([ROWS, KEYS], tl.float32)
                for dim in range(0, tensors.q.columns.to(tl.int32), DIMS):
                    q_piece = load_rows(tensors.q, q_rows, dim + dims)
                    k_piece = load_rows(tensors.k, k_rows, dim + dims, wanted)
                    products = _add_product(products, q_piece, tl.trans(k_piece), PRECISION)
            else:
                products = tl.dot(q, tl.trans(load_rows(tensors.k, k_rows, dims, wanted)), input_precision=PRECISION)

            # Softmax
            scores = modify(products, modifiers, slopes, sequence, rows, first + places, UNIT)
            if loop == 0:
                scores = hide_unseen(scores, rows, first)
            top, total, factor, weights = add_tile(top, total, scores, UNIT)
            if dropout.seed is not None:
                weights = tl.where(kept(dropout, words, first + places), weights, 0.0)

            # P V
            v = load_rows(tensors.v, v_first + first.to(tl.int64) * tensors.v.token_stride, columns, wanted)
            sums = _add_product(sums * factor[:, None], weights.to(v.dtype), v, PRECISION)

    # Find the rows again. Held through the loops they would take some 40 registers, and the compiler would hold them
    # if it could tell that they are the same.
    zero = first_program.to(tl.int64) >> 63
    rows = tile_rows(batch, sequence, kv_head + zero, (tile + zero) * ROWS, ROWS)[0]
    tokens = sequence.first_query + rows.query

    # Add the sinks, normalise and store.
    top = top * (1.0 / UNIT)
    gain = tl.where(sequence.bad, float("nan"), tl.full([ROWS], 1.0, tl.float32) * dropout.gain)
    if tensors.sinks is not None:
        sinks = tl.load(row_pointers(tensors.sinks, number, tokens, rows.head)).to(tl.float32)
        top, total, sink_factor, _ = add_score(top, total, tl.where(sequence.real, sinks, float("-inf")))
        gain *= sink_factor
    inverse, lse = finish(top, total)
    out_rows = row_pointers(tensors.out, number, tokens, rows.head)
    store_rows(tensors.out, out_rows, columns, rows.live, sums * (gain * inverse)[:, None])
    if tensors.lse is not None:
        lse_rows = row_pointers(tensors.lse, number, tokens, rows.head)
        tl.store(lse_rows, tl.where(sequence.bad, float("nan"), lse), rows.live & (value_tile == 0))
