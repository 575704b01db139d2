"""`PagedKVCache`: pools and a page allocator. The host decides who owns each page, and never reads the device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, INDEX_DTYPES, MAX_HEAD_DIM, MAX_LENGTH, MAX_VALUE_DIM
from headlong._core.quantized import Quantized
from headlong._ops import checks

_MAX_COUNT = 2**31 - 1  # the table is int32


class CacheFullError(RuntimeError):
    """A `PagedKVCache` has too few free pages or no free row. It is unchanged, and freeing a sequence makes room."""


class PagedKVCache:
    """The keys and values of all layers for up to `max_sequences` sequences, each known by its row in the table.

    Every tensor keeps its address for the life of the cache, so a captured CUDA graph follows `add`, `grow`, `shrink`
    and `free`. Those queue their changes on the current stream, and change nothing if they raise. Call them from one
    thread at a time.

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

    Attributes:
        k: Each layer's `[pages, page_size, Hkv, D]`. In FP8 it is a `Quantized` whose `[Hkv, 1]` scale starts at 1.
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

        def new_pool(dim: int) -> Tensor | Quantized:
            # Each is its own allocation, since `torch.compile` mishandles writes to inputs that share memory.
            data = torch.empty(pages, self._page_size, kv_heads, dim, dtype=dtype, device=device)
            return Quantized(data, data.new_ones(kv_heads, 1, dtype=torch.float32)) if dtype in FP8_DTYPES else data

        with torch.inference_mode(False):  # so that they can be changed in any mode
            self.k = tuple(new_pool(head_dim) for _ in range(layers))
            self.v = tuple(new_pool(value_dim) for _ in range(layers))
            self.seq_lens = torch.zeros(rows, dtype=torch.int32, device=device)
            self.block_table = self.seq_lens.new_full((rows, width), -1)
        self._lengths: dict[int, int] = {}  # of the rows in use
        self._owned: list[list[int]] = [[] for _ in range(rows)]
        self._free = list(reversed(range(pages)))  # taken from the end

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
        row = next((row for row in range(len(self._owned)) if row not in self._lengths), None)
        if row is None:
            raise CacheFullError(f"all {len(self._owned)} rows are in use; free a sequence, or raise max_sequences")
        self._resize({row: length})
        return row

    def grow(self, rows: int | Iterable[int], tokens: int | Iterable[int] = 1) -> None:
        """Lengthen one or more sequences, by one number of tokens or by one for each. Store the new tokens next."""
        self._resize({row: self._lengths[row] + count for row, count in self._counts(rows, tokens).items()})

    def shrink(self, rows: int | Iterable[int], tokens: int | Iterable[int]) -> None:
        """Drop the last tokens of one or more sequences, such as rejected drafts."""
        self._resize({row: self._lengths[row] - count for row, count in self._counts(rows, tokens).items()})

    def free(self, rows: int | Iterable[int]) -> None:
        """End one or more sequences, whose rows and pages may then go to others."""
        lengths = self._counts(rows, 0)
        self._resize(lengths)
        for row in lengths:
            del self._lengths[row]

    def slots(self, positions: Tensor, rows: int | Tensor | None = None) -> Tensor:
        """The slots for `store_kv`, as int64 in the shape of `positions`. Runs on the device, and can be captured.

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

    def _counts(self, rows: object, tokens: object) -> dict[int, int]:
        """Each row's number of tokens."""
        listed = _integers("rows", rows)
        counts = _integers("tokens", tokens, repeats=len(listed))
        if len(counts) != len(listed):
            raise ValueError(f"tokens has {len(counts)} numbers; it must be one integer, or one for each of the rows")
        result = {}
        for row, count in zip(listed, counts, strict=True):
            if row not in self._lengths:
                raise ValueError(f"rows has {row}, which holds no sequence; it must have rows that `add` returned")
            if row in result:
                raise ValueError(f"rows has {row} twice; it must name each row once")
            result[row] = _count("tokens", count, 0)
        return result

    def _resize(self, lengths: Mapping[int, int]) -> None:
        """Give rows new lengths: all longer, or all shorter."""
        if self.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a replay cannot allocate pages; change the cache's sequences outside the capture")
        for row, length in lengths.items():
            if not 0 <= length <= self._max_length:
                raise ValueError(
                    f"row {row} would have {length} tokens; it must have from 0 to max_length, here {self._max_length}"
                )
        wanted = {row: self._pages_for(length) for row, length in lengths.items()}
        gained = [(row, entry) for row, count in wanted.items() for entry in range(len(self._owned[row]), count)]
        lost = [(row, entry) for row, count in wanted.items() for entry in range(count, len(self._owned[row]))]
        if len(gained) > len(self._free):
            raise CacheFullError(
                f"the new tokens need {len(gained)} more pages of {self._page_size}, and {len(self._free)} are free; "
                "free a sequence, or raise pages"
            )

        # The device first, since only that can still fail.
        width = self.block_table.shape[1]
        pages = self._free[len(self._free) - len(gained) :][::-1] + [-1] * len(lost)
        places = [row * width + entry for row, entry in gained + lost]
        changes = self._upload([[*lengths, *places], [*lengths.values(), *pages]])
        indices, values = changes[0], changes[1].int()
        self.seq_lens.index_copy_(0, indices[: len(lengths)], values[: len(lengths)])
        if places:
            self.block_table.view(-1).index_copy_(0, indices[len(lengths) :], values[len(lengths) :])

        self._lengths.update(lengths)
        for row, _ in gained:
            self._owned[row].append(self._free.pop())
        for row, _ in lost:
            self._free.append(self._owned[row].pop())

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


def _integers(name: str, value: object, repeats: int = 1) -> list[int]:
    if isinstance(value, Iterable) and not isinstance(value, (Tensor, Mapping)):
        return [checks.check_integer(f"an item of {name}", item, "an integer") for item in value]
    return [checks.check_integer(name, value, "an integer or a list of integers")] * repeats
