"""dq. A program works out the terms of one tile of rows, and takes the tile through the keys that it sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.backward.gains import find_gains
from headlong._backends.triton.kernels.backward.weights import find_weights, make_terms, score_gradients, store_terms
from headlong._backends.triton.kernels.backward.work import Operands, piece_of
from headlong._backends.triton.kernels.dropout import Dropout, row_words
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.products import add_product, stream_products
from headlong._backends.triton.kernels.scores import Modifiers, chain_rule, hide_unseen, load_slopes, modify
from headlong._backends.triton.kernels.sequences import Batch, Grid, Sequence, find_tile
from headlong._backends.triton.kernels.stretches import count_stretches, stretch_of
from headlong._backends.triton.kernels.visibility import Rows, count_tiles, tile_rows, tile_start, within


class Outputs(NamedTuple):
    """The forward pass's, and what goes with them."""

    out: View
    lse: View
    dlse: View | None
    row_dots: View  # which this kernel fills
    sinks: View | None  # these two are for `find_gains`, and None without a bias
    least_total: Value
    end: None = None


@triton.jit
def _find_dots(outputs: Outputs, dout: View, sequence: Sequence, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    number, tokens = sequence.number, sequence.first_query + rows.query
    out_rows = row_pointers(outputs.out, number, tokens, rows.head)
    dout_rows = row_pointers(dout, number, tokens, rows.head)
    dots = tl.zeros(tokens.shape, tl.float32)
    for first in range(0, dout.columns.to(tl.int32), WIDTH):
        columns = first + tl.arange(0, WIDTH)
        out_piece = load_rows(outputs.out, out_rows, columns).to(tl.float32)
        dots += tl.sum(out_piece * load_rows(dout, dout_rows, columns).to(tl.float32), 1)
    if outputs.dlse is not None:
        dots -= tl.load(row_pointers(outputs.dlse, number, tokens, rows.head))
    return tl.where(sequence.real, dots, 0.0)


@triton.jit
def query_gradients(
    operands: Operands,
    batch: Batch,
    modifiers: Modifiers,
    dropout: Dropout,
    outputs: Outputs,
    dq: View,  # with `pieces` heads for each of q's
    scale: tl.tensor,
    grid: Grid,
    pieces: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    DEPTH: tl.constexpr,
    LOOPS: tl.constexpr,
    STRETCH: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Find the rows, and their keys.
    program = first_program + tl.program_id(0).to(tl.int64)
    column_tile, program = program % grid.value_tiles, program // grid.value_tiles
    piece, program = program % pieces, program // pieces
    sequence, kv_head, tile = find_tile(batch, grid, program, ROWS)
    if tile * ROWS >= sequence.queries.to(tl.int64) * batch.group:
        return
    rows, reach = tile_rows(batch, sequence, kv_head, tile * ROWS, ROWS)
    number, tokens = sequence.number, sequence.first_query + rows.query
    places, values = tl.arange(0, KEYS), tl.arange(0, VALUES)
    columns = tl.arange(0, DIMS) + (column_tile.to(tl.int32) * DIMS if DEPTH else 0)

    # Their terms, which one program leaves for the other kernels.
    dots = _find_dots(outputs, operands.dout, sequence, rows, VALUES)
    lse = tl.load(row_pointers(outputs.lse, number, tokens, rows.head))
    terms = make_terms(lse, dots, row_words(dropout, sequence, rows), UNIT)
    writes = rows.live & (column_tile + piece == 0)
    gains = tl.full([ROWS], 1.0, tl.float32)
    if operands.gains is not None:
        STEP: tl.constexpr = DEPTH if DEPTH else min(DIMS, 32)
        gains = find_gains(
            operands, modifiers, outputs.sinks, outputs.least_total, sequence, kv_head, rows, reach, terms,
            KEYS, STEP, PRECISION,
        )  # fmt: skip
        tl.store(row_pointers(operands.gains, number, tokens, rows.head), gains, writes)
        dots *= gains
    tl.store(row_pointers(outputs.row_dots, number, tokens, rows.head), dots, writes)
    store_terms(row_pointers(operands.terms, number, tokens, rows.head), writes, terms)

    q_rows = row_pointers(operands.q, number, tokens, rows.head)
    dout_rows = row_pointers(operands.dout, number, tokens, rows.head)
    if not DEPTH:
        q = load_rows(operands.q, q_rows, columns)
        dout = load_rows(operands.dout, dout_rows, values)
    k_first = row_pointers(operands.k, number, sequence.first_key + places, kv_head)
    v_first = row_pointers(operands.v, number, sequence.first_key + places, kv_head)
    slopes = load_slopes(modifiers, sequence, rows)
    sums = tl.zeros([ROWS, DIMS], tl.float32)

    # Edge tiles, then inner ones, as in the forward kernel.
    leading, inner, edges = count_tiles(reach, KEYS, LOOPS == 2)
    for stretch in range(count_stretches(tl.cdiv(tl.maximum(edges, inner), pieces.to(tl.int32)), STRETCH)):
        earlier_sums, sums = sums, tl.zeros_like(sums)
        for loop in tl.static_range(LOOPS):
            start, end = piece_of(edges if loop == 0 else inner, piece, pieces)
            start, end = stretch_of(start, end, stretch, STRETCH)
            for index in range(start, end):
                first = tile_start(reach, leading, inner, tl.cast(index, tl.int32), KEYS, loop == 0)
                wanted = within(first, places, reach.start, reach.end) if loop == 0 else None
                k_rows = k_first + first.to(tl.int64) * operands.k.token_stride
                v_rows = v_first + first.to(tl.int64) * operands.v.token_stride

                # Q Kᵀ and dO Vᵀ
                if DEPTH:
                    products = stream_products(operands.q, q_rows, None, operands.k, k_rows, wanted, DEPTH, PRECISION)
                    flows = stream_products(
                        operands.dout, dout_rows, None, operands.v, v_rows, wanted, DEPTH, PRECISION
                    )
                    k = load_rows(operands.k, k_rows, columns, wanted)
                else:
                    k = load_rows(operands.k, k_rows, columns, wanted)
                    products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
                    flows = tl.dot(
                        dout, tl.trans(load_rows(operands.v, v_rows, values, wanted)), input_precision=PRECISION
                    )

                # dS K
                scores = modify(products, modifiers, modifiers.scale, slopes, sequence, rows, first + places, UNIT)
                if loop == 0:
                    scores = hide_unseen(scores, rows, first)
                weights = find_weights(scores, products, modifiers, terms, gains, UNIT)
                gradients = score_gradients(weights, flows, terms, dropout, first + places)
                sums = add_product(sums, chain_rule(gradients, products, modifiers).to(k.dtype), k, PRECISION)
        if STRETCH:
            sums += earlier_sums

    # Find the rows again, so that they need no registers in the loops.
    zero = first_program.to(tl.int64) >> 63
    rows = tile_rows(batch, sequence, kv_head + zero, (tile + zero) * ROWS, ROWS)[0]
    empty = (terms.origin == float("inf")) | (rows.first_key == rows.end_key)
    sums = tl.where(sequence.bad, float("nan"), tl.where(empty[:, None], 0.0, sums * scale))
    dq_rows = row_pointers(dq, number, sequence.first_query + rows.query, rows.head * pieces + piece)
    store_rows(dq, dq_rows, columns, rows.live, sums)
