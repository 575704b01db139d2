"""The store kernel. A row is one head of one token, and a program moves a tile of rows of both K and V."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.formats import narrow_to_bf16, narrow_to_fp8
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows


class Move(NamedTuple):
    source: View
    cache: View
    factor: Value
    scale: View | None
    end: None = None


class Sizes(NamedTuple):
    rows: Value  # batch × tokens × heads
    tokens: Value
    heads: Value
    page_size: Value
    slots: Value  # in the pool


class Places(NamedTuple):
    """Each field is [ROWS]."""

    kept: Value
    batch: Value
    token: Value
    head: Value
    page: Value
    offset: Value


@triton.jit
def put_rows(move: Move, places: Places, columns: tl.tensor, tile: tl.tensor, FP8: tl.constexpr) -> None:
    """Stores a tile in the cache's dtype."""
    if FP8 is not None:
        divisor = tl.full(places.head.shape, 1.0, tl.float32) * move.factor
        if move.scale is not None:
            divisor *= tl.load(row_pointers(move.scale, places.batch, places.token, places.head), places.kept, other=1)
        tile = narrow_to_fp8(tl.div_rn(tile.to(tl.float32), divisor[:, None]), FP8)
    elif move.cache.pointer.dtype.element_ty == tl.bfloat16 and tile.dtype != tl.bfloat16:
        tile = narrow_to_bf16(tile.to(tl.float32))
    store_rows(
        move.cache, row_pointers(move.cache, places.page, places.offset, places.head), columns, places.kept, tile
    )


@triton.jit
def move_rows(move: Move, places: Places, COLUMNS: tl.constexpr, FP8: tl.constexpr) -> None:
    columns = tl.arange(0, COLUMNS)
    source_rows = row_pointers(move.source, places.batch, places.token, places.head)
    put_rows(move, places, columns, load_rows(move.source, source_rows, columns, places.kept), FP8)


@triton.jit
def store_tokens(
    k: Move,
    v: Move,
    slots: View,
    sizes: Sizes,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    row = (first_program + tl.program_id(0).to(tl.int64)) * ROWS + tl.arange(0, ROWS)
    live = row < sizes.rows
    head, row = row % sizes.heads, row // sizes.heads
    token, batch = row % sizes.tokens, row // sizes.tokens
    slot = tl.load(row_pointers(slots, batch, token, head), live, other=-1).to(tl.int64)
    kept = (slot >= 0) & (slot < sizes.slots)
    places = Places(kept, batch, token, head, slot // sizes.page_size, slot % sizes.page_size)
    move_rows(k, places, DIMS, FP8)
    tl.debug_barrier()  # where the V cache is a view of the K cache, V is written last
    move_rows(v, places, VALUES, FP8)
