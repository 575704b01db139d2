"""A step's batch, as the layers take it. It holds the runner's own buffers, so a captured graph follows them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from headlong.integrations._engines import span_ranges, span_rows

BLOCK_MULTIPLE = 16  # TMA loads pages of such sizes, and other ones need kernels of their own


@dataclass
class HeadlongMetadata:
    """vLLM's wrappers for cross and chunked attention use these names."""

    num_actual_tokens: int  # with a graph's padding, as are the requests
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor  # with decode context parallelism, this rank's share of the keys before the new tokens
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    key_ranges: Tensor | None = None  # only in a step with an image span, which no full graph replays


class HeadlongBuilder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """A graph is captured without ranges, so with image spans it may hold only decodes and their drafts."""
        spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if spans else AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        if any(getattr(layer, "doc_range_segments", False) for layer in layers):
            raise NotImplementedError("Headlong does not serve bidirectional document ranges (doc_range_segments)")
        self._has_spans = any(getattr(layer, "use_mm_prefix", False) for layer in layers)
        impl, requests = layers[0].impl, vllm_config.scheduler_config.max_num_seqs
        self._shard = impl.dcp_world_size, impl.dcp_rank, vllm_config.parallel_config.cp_kv_cache_interleave_size
        self._local_lens = torch.zeros(requests, dtype=torch.int32, device=device) if impl.dcp_world_size > 1 else None
        if self._local_lens is not None and not kv_cache_spec.dcp_sharded:
            raise NotImplementedError("Headlong does not serve a replicated cache under decode context parallelism")
        self.supports_draft_decode_metadata_update = self._local_lens is None

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> HeadlongMetadata:
        """`common_prefix_len` is always 0. The other fields are hints, or come with features that vLLM has refused."""
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError("Headlong does not serve a batch that mixes causal and bidirectional requests")
        offsets, lengths = batch.query_start_loc, batch.seq_lens
        if lengths is not None:
            lengths = lengths[: batch.num_reqs]
        if self._local_lens is not None:
            context = (lengths - offsets.diff()).clamp(min=0)
            lengths = self._local_lens[: batch.num_reqs].copy_(get_dcp_local_seq_lens(context, *self._shard))
        table, slots = batch.block_table_tensor, batch.slot_mapping
        ranges = _ranges(batch) if batch.mm_req_doc_ranges and batch.max_query_len > 1 and self._has_spans else None
        return HeadlongMetadata(
            batch.num_actual_tokens, batch.max_query_len, offsets, lengths, table, slots, batch.causal, ranges
        )

    def update_draft_decode_metadata(self, metadata: HeadlongMetadata) -> None:
        """There is nothing to update: the kernels plan from the lengths on the device."""


def _ranges(batch: Any) -> Tensor | None:
    """The host's lengths are exact for prompts. Those of decodes may be too great, which is further past every span."""
    if not (batch.causal and any(batch.mm_req_doc_ranges.values())):
        return None
    starts, lengths = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
    rows = [
        run
        for request, spans in batch.mm_req_doc_ranges.items()
        for run in span_rows(spans, starts[request], starts[request + 1] - starts[request], lengths[request])
    ]
    if not rows:
        return None
    return span_ranges(rows, batch.seq_lens[: batch.num_reqs], batch.query_start_loc, batch.num_actual_tokens)
