"""The forward kernel. A program takes one tile of rows through the keys that they see, or one piece of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.dropout import Dropout, kept, row_words
from headlong._backends.triton.kernels.formats import widen
from headlong._backends.triton.kernels.memory import load_rows, row_pointers
from headlong._backends.triton.kernels.pages import Cache, find_keys, has_stray_page, load_scale
from headlong._backends.triton.kernels.pieces import Split, cut_keys, store_piece
from headlong._backends.triton.kernels.products import add_product
from headlong._backends.triton.kernels.results import Results, store_results
from headlong._backends.triton.kernels.scores import Modifiers, hide_unseen, load_slopes, modify
from headlong._backends.triton.kernels.sequences import Batch, Grid, find_tile, with_keys
from headlong._backends.triton.kernels.softmax import add_tile, decay
from headlong._backends.triton.kernels.stretches import count_stretches, stretch_of
from headlong._backends.triton.kernels.visibility import count_tiles, live_keys, tile_rows, tile_start, within


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    q_scale: View | None
    end: None = None


@triton.jit
def attention_forward(
    inputs: Inputs,
    results: Results,
    batch: Batch,
    modifiers: Modifiers,
    dropout: Dropout,
    grid: Grid,
    cache: Cache,
    split: Split,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    LOOPS: tl.constexpr,
    STREAM_DIMS: tl.constexpr,
    STRETCH: tl.constexpr,
    UNIT: tl.constexpr,
    DTYPE: tl.constexpr,  # of Q Kᵀ
    P_DTYPE: tl.constexpr,  # of P V
    P_SCALE: tl.constexpr,  # multiplies P, and so the sums. `results.gain` undoes it
    P_SHIFT: tl.constexpr,  # or, for scores in base 2, a power of two that scales the total too
    Q_FP8: tl.constexpr,
    FP8: tl.constexpr,
    OUT_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Find the rows, and their keys.
    program = first_program + tl.program_id(0).to(tl.int64)
    value_tile, program = program % grid.value_tiles, program // grid.value_tiles
    if split.tiles is not None:
        place, piece = program % split.tiles, program // split.tiles
        program = split.first_tile + place
    sequence, kv_head, tile = find_tile(batch, grid, program, ROWS)
    if tile * ROWS >= sequence.queries.to(tl.int64) * batch.group:
        return
    if split.tiles is not None:
        sequence, pieces = cut_keys(split, batch, sequence, piece)
        if piece >= pieces:
            return
    if cache.table is not None:
        # A stray page spoils every row of its sequence, even those that do not see it.
        start, end = live_keys(batch, sequence)
        bad = sequence.bad | has_stray_page(cache, sequence, start, end)
        sequence = with_keys(sequence, tl.where(bad, 0, start), tl.where(bad, 0, end), bad)
    number = sequence.number
    rows, key_range = tile_rows(batch, sequence, kv_head, tile * ROWS, ROWS)
    tokens = sequence.first_query + rows.query
    dims, places = tl.arange(0, DIMS), tl.arange(0, KEYS)
    columns = value_tile.to(tl.int32) * VALUES + tl.arange(0, VALUES)

    q_rows = row_pointers(inputs.q, number, tokens, rows.head)
    if not STREAM_DIMS:
        q = widen(load_rows(inputs.q, q_rows, dims), DTYPE, Q_FP8)
    k_first = row_pointers(inputs.k, number, sequence.first_key + places, kv_head)
    v_first = row_pointers(inputs.v, number, sequence.first_key + places, kv_head)
    scale = modifiers.scale
    if cache.k_scale is not None:
        scale = scale * load_scale(cache.k_scale, sequence, kv_head)
    if inputs.q_scale is not None:
        scale = scale * load_scale(inputs.q_scale, sequence, rows.head)[:, None]
    slopes = load_slopes(modifiers, sequence, rows)
    words = row_words(dropout, sequence, rows)

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, VALUES], tl.float32)

    # The first loop takes the edge tiles, which need masks. The second takes the tiles that every row sees whole.
    leading, inner, edges = count_tiles(key_range, KEYS, LOOPS == 2)
    for stretch in range(count_stretches(tl.maximum(edges, inner), STRETCH)):
        earlier_top, earlier_total, earlier_sums = top, total, sums
        total, sums = tl.zeros_like(total), tl.zeros_like(sums)
        for loop in tl.static_range(LOOPS):
            first_step, end_step = stretch_of(0, edges if loop == 0 else inner, stretch, STRETCH)
            for index in range(first_step, end_step):
                first = tile_start(key_range, leading, inner, index, KEYS, loop == 0)
                wanted = within(first, places, key_range.start, key_range.end) if loop == 0 else None

                # Q Kᵀ
                if cache.table is None:
                    k_rows = k_first + first.to(tl.int64) * inputs.k.token_stride
                else:
                    pages, offsets = find_keys(cache, sequence, first + places, wanted)
                    k_rows = row_pointers(inputs.k, pages, offsets, kv_head)
                if STREAM_DIMS:
                    products = tl.zeros([ROWS, KEYS], tl.float32)
                    for dim in range(0, inputs.q.columns.to(tl.int32), DIMS):
                        q_piece = widen(load_rows(inputs.q, q_rows, dim + dims), DTYPE, Q_FP8)
                        k_piece = widen(load_rows(inputs.k, k_rows, dim + dims, wanted), DTYPE, FP8)
                        products = add_product(products, q_piece, tl.trans(k_piece), PRECISION)
                else:
                    k = widen(load_rows(inputs.k, k_rows, dims, wanted), DTYPE, FP8)
                    products = tl.dot(q, tl.trans(k), input_precision=PRECISION)

                # Softmax
                scores = modify(products, modifiers, scale, slopes, sequence, rows, first + places, UNIT)
                if loop == 0:
                    scores = hide_unseen(scores, rows, first)
                top, total, factor, weights = add_tile(top, total, scores, UNIT, P_SHIFT)
                if dropout.seed is not None:
                    weights = tl.where(kept(dropout, words, first + places), weights, 0.0)
                if P_SCALE != 1:
                    weights *= P_SCALE

                # P V
                if cache.table is None:
                    v_rows = v_first + first.to(tl.int64) * inputs.v.token_stride
                else:
                    v_rows = row_pointers(inputs.v, pages, offsets, kv_head)
                v = widen(load_rows(inputs.v, v_rows, columns, wanted), P_DTYPE, FP8)
                sums = add_product(sums * factor[:, None], weights.to(P_DTYPE), v, PRECISION)
        if STRETCH:
            earlier = decay(earlier_top, top, UNIT)
            total, sums = tl.fma(earlier_total, earlier, total), tl.fma(earlier_sums, earlier[:, None], sums)

    # Find the rows again. Held through the loops they would take some 40 registers, and the compiler would hold them
    # if it could tell that they are the same.
    zero = first_program.to(tl.int64) >> 63
    rows = tile_rows(batch, sequence, kv_head + zero, (tile + zero) * ROWS, ROWS)[0]

    if split.tiles is None:
        top *= 1.0 / UNIT
        store_results(results, sequence, kv_head, rows, columns, top, total, sums, value_tile == 0, OUT_FP8)
    else:
        store_piece(split, place, piece, sequence, rows, columns, top, total, sums, value_tile == 0)
