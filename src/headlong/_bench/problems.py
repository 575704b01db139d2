"""The shapes that are measured, dense, packed or over a paged cache, and their inputs."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

# Calls cycle through copies of the cache that add up to several times any L2, so that none finds its keys there.
COLD_BYTES = 256 << 20
MAX_COPIES = 64

FORMAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
FORMAT_NAMES |= {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class Inputs(NamedTuple):
    q: Tensor  # [B, S, H, D], or packed [T, H, D]
    k: Tensor
    v: Tensor
    offsets: Tensor | None  # int32 [B + 1] when packed


class Problem(NamedTuple):
    """Self-attention over sequences of `lengths`, which are packed if they differ."""

    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    window: int | None = None  # of a causal problem: how many keys a query sees, its own included

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def starts(self) -> list[int]:
        """Each sequence's first token, and then the number of tokens."""
        return list(accumulate(self.lengths, initial=0))

    @property
    def name(self) -> str:
        size = "packed" if self.packed else size_name(self.lengths)
        pattern = f"window{_short(self.window)}" if self.window else "causal" if self.causal else "full"
        return f"{size}-{self.heads}/{self.kv_heads}-{self.head_dim}-{pattern}"

    def visible_keys(self, position: int, length: int) -> range:
        if not self.causal:
            return range(length)
        return range(max(0, position + 1 - self.window) if self.window else 0, position + 1)

    def seen_by(self, sequence: int, query: int) -> range:
        """Return the keys of a sequence that one of its queries sees."""
        return self.visible_keys(query, self.lengths[sequence])

    def keys_and_values(self, inputs: Inputs, sequence: int) -> tuple[Tensor, Tensor]:
        """Return a sequence's k and v, `[keys, Hkv, D]` each."""
        first, end = self.starts[sequence : sequence + 2]
        return inputs.k.flatten(0, -3)[first:end], inputs.v.flatten(0, -3)[first:end]

    def operations(self) -> int:
        """Count a multiply and an add in each of the two GEMMs, for the visible pairs only."""
        pairs = sum(len(self.visible_keys(position, length)) for length in self.lengths for position in range(length))
        return 4 * self.head_dim * self.heads * pairs

    def draw(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        tokens = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        q, k, v = (
            torch.randn((*tokens, heads, self.head_dim), generator=generator, device=device, dtype=dtype)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        return Inputs(q, k, v, torch.tensor(self.starts, dtype=torch.int32, device=device) if self.packed else None)


def size_name(lengths: tuple[int, ...]) -> str:
    """Name a batch whose lengths are all the same."""
    return f"{len(lengths)}x{_short(lengths[0])}"


def _short(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}k"


def cold_copies(size: int) -> int:
    """Return how many copies of `size` bytes to cycle through."""
    return max(2, min(MAX_COPIES, COLD_BYTES // size + 1))


class PagedInputs(NamedTuple):
    q: Tensor  # [B, Sq, H, D], or packed [T, H, D]
    caches: list[tuple[Tensor, Tensor]]  # equal copies of K and V, each [pages, page_size, Hkv, D]
    seq_lens: Tensor  # int32 [B]
    block_table: Tensor  # int32 [B, max_pages]
    offsets: Tensor | None  # int32 [B + 1] when packed


class PagedProblem(NamedTuple):
    """Causal attention of each sequence's last `query_lengths` tokens, which are packed if those differ."""

    lengths: tuple[int, ...]
    query_lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    cache_dtype: torch.dtype  # FP8 has scale 1
    page_size: int = 16
    batch_invariant: bool = False

    @property
    def packed(self) -> bool:
        return len(set(self.query_lengths)) > 1

    @property
    def starts(self) -> list[int]:
        """Each sequence's first query, and then the number of queries."""
        return list(accumulate(self.query_lengths, initial=0))

    @property
    def page_counts(self) -> list[int]:
        return [-(-length // self.page_size) for length in self.lengths]

    @property
    def cache_bytes(self) -> int:
        return 2 * sum(self.page_counts) * self.page_size * self.kv_heads * self.head_dim * self.cache_dtype.itemsize

    @property
    def name(self) -> str:
        size = "packed" if self.packed else "skew" if len(set(self.lengths)) > 1 else size_name(self.lengths)
        return f"{size}-{self.heads}/{self.kv_heads}-{self.head_dim}-{FORMAT_NAMES[self.cache_dtype]}"

    def seen_by(self, sequence: int, query: int) -> range:
        """Return the keys of a sequence that one of its queries sees."""
        return range(self.lengths[sequence] - self.query_lengths[sequence] + query + 1)

    def keys_and_values(self, inputs: PagedInputs, sequence: int) -> tuple[Tensor, Tensor]:
        """Return a sequence's k and v, `[keys, Hkv, D]` each."""
        count = self.lengths[sequence]
        pages = inputs.block_table[sequence, : -(-count // self.page_size)]
        k, v = (pool[pages].flatten(0, 1)[:count] for pool in inputs.caches[0])
        return k, v

    def draw(self, device: torch.device, dtype: torch.dtype) -> PagedInputs:
        """The pool is just large enough, and its pages are shuffled."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn((*shape, self.head_dim), generator=generator, device=device, dtype=dtype)

        def indices(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        tokens = (sum(self.query_lengths),) if self.packed else (len(self.lengths), self.query_lengths[0])
        q, pages = normal(*tokens, self.heads), sum(self.page_counts)
        k, v = (normal(pages, self.page_size, self.kv_heads).to(self.cache_dtype) for _ in "kv")
        caches = [(k, v), *((k.clone(), v.clone()) for _ in range(cold_copies(self.cache_bytes) - 1))]

        used = torch.arange(max(self.page_counts), device=device) < indices(self.page_counts)[:, None]
        block_table = torch.zeros_like(used, dtype=torch.int32)
        block_table[used] = torch.randperm(pages, generator=generator, device=device).int()
        return PagedInputs(q, caches, indices(self.lengths), block_table, indices(self.starts) if self.packed else None)
