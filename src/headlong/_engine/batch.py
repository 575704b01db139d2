"""The sequences that are being decoded. Their state lives on the device, so a step needs nothing from the host."""

import gc
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._engine.decoder import Decoder
from headlong._engine.sampler import Sampler

PAGE_SIZE = 16


class Request(NamedTuple):
    prompt: Sequence[int]
    max_new_tokens: int
    seed: int = 0

    @property
    def stream(self) -> int:
        """The sampler's 32-bit seed. With the prompt mixed in, prompts that share a seed get unrelated samples."""
        return zlib.crc32(repr((self.seed, *self.prompt)).encode())


class Batch:
    """Room for `rows` sequences, each of up to `max_length` tokens with its answer.

    Args:
        pages: The size of the cache; by default enough for every row at `max_length`.
        kv_dtype: The cache's dtype; by default the model's. In FP8 its scales are dynamic.
        chunk: The most tokens of a prompt in one pass, which bounds the memory for activations.
        graphs: On a GPU, capture a step for each batch size, in powers of two.
    """

    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        *,
        rows: int,
        max_length: int,
        pages: int | None = None,
        kv_dtype: torch.dtype | None = None,
        chunk: int = 2048,
        graphs: bool = True,
    ) -> None:
        self.decoder, self._sampler, self._chunk = decoder, sampler, chunk
        self.cache = decoder.new_cache(
            kv_dtype, max_sequences=rows, max_length=max_length, pages=pages, page_size=PAGE_SIZE
        )
        self._rope = decoder.new_rope(max_length)
        # `cache.seq_lens` is what each row has reserved, and `_lengths` is how much of that it has used.
        self._lengths = torch.zeros_like(self.cache.seq_lens)
        self._seeds = torch.zeros(rows, dtype=torch.int64, device=decoder.device)
        self._tokens = torch.zeros_like(self._seeds)  # each row's latest, which is not yet in the cache
        self._in_use: set[int] = set()
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if graphs and decoder.device.type == "cuda":
            self._capture()

    def add(self, request: Request) -> tuple[int, Tensor]:
        """Read a prompt into a free row, or raise `CacheFullError`. Returns the row, and the tokens as `step` does."""
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError("a request needs at least one token in its prompt, and one in its answer")
        row = self.cache.add(len(request.prompt) + request.max_new_tokens)
        self._in_use.add(row)
        rows = slice(row, row + 1)
        self._seeds[rows].fill_(request.stream)
        self._lengths[rows].zero_()
        for chunk in torch.tensor([request.prompt], device=self.decoder.device).split(self._chunk, dim=1):
            self._advance(rows, chunk)
        return row, self._tokens

    def step(self) -> Tensor:
        """Queue one more token for each sequence. Returns every row's latest token, which the next call overwrites."""
        size = self._size_for(max(self._in_use))
        if self.graphs:
            self.graphs[size].replay()
        else:
            self._decode(size)
        return self._tokens

    def remove(self, row: int) -> None:
        self.cache.free(row)
        self._in_use.remove(row)

    def _size_for(self, row: int) -> int:
        return min(1 << row.bit_length(), len(self._tokens))

    def _decode(self, size: int) -> None:
        self._advance(slice(size), self._tokens[:size, None].clamp(min=0))  # a failure's code has no embedding

    def _advance(self, rows: slice, tokens: Tensor) -> None:
        lengths = self._lengths[rows].add_(tokens.shape[1])
        # A row that is free, or has outrun its pages, gets the length 0 and so stores nothing.
        seq_lens = lengths * (lengths <= self.cache.seq_lens[rows])
        logits = self.decoder(tokens, self.cache, seq_lens, self.cache.block_table[rows], self._rope)
        self._tokens[rows] = self._sampler(logits, self._seeds[rows], lengths)

    def _capture(self) -> None:
        """Every row is still free, so the eager step that compiles the kernels harms nothing."""
        stream, pool = torch.cuda.Stream(self.decoder.device), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream(self.decoder.device))
        gc.collect()  # an earlier graph that is freed during a capture would invalidate it
        # The graphs keep nothing between steps, so the smaller ones can use the memory of the largest.
        for size in sorted({self._size_for(row) for row in range(len(self._tokens))}, reverse=True):
            with torch.cuda.stream(stream):
                self._decode(size)
                self.graphs[size] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graphs[size], pool=pool, stream=stream):  # first waits for the device
                    self._decode(size)
