"""dk and dv. A program takes one tile of keys through the queries that see it, in every head of its group.

Scores are [KEYS, ROWS] here, so that weights and their gradients go into the next product as they are, in registers.
"""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.backward.key_tiles import KeyGrid, find_key_tile, tile_keys
from headlong._backends.triton.kernels.backward.weights import (
    TERMS,
    drop,
    find_weights,
    load_gains,
    load_terms,
    score_gradients,
)
from headlong._backends.triton.kernels.backward.work import Operands, piece_of
from headlong._backends.triton.kernels.dropout import Dropout
from headlong._backends.triton.kernels.formats import FP16_P_SCALE
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.products import add_product, stream_products
from headlong._backends.triton.kernels.scores import Modifiers, chain_rule, load_slopes, modify
from headlong._backends.triton.kernels.sequences import Batch
from headlong._backends.triton.kernels.stretches import count_stretches, stretch_of
from headlong._backends.triton.kernels.visibility import Rows, count_tiles, tile_start, within

_FP16_P_SCALE = tl.constexpr(FP16_P_SCALE)


@triton.jit
def key_gradients(
    operands: Operands,
    batch: Batch,
    modifiers: Modifiers,
    dropout: Dropout,
    dk: "View | None",  # with `pieces` heads for each KV head. None if another launch finds it
    dv: "View | None",  # likewise
    scale: tl.tensor,
    grid: KeyGrid,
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
    # Find the keys, and their queries.
    program = first_program + tl.program_id(0).to(tl.int64)
    column_tile, program = program % grid.column_tiles, program // grid.column_tiles
    piece, program = program % pieces, program // pieces
    sequence, length, kv_head, tile = find_key_tile(batch, grid, program, KEYS)
    if tile * KEYS >= length:
        return
    keys, reach = tile_keys(batch, sequence, tile.to(tl.int32) * KEYS, KEYS)
    number, group, places = sequence.number, batch.group.to(tl.int32), tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS) + (column_tile.to(tl.int32) * DIMS if DEPTH else 0)
    values = tl.arange(0, VALUES) + (column_tile.to(tl.int32) * VALUES if DEPTH else 0)

    k_rows = row_pointers(operands.k, number, sequence.first_key + keys.key, kv_head)
    v_rows = row_pointers(operands.v, number, sequence.first_key + keys.key, kv_head)
    if not DEPTH:
        k = load_rows(operands.k, k_rows, dims, keys.live)
        v = load_rows(operands.v, v_rows, values, keys.live)
    dk_sums = tl.zeros([KEYS, DIMS], tl.float32)
    dv_sums = tl.zeros([KEYS, VALUES], tl.float32)
    P_SCALE: tl.constexpr = _FP16_P_SCALE if operands.dout.pointer.dtype.element_ty == tl.float16 else 1.0

    # The first loop takes the edge tiles, which need masks. The second takes the tiles that see every live key. The
    # other keys spoil only their own sums, which are dropped.
    leading, inner, edges = count_tiles(reach, ROWS, LOOPS == 2)
    for stretch in range(count_stretches(tl.cdiv(tl.maximum(edges, inner) * group, pieces.to(tl.int32)), STRETCH)):
        earlier_dk, dk_sums = dk_sums, tl.zeros_like(dk_sums)
        earlier_dv, dv_sums = dv_sums, tl.zeros_like(dv_sums)
        for loop in tl.static_range(LOOPS):
            start, end = piece_of((edges if loop == 0 else inner) * group, piece, pieces)
            start, end = stretch_of(start, end, stretch, STRETCH)
            for step in range(start, end):
                index, head = tl.cast(step, tl.int32) // group, kv_head * group + tl.cast(step, tl.int32) % group
                first = tile_start(reach, leading, inner, index, ROWS, loop == 0)
                wanted = within(first, places, reach.start, reach.end) if loop == 0 else None
                token = sequence.first_query + first
                q_rows = row_pointers(operands.q, number, token, head) + places.to(tl.int64) * operands.q.token_stride
                dout_rows = (
                    row_pointers(operands.dout, number, token, head) + places.to(tl.int64) * operands.dout.token_stride
                )
                terms = load_terms(row_pointers(operands.terms, number, token, head) + places * TERMS, wanted)
                query = tl.minimum(first + places, sequence.queries - 1)
                rows = Rows(
                    query, query, head + tl.zeros([ROWS], tl.int64), first + sequence.q_offset + places, query, query
                )

                # K Qᵀ, and the weights
                if DEPTH:
                    products = stream_products(
                        operands.k, k_rows, keys.live, operands.q, q_rows, wanted, DEPTH, PRECISION
                    )
                else:
                    q = load_rows(operands.q, q_rows, dims, wanted)
                    products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
                slopes = load_slopes(modifiers, sequence, rows)
                scores = modify(products, modifiers, modifiers.scale, slopes, sequence, rows, keys.key, UNIT, 0)
                if loop == 0:
                    seen = within(first, places[None, :], keys.first_query[:, None], keys.end_query[:, None])
                    scores = tl.where(seen, scores, float("-inf"))
                gains = load_gains(operands.gains, number, query, head)
                weights = find_weights(scores, products, modifiers, terms, gains, UNIT, 0)

                # Pᵀ dO
                dout = load_rows(operands.dout, dout_rows, values, wanted)
                if dv is not None:
                    kept = drop(weights * P_SCALE, terms, dropout, keys.key, 0)
                    dv_sums = add_product(dv_sums, kept.to(dout.dtype), dout, PRECISION)

                # V dOᵀ, and dSᵀ Q
                if dk is not None:
                    if DEPTH:
                        flows = stream_products(
                            operands.v, v_rows, keys.live, operands.dout, dout_rows, wanted, DEPTH, PRECISION
                        )
                        q = load_rows(operands.q, q_rows, dims, wanted)
                    else:
                        flows = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
                    gradients = score_gradients(weights, flows, terms, dropout, keys.key, 0)
                    dk_sums = add_product(dk_sums, chain_rule(gradients, products, modifiers).to(q.dtype), q, PRECISION)
        if STRETCH:
            dk_sums += earlier_dk
            dv_sums += earlier_dv

    # Find the keys again, so that they need no registers in the loops.
    zero = first_program.to(tl.int64) >> 63
    keys = tile_keys(batch, sequence, (tile + zero).to(tl.int32) * KEYS, KEYS)[0]
    tokens, slot, exists = sequence.first_key + keys.key, kv_head * pieces + piece, keys.key < length
    if dk is not None:
        dk_sums = tl.where(keys.live[:, None], dk_sums * scale, 0.0)
        store_rows(dk, row_pointers(dk, number, tokens, slot), dims, exists, dk_sums)
    if dv is not None:
        dv_sums = tl.where(keys.live[:, None], dv_sums * (dropout.gain * (1.0 / P_SCALE)), 0.0)
        store_rows(dv, row_pointers(dv, number, tokens, slot), values, exists, dv_sums)
