"""The shapes that are measured, and their inputs."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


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
        """The keys of a sequence that one of its queries sees."""
        return self.visible_keys(query, self.lengths[sequence])

    def keys_and_values(self, inputs: Inputs, sequence: int) -> tuple[Tensor, Tensor]:
        """Each `[keys, Hkv, D]`."""
        first, end = self.starts[sequence : sequence + 2]
        return inputs.k.flatten(0, -3)[first:end], inputs.v.flatten(0, -3)[first:end]

    def operations(self) -> int:
        """A multiply and an add in each of the two products, for the visible pairs only."""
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
    """Of a batch whose lengths are all the same."""
    return f"{len(lengths)}x{_short(lengths[0])}"


def _short(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}k"
