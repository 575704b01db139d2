"""Where a cache keeps each key, and what scales it."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import row_pointers
from headlong._backends.triton.kernels.sequences import Sequence

_ENTRIES = tl.constexpr(1024)  # of the table, checked at a time


class Cache(NamedTuple):
    """The defaults describe plain K and V, and compile to nothing."""

    table: View | None = None  # with entries as its tokens; without one, page b is sequence b
    pages: Value = None
    page_size: Value = None
    k_scale: View | None = None  # K's factor is part of the scores' scale
    end: None = None


@triton.jit
def _load_pages(table: View, sequence: Sequence, entries: tl.tensor, wanted: "tl.tensor | None") -> tl.tensor:
    pointers = table.pointer + sequence.number * table.batch_stride + entries.to(tl.int64) * table.token_stride
    return tl.load(pointers) if wanted is None else tl.load(pointers, wanted, other=0)


@triton.jit
def has_stray_page(cache: Cache, sequence: Sequence, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether a key in [start, end) has a page outside the pool. `find_keys` may be given only keys checked here."""
    page_size = cache.page_size.to(tl.int32)
    end = tl.where(start < end, tl.cdiv(end, page_size), 0)
    strays = tl.zeros([_ENTRIES], tl.int32)
    for first in range(start // page_size, end, _ENTRIES):
        entries = first + tl.arange(0, _ENTRIES)
        pages = _load_pages(cache.table, sequence, entries, entries < end)
        strays |= ((entries < end) & ((pages < 0) | (pages >= cache.pages))).to(tl.int32)
    return tl.max(strays) != 0


@triton.jit
def find_keys(
    cache: Cache, sequence: Sequence, keys: tl.tensor, wanted: "tl.tensor | None"
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page, and its place there."""
    keys, page_size = keys.to(tl.uint32), cache.page_size.to(tl.uint32)
    entries = keys // page_size
    return _load_pages(cache.table, sequence, entries, wanted), keys - entries * page_size


@triton.jit
def load_scale(scale: View, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """1 for a sequence with no keys, whose scale may hold anything."""
    pointer = row_pointers(scale, sequence.number, tl.zeros([], tl.int64), head)
    return tl.load(pointer, sequence.key_start < sequence.key_end, other=1)
