"""Keys that a query names by their slots. Each query is a sequence, whose keys are the entries of its list."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import row_pointers
from headlong._backends.triton.kernels.sequences import Cache

_ENTRIES = tl.constexpr(1024)  # checked at a time


@triton.jit
def _load_entries(
    lists: View, query: tl.tensor, kv_head: tl.tensor, entries: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    pointers = row_pointers(lists, query * 0, query, kv_head) + entries.to(tl.int64) * lists.column_stride
    return tl.load(pointers, wanted, other=-1).to(tl.int64)


@triton.jit
def has_bad_entry(cache: Cache, query: tl.tensor, kv_head: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    past = tl.zeros([_ENTRIES], tl.int32)
    for first in range(start, end, _ENTRIES):
        entries = first + tl.arange(0, _ENTRIES)
        past |= (_load_entries(cache.lists, query, kv_head, entries, entries < end) > cache.last_entry).to(tl.int32)
    return tl.max(past) != 0


@triton.jit
def find_slots(
    cache: Cache, query: tl.tensor, kv_head: tl.tensor, entries: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return each entry's page, its offset there, and whether it is wanted and names a slot."""
    slots = _load_entries(cache.lists, query, kv_head, entries, wanted)
    named = (slots >= 0) & (slots < cache.pages * cache.page_size)
    slots = tl.where(named, slots, 0)
    pages = slots // tl.maximum(cache.page_size, 1)
    return pages, slots - pages * cache.page_size, named
