"""Tensor maps: the five-dimensional views of tensors through which TMA reads and writes.

Their elements are 16 bits wide, but for an fp32 bias. An FP8 tensor goes as pairs of bytes.
"""

import functools
import struct
from collections.abc import Sequence
from ctypes import c_uint32, c_void_p
from typing import NamedTuple

from headlong._backends.cuda.jit.driver import check, library

PANEL_COLUMNS = 64  # as in kernels/ptx/tma.cuh
BOX_ROWS = 16  # as in kernels/attention/kv.cuh

MAP_ALIGNMENT = 64
_UNSIGNED_TYPES = {2: 1, 4: 2}  # a CUtensorMapDataType for each size of element
_NO_INTERLEAVE, _NO_SWIZZLE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 0, 3, 2, 0
_EVERY_ELEMENT = (c_uint32 * 5)(1, 1, 1, 1, 1)


class Layout(NamedTuple):
    """A `[batch, rows, heads, columns]` tensor whose columns are contiguous. Strides count elements."""

    batch: int
    rows: int
    heads: int
    columns: int
    batch_stride: int
    row_stride: int
    head_stride: int

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        """A packed tensor is a batch of one. The stride of a single entry means nothing, and may be unaligned."""
        if len(shape) == 3:
            shape, strides = (1, *shape), (0, *strides)
        return cls(*shape, *(stride if size > 1 else 0 for size, stride in zip(shape[:3], strides, strict=False)))

    def in_pairs(self) -> "Layout":
        return Layout(*self[:3], *(count // 2 for count in self[3:]))


class View:
    """A tensor map less its address. `strides` are those of the four outer dimensions, and `start` is the view's
    first element, counted from the tensor's."""

    def __init__(
        self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], start: int = 0, element_bytes: int = 2
    ) -> None:
        self.sizes, self.box = struct.pack("5Q", *sizes), struct.pack("5I", *box)  # as the driver takes them
        self.strides = struct.pack("4Q", *[stride * element_bytes for stride in strides])
        self.start_bytes = start * element_bytes
        self.data_type = _UNSIGNED_TYPES[element_bytes]
        self.swizzle = _SWIZZLE_128B if box[0] == PANEL_COLUMNS else _NO_SWIZZLE


@functools.lru_cache(maxsize=256)
def bounded_rows(layout: Layout, tile_rows: int) -> View:
    """Make a view in which each load says where its rows end, and gets zeros from there on.

    TMA checks each coordinate against its own dimension alone. So rows get two dimensions with the same
    stride: one a tile long, which the box overruns by as many rows as should be zeros, and one that slides it along
    the tensor. Their sum counts from a tile before the tensor's start, where no load of a row or more reads. The
    idea is that of Triton's ragged descriptors; `bounded_rows` in kernels/ptx/tma.cuh gives the coordinates.
    """
    return View(
        (layout.columns, tile_rows, layout.rows + 1, layout.heads, layout.batch),
        (layout.row_stride, layout.row_stride, layout.head_stride, layout.batch_stride),
        (PANEL_COLUMNS, tile_rows, 1, 1, 1),
        start=-tile_rows * layout.row_stride,
    )


@functools.lru_cache(maxsize=256)
def bounded_groups(layout: Layout, heads: int, tokens: int) -> View:
    """Likewise for a tile whose rows are `heads` heads of each of `tokens` tokens.

    Since each copy says where it ends, the layout may overstate the tensor's rows and batch.
    """
    return View(
        (layout.columns, layout.heads, tokens, layout.rows + 1, layout.batch),
        (layout.head_stride, layout.row_stride, layout.row_stride, layout.batch_stride),
        (PANEL_COLUMNS, heads, tokens, 1, 1),
        start=-tokens * layout.row_stride,
    )


@functools.lru_cache(maxsize=256)
def page_rows(pool: Layout) -> View:
    """View by (column, row, head, page, 0)."""
    return View(
        (pool.columns, pool.rows, pool.heads, pool.batch, 1),
        (pool.row_stride, pool.head_stride, pool.batch_stride, 0),
        (PANEL_COLUMNS, BOX_ROWS, 1, 1, 1),
    )


@functools.lru_cache(maxsize=256)
def plain_groups(layout: Layout, heads: int, tokens: int, tile_columns: int, element_bytes: int) -> View:
    """View by (column, head, row, batch, 0), for a tile of `heads` heads of each of `tokens` that has no panels."""
    return View(
        (layout.columns, layout.heads, layout.rows, layout.batch, 1),
        (layout.head_stride, layout.row_stride, layout.batch_stride, 0),
        (tile_columns, heads, tokens, 1, 1),
        element_bytes=element_bytes,
    )


def encode(field: c_void_p, view: View, address: int) -> None:
    """Write the map to a field of a kernel's arguments, which is aligned. Needs a current context."""
    geometry = (c_void_p(address + view.start_bytes), view.sizes, view.strides, view.box, _EVERY_ELEMENT)
    modes = (_NO_INTERLEAVE, view.swizzle, _L2_PROMOTION_128B, _FILL_WITH_ZEROS)
    check(library().cuTensorMapEncodeTiled(field, view.data_type, 5, *geometry, *modes))


def move(field: c_void_p, view: View, address: int) -> None:
    """Give an encoded map another address."""
    if status := library().cuTensorMapReplaceAddress(field, c_void_p(address + view.start_bytes)):
        check(status)
