"""The store kernel. A program moves a tile of rows of both K and V."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.formats import narrow_to_bf16, narrow_to_fp8
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.tokens import Rows, Sizes, find_rows, pointers_to


class Move(NamedTuple):
    source: View
    cache: View
    factor: Value
    scale: View | None
    end: None = None


class Pool(NamedTuple):
    page_size: Value
    slots: Value


class Places(NamedTuple):
    """Where a tile's rows go in the cache. Only the live ones are stored."""

    rows: Rows
    page: Value  # these two are [ROWS]
    offset: Value


@triton.jit
def put_rows(move: Move, places: Places, columns: tl.tensor, tile: tl.tensor, FP8: tl.constexpr) -> None:
    """Stores a tile in the cache's dtype."""
    rows = places.rows
    if FP8 is not None:
        divisor = tl.full(rows.head.shape, 1.0, tl.float32) * move.factor
        if move.scale is not None:
            divisor *= tl.load(pointers_to(move.scale, rows), rows.live, other=1)
        tile = narrow_to_fp8(tl.div_rn(tile.to(tl.float32), divisor[:, None]), FP8)
    elif move.cache.pointer.dtype.element_ty == tl.bfloat16 and tile.dtype != tl.bfloat16:
        tile = narrow_to_bf16(tile.to(tl.float32))
    store_rows(move.cache, row_pointers(move.cache, places.page, places.offset, rows.head), columns, rows.live, tile)


@triton.jit
def move_rows(move: Move, places: Places, COLUMNS: tl.constexpr, FP8: tl.constexpr) -> None:
    columns = tl.arange(0, COLUMNS)
    tile = load_rows(move.source, pointers_to(move.source, places.rows), columns, places.rows.live)
    put_rows(move, places, columns, tile, FP8)


@triton.jit
def store_tokens(
    k: Move,
    v: Move,
    slots: View,
    sizes: Sizes,
    pool: Pool,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    rows = find_rows(sizes, first_program + tl.program_id(0).to(tl.int64), ROWS)
    slot = tl.load(pointers_to(slots, rows), rows.live, other=-1).to(tl.int64)
    kept = (slot >= 0) & (slot < pool.slots)
    places = Places(Rows(kept, rows.batch, rows.token, rows.head), slot // pool.page_size, slot % pool.page_size)
    move_rows(k, places, DIMS, FP8)
    tl.debug_barrier()  # where the V cache is a view of the K cache, V is written last
    move_rows(v, places, VALUES, FP8)
