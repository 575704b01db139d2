"""`PagedKVCache`: pools and a page allocator. The host decides who owns each page, and never reads the device."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._core import checks
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, INDEX_DTYPES, MAX_HEAD_DIM, MAX_LENGTH, MAX_VALUE_DIM
from headlong._core.records import Quantized

_MAX_COUNT = 2**31 - 1  # the table is int32

# One lock for all caches, so that a cache can be copied and pickled. A fork waits for it, so the child finds it free
# and no change half made.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _State(NamedTuple):
    """What one change touches, as it is before the change or after. Writing it a second time does no harm."""

    lengths: Mapping[int, int | None]  # by row; None if it is free
    tails: dict[int, tuple[int, int, list[int]]]  # by row: the table entries that change, and the pages from the first
    free_kept: int  # the pages at the bottom of the free stack that stay
    free_top: list[int]  # and those above them


class CacheFullError(RuntimeError):
    """A `PagedKVCache` has too few free pages or no free row. It is unchanged, and freeing a sequence makes room."""


class PagedKVCache:
    """The keys and values of all layers for up to `max_sequences` sequences, each known by its row in the table.

    Every tensor keeps its address for the life of the cache, so a captured CUDA graph follows `add`, `grow`, `shrink`
    and `free`. Any thread may call those. Each happens whole or not at all, even under `KeyboardInterrupt`, and is
    queued on the current stream, after the cache's earlier changes.

    Args:
        layers: The number of pairs of pools.
        kv_heads: `Hkv`.
        head_dim: `D`.
        max_sequences: The rows of the table.
        max_length: The most tokens in one sequence.
        pages: The pages in each pool; by default enough for every row at `max_length`.
        page_size: The tokens in a page.
        value_dim: `Dv`; `head_dim` by default.
        dtype: A float or FP8 dtype; PyTorch's default if None.
        device: Likewise.
        dynamic_scales: In FP8, give each token and head a scale of its own, which a store sets, so that nothing clips.
            Otherwise each pool has a `[Hkv, 1]` scale, which starts at 1 and is the caller's to set.

    Attributes:
        k: Each layer's `[pages, page_size, Hkv, D]`. In FP8 it is a `Quantized`.
        v: Likewise, with `Dv`.
        seq_lens: int32 `[max_sequences]`, with 0 for a free row. Only the cache may change it.
        block_table: int32 `[max_sequences, max_pages]`, with -1 where there is no page. Likewise.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        max_sequences: int,
        max_length: int,
        pages: int | None = None,
        page_size: int = 16,
        value_dim: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        dynamic_scales: bool = True,
    ) -> None:
        layers, kv_heads = _count("layers", layers, 1), _count("kv_heads", kv_heads, 1)
        head_dim = _count("head_dim", head_dim, 1, MAX_HEAD_DIM)
        value_dim = _count("value_dim", head_dim if value_dim is None else value_dim, 1, MAX_VALUE_DIM)
        rows = _count("max_sequences", max_sequences, 1)
        self._page_size = _count("page_size", page_size, 1, MAX_LENGTH)
        self._max_length = _count("max_length", max_length, 1, MAX_LENGTH - MAX_LENGTH % self._page_size)
        width = self._pages_for(self._max_length)
        pages = _count("pages", rows * width if pages is None else pages, 1)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in CACHE_DTYPES:
            raise TypeError(f"dtype is {dtype!r}; it must be {checks.dtype_names(CACHE_DTYPES)}")
        dynamic = checks.check_flag("dynamic_scales", dynamic_scales)
        scale_shape = (pages, self._page_size, kv_heads, 1) if dynamic else (kv_heads, 1)

        def new_pool(dim: int) -> Tensor | Quantized:
            # Each is its own allocation, since `torch.compile` mishandles writes to inputs that share memory.
            data = torch.empty(pages, self._page_size, kv_heads, dim, dtype=dtype, device=device)
            if dtype not in FP8_DTYPES:
                return data
            return Quantized(data, data.new_ones(scale_shape, dtype=torch.float32), dynamic)

        with torch.inference_mode(False):  # so that they can be changed in any mode
            self.k = tuple(new_pool(head_dim) for _ in range(layers))
            self.v = tuple(new_pool(value_dim) for _ in range(layers))
            self.seq_lens = torch.zeros(rows, dtype=torch.int32, device=device)
            self.block_table = self.seq_lens.new_full((rows, width), -1)
        self._lengths: list[int | None] = [None] * rows  # None for a free row
        self._owned: list[list[int]] = [[] for _ in range(rows)]
        self._free = list(reversed(range(pages)))  # taken from the end
        self._undo: _State | None = None  # while a change is unfinished
        self._running: Generator[Any, None, None] | None = None  # the latest change
        self._queued: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None  # where that is on a GPU

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None, "_queued": None}

    @property
    def page_size(self) -> int:
        return self._page_size

    @property
    def free_pages(self) -> int:
        """The number of pages that no sequence owns."""
        return len(self._free)

    def add(self, length: int = 0) -> int:
        """Start a sequence of `length` tokens in the lowest free row, and return that row."""
        length = _count("length", length, 0, self._max_length)

        def change() -> int:
            if None not in self._lengths:
                raise CacheFullError(f"all {len(self._owned)} rows are in use; free a sequence, or raise max_sequences")
            row = self._lengths.index(None)
            self._resize({row: length})
            return row

        row: int = self._exclusively(change)
        return row

    def grow(self, rows: int | Iterable[int], tokens: int | Iterable[int] = 1) -> None:
        """Lengthen one or more sequences, by one number of tokens or by one for each. Store the new tokens next."""
        counts = _counts(rows, tokens)
        self._exclusively(lambda: self._resize({row: self._length(row) + count for row, count in counts.items()}))

    def shrink(self, rows: int | Iterable[int], tokens: int | Iterable[int]) -> None:
        """Drop the last tokens of one or more sequences, such as rejected drafts."""
        counts = _counts(rows, tokens)
        self._exclusively(lambda: self._resize({row: self._length(row) - count for row, count in counts.items()}))

    def free(self, rows: int | Iterable[int]) -> None:
        """End one or more sequences, whose rows and pages may then go to others."""
        counts = _counts(rows, 0)

        def change() -> None:
            for row in counts:
                self._length(row)  # refuses a free row
            self._resize(dict.fromkeys(counts))

        self._exclusively(change)

    def slots(self, positions: Tensor, rows: int | Tensor | None = None) -> Tensor:
        """Return the slots for `store_kv`, as int64 in the shape of `positions`. A CUDA graph can capture this.

        Args:
            positions: Each token's index in its sequence. One that the sequence does not have gets the slot -1.
            rows: Each token's row: an integer, or a tensor with the dimensions of `positions` that broadcasts to it.
                A row outside the table gets -1. By default `positions` is `[B, S]`, for the first `B` rows.
        """
        device, count = self.seq_lens.device, self.seq_lens.shape[0]
        positions = checks.check_tensor("positions", positions, INDEX_DTYPES, device).long()
        if rows is None:
            if positions.dim() != 2 or positions.shape[0] > count:
                raise ValueError(
                    f"positions has shape {list(positions.shape)}; without rows it must be [batch, length], "
                    f"with a batch of at most {count}"
                )
            rows = torch.arange(positions.shape[0], device=device)[:, None]
        elif isinstance(rows, Tensor):
            checks.check_tensor("rows", rows, INDEX_DTYPES, device)
            checks.check_broadcast("rows", rows, "the shape of positions", positions.shape)
            if 0 < rows.dim() < positions.dim():  # [B] would line up with the tokens of [B, S], not with its sequences
                raise ValueError(
                    f"rows has shape {list(rows.shape)}; it must have as many dimensions as positions, "
                    f"which is {list(positions.shape)}. For a row in each sequence, pass rows[:, None]"
                )
        else:
            rows = torch.full_like(positions, _count("rows", rows, 0, count - 1))
        # `take`, since indexing with a tensor of no dimensions would read it back.
        row = rows.long().clamp(0, count - 1)
        held = (row == rows) & (positions >= 0) & (positions < self.seq_lens.take(row))
        page = self.block_table.take(row * self.block_table.shape[1] + positions * held // self._page_size)
        return torch.where(held, page.long() * self._page_size + positions % self._page_size, -1)

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _length(self, row: int) -> int:
        if not 0 <= row < len(self._lengths) or (length := self._lengths[row]) is None:
            raise ValueError(f"rows has {row}, which holds no sequence; it must have rows that `add` returned")
        return length

    def _exclusively(self, change: Callable[[], Any]) -> Any:
        """Run `change` on a consistent cache, with no other change under way."""
        if self.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a replay cannot allocate pages; change the cache's sequences outside the capture")
        with _lock:
            # The lock lets its own thread in again. A generator's flag is one that no interrupt can leave set.
            if self._running is not None and self._running.gi_running:  # type: ignore[attr-defined]
                raise RuntimeError(
                    "a signal handler or finalizer cannot change a cache in the middle of another change"
                )
            self._running = (step() for step in (self._roll_back, change))
            return list(self._running)[-1]

    def _resize(self, lengths: Mapping[int, int | None]) -> None:
        """Give rows new lengths: all longer, or all shorter. None frees a row."""
        for row, length in lengths.items():
            if length is not None and not 0 <= length <= self._max_length:
                raise ValueError(
                    f"row {row} would have {length} tokens; it must have from 0 to max_length, here {self._max_length}"
                )
        before, after = self._states(lengths)
        try:
            self._undo = before
            self._write(after)
            self._undo = None
        except BaseException:
            self._roll_back()  # if this is interrupted too, the next change finishes it
            raise

    def _roll_back(self) -> None:
        if self._undo is not None:
            self._write(self._undo)
            self._undo = None

    def _states(self, lengths: Mapping[int, int | None]) -> tuple[_State, _State]:
        """Return the states before and after rows take these lengths, and change nothing."""
        counts = {  # of pages, before and after, for the few rows where they differ
            row: (old, new)
            for row, length in lengths.items()
            if (old := len(self._owned[row])) != (new := self._pages_for(length or 0))
        }
        gained = sum(new - old for old, new in counts.values() if new > old)
        if (kept := len(self._free) - gained) < 0:
            raise CacheFullError(
                f"the new tokens need {gained} more pages of {self._page_size}, and {len(self._free)} are free; "
                "free a sequence, or raise pages"
            )

        before = _State({row: self._lengths[row] for row in lengths}, {}, kept, self._free[kept:])
        after = _State(lengths, {}, kept, self._free[kept:])
        for row, (old, new) in counts.items():
            start, end = min(old, new), max(old, new)
            lost, taken = self._owned[row][start:], [after.free_top.pop() for _ in range(old, new)]
            before.tails[row], after.tails[row] = (start, end, lost), (start, end, taken)
            after.free_top.extend(reversed(lost))
        return before, after

    def _write(self, state: _State) -> None:
        # The rows and their lengths, and then places in the flat table and their pages.
        count, width = len(state.lengths), self.block_table.shape[1]
        indices, values = list(state.lengths), [length or 0 for length in state.lengths.values()]
        for row, (start, end, pages) in state.tails.items():
            indices += range(row * width + start, row * width + end)
            values += pages or [-1] * (end - start)
        places, numbers = self._upload([indices, values]).unbind()
        numbers = numbers.int()

        # Without the wait, a row that one stream frees could be cleared after another stream has reused it.
        stream = torch.cuda.current_stream(self.seq_lens.get_device()) if self.seq_lens.is_cuda else None
        if stream is not None and self._queued is not None and self._queued[0] != stream:
            stream.wait_event(self._queued[1])
        if state.tails:
            self.block_table.view(-1).index_copy_(0, places[count:], numbers[count:])
            places, numbers = places[:count], numbers[:count]
        self.seq_lens.index_copy_(0, places, numbers)
        if stream is not None:
            self._queued = stream, stream.record_event(None if self._queued is None else self._queued[1])

        for row, length in state.lengths.items():
            self._lengths[row] = length
        for row, (start, _, pages) in state.tails.items():
            self._owned[row][start:] = pages
        self._free[state.free_kept :] = state.free_top

    def _upload(self, values: list[list[int]]) -> Tensor:
        """A copy from pinned memory does not wait for the work that is already queued."""
        on_gpu = self.seq_lens.is_cuda
        staged = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        return staged.to(self.seq_lens.device, non_blocking=on_gpu)


def _count(name: str, value: object, least: int, most: int = _MAX_COUNT) -> int:
    count = checks.check_integer(name, value, "an integer")
    if not least <= count <= most:
        raise ValueError(f"{name} is {count}; it must be from {least} to {most}")
    return count


def _counts(rows: object, tokens: object) -> dict[int, int]:
    """Return each row's number of tokens."""
    listed = _integers("rows", rows)
    counts = _integers("tokens", tokens, repeats=len(listed))
    if len(counts) != len(listed):
        raise ValueError(f"tokens has {len(counts)} numbers; it must be one integer, or one for each of the rows")
    result = {}
    for row, count in zip(listed, counts, strict=True):
        if row in result:
            raise ValueError(f"rows has {row} twice; it must name each row once")
        result[row] = _count("tokens", count, 0)
    return result


def _integers(name: str, value: object, repeats: int = 1) -> list[int]:
    if isinstance(value, Iterable) and not isinstance(value, (Tensor, Mapping)):
        return [checks.check_integer(f"an item of {name}", item, "an integer") for item in value]
    return [checks.check_integer(name, value, "an integer or a list of integers")] * repeats
