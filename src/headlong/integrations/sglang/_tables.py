"""Block tables from `req_to_token`, whose row for a request has the slot of each of its tokens."""

from typing import Any

from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

_FILL_TOKENS = 4096  # SGLang's kernel takes the page sizes that divide this
_LEAST_TOKENS, _GROWTH = 4096, 8


class Tables:
    """A hybrid model keeps its window layers in a pool of their own, with other slots and so another table."""

    def __init__(self, runner: Any) -> None:
        self.page_size: int = runner.page_size
        self._slots: Tensor = runner.req_to_token_pool.req_to_token  # [requests, positions]
        self._pool = runner.token_to_kv_pool
        self._hybrid = self._pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._has_kernel = self._slots.is_cuda and _FILL_TOKENS % self.page_size == 0
        # Each width costs Headlong a plan, and the greatest would cost a large eager batch gigabytes.
        most, tokens = self._slots.shape[1], _LEAST_TOKENS
        self.widths: list[int] = []
        while tokens < most:
            self.widths.append(-(-tokens // self.page_size))
            tokens *= _GROWTH
        self.widths.append(-(-most // self.page_size))

    def index_of(self, layer: Any) -> int:
        """The place of a layer's pool in the lists that `build` and `translate` return."""
        return int(self._hybrid and self._pool.layer_router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW))

    def width_for(self, longest: int | None) -> int:
        fitting = (width for width in self.widths if longest is not None and width * self.page_size >= longest)
        return next(fitting, self.widths[-1])

    def build(self, requests: Tensor, seq_lens: Tensor, width: int) -> list[Tensor]:
        """Return an int32 `[B, width]` for each pool. Entries past a sequence's length hold anything."""
        if self._has_kernel:  # which skips those entries
            tables = [self._slots.new_empty(len(requests), width) for _ in range(1 + self._hybrid)]
            window = (tables[1], self._pool.full_to_swa_index_mapping) if self._hybrid else ()
            lengths = seq_lens.clamp(max=width * self.page_size)  # it checks no bounds, and padding may be longer
            build_trtllm_mha_page_table(self._slots, requests, lengths, tables[0], self.page_size, *window)
            return tables
        firsts = self._slots[requests, : width * self.page_size : self.page_size]
        return [(slots // self.page_size).int() for slots in self._in_each_pool(firsts)]

    def translate(self, slots: Tensor) -> list[Tensor]:
        """Return new tokens' slots in each pool. All padding has the slot 0, which becomes -1 and is not stored."""
        return [own.masked_fill(own == 0, -1) for own in self._in_each_pool(slots.long())]

    def _in_each_pool(self, slots: Tensor) -> list[Tensor]:
        return [slots, self._pool.full_to_swa_index_mapping[slots].long()] if self._hybrid else [slots]
