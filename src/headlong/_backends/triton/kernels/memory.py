"""Addresses within a `View`. All are 64 bits wide."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View


@triton.jit
def row_pointers(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The first element of each row. The indices broadcast together."""
    offset = batch.to(tl.int64) * view.batch_stride + token.to(tl.int64) * view.token_stride
    return view.pointer + (offset + head.to(tl.int64) * view.head_stride)


@triton.jit
def load_rows(view: View, rows: tl.tensor, columns: tl.tensor, wanted: "tl.tensor | None" = None) -> tl.tensor:
    """[rows, columns] from `row_pointers`, with 0 past the last column and in the rows that are not wanted."""
    inside = (columns < view.columns.to(tl.int32))[None, :]
    if wanted is not None:
        inside = inside & wanted[:, None]
    return tl.load(rows[:, None] + (columns.to(tl.int64) * view.column_stride)[None, :], inside, other=0)


@triton.jit
def store_rows(view: View, rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor, tile: tl.tensor) -> None:
    inside = wanted[:, None] & (columns < view.columns.to(tl.int32))[None, :]
    pointers = rows[:, None] + (columns.to(tl.int64) * view.column_stride)[None, :]
    tl.store(pointers, tile.to(view.pointer.dtype.element_ty), inside)
