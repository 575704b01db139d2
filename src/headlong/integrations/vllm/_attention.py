"""One layer's attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import headlong as hl
from headlong.integrations._engines import span_options, warm_up, warm_up_ranges
from headlong.integrations.vllm._metadata import BLOCK_MULTIPLE, HeadlongMetadata

# vLLM keeps an FP8 cache as bytes.
CACHE_DTYPES = {"auto": None, "float16": torch.float16, "bfloat16": torch.bfloat16}
CACHE_DTYPES |= {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}

_LEAST_WARM_UP_KEYS = 1024  # enough for KV splits, which a table that is padded past a short model's length may get

Caches = tuple[Any, Any]  # K and V, each a tensor or a `Quantized`


def warm_up_table(longest: int, page_size: int, device: torch.device) -> Tensor:
    return torch.zeros(1, -(-max(longest, _LEAST_WARM_UP_KEYS) // page_size), dtype=torch.int32, device=device)


class HeadlongImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        """vLLM's layer shares a cache by itself. `sinks` is a parameter that is yet to be loaded."""
        config = get_current_vllm_config()
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, float(scale), num_kv_heads
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self._cached = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
        self._longest = config.model_config.max_model_len
        window = None if sliding_window is None or sliding_window >= self._longest else sliding_window
        # Without `causal`, the window reaches as far ahead as behind, as in vLLM's own back ends.
        self._options: dict[str, Any] = {"scale": self.scale, "window": window, "softcap": logits_soft_cap or None}
        self._options["batch_invariant"] = envs.VLLM_BATCH_INVARIANT
        self._span_options = span_options(None if window is None else window - 1)
        self._has_spans = config.model_config.is_mm_prefix_lm and attn_type == AttentionType.DECODER
        # vLLM drops the spans that are longer than the model's window, unless they are to be cut to it.
        cuts = getattr(config.model_config.hf_text_config, "mm_prefix_clamp_sliding_window", False)
        longest_span = (not cuts and config.model_config.get_sliding_window()) or self._longest
        self._spans_outgrow_window = window is not None and longest_span > window
        self._slopes, self._ready = alibi_slopes, False
        self._combine = dcp_a2a_lse_reduce if config.parallel_config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs
        self._kv_view_cache: tuple[Tensor, Tensor, Caches] | None = None  # vLLM clears this as it frees a cache

        sharded, invariant = self.dcp_world_size > 1, envs.VLLM_BATCH_INVARIANT and self._cached
        refused = {f"the layer's option {name}": value is not None for name, value in others.items()} | {
            "diffusion models, whose batches mix causal and bidirectional requests": config.model_config.is_diffusion,
            "a sliding window under decode context parallelism": sharded and window is not None,
            "ALiBi under decode context parallelism": sharded and alibi_slopes is not None,
            "cross attention under decode context parallelism": sharded and attn_type == AttentionType.ENCODER_DECODER,
            "a shared KV cache under decode context parallelism": sharded and kv_sharing_target_layer_name is not None,
            "image spans under decode context parallelism": sharded and self._has_spans,
            # A step with an image has another kernel for all its requests.
            "batch invariance with image spans; pass --language-model-only": invariant and self._has_spans,
            # With these, other requests decide how many of a request's tokens a step has, and so its kernel.
            "batch invariance with chunked prefill; pass --no-enable-chunked-prefill": (
                invariant and config.scheduler_config.enable_chunked_prefill
            ),
            "batch invariance with prefix caching; pass --no-enable-prefix-caching": (
                invariant and config.cache_config.enable_prefix_caching
            ),
            "batch invariance with speculative decoding": invariant and config.speculative_config is not None,
        }
        if found := [what for what, asked in refused.items() if asked]:
            raise NotImplementedError(f"Headlong does not serve {', nor '.join(found)}")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._cached and kv_cache.numel():
            if len(key) != (tokens := len(slot_mapping)):  # padded
                key, value = key[:tokens], value[:tokens]
            hl.store_kv(key, value, *self._caches(layer, kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HeadlongMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The tokens and `output` are `[tokens, heads, dim]`, and may be padded past the batch's."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Headlong does not quantise its output")
        if not self._ready:
            self._prepare(layer, query, output)
        if (batch := attn_metadata) is None:  # the run that measures memory
            return output.zero_()
        q, out, tokens = query, output, batch.num_actual_tokens
        if len(query) != tokens:
            q, out = query[:tokens], output[:tokens]
        if not self._cached:
            self._attend_new(q, key[:tokens], value[:tokens], batch.query_start_loc, causal=False, out=out)
        elif self.dcp_world_size > 1:
            out.copy_(self._attend_sharded(q, key[:tokens], value[:tokens], self._caches(layer, kv_cache), batch))
        else:
            k_cache, v_cache = self._caches(layer, kv_cache)
            causal, options = batch.causal, self._options
            if batch.key_ranges is not None and layer.use_mm_prefix:
                options = {**options, **self._span_options, "key_ranges": batch.key_ranges}
                causal = options.pop("causal")
            hl.paged_attention(
                q,
                k_cache,
                v_cache,
                batch.seq_lens,
                batch.block_table,
                cu_seqlens_q=batch.query_start_loc,
                max_seqlen_q=batch.max_query_len,
                causal=causal,
                sinks=self.sinks,
                out=out,
                **options,
            )
        return output

    def _attend_new(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, **options: Any) -> Any:
        """Among the step's own tokens."""
        return hl.varlen_attention(q, k, v, offsets, sinks=self.sinks, **self._options, **options)

    def _attend_shard(self, q: Tensor, caches: Caches, **batch: Any) -> Any:
        """Over this rank's share of the earlier keys, for the heads of all ranks."""
        return hl.paged_attention(q, caches[0], caches[1], **batch, causal=False, return_lse=True, **self._options)

    def _attend_sharded(self, q: Tensor, k: Tensor, v: Tensor, caches: Caches, batch: HeadlongMetadata) -> Tensor:
        """Decode context parallelism: the ranks that share a KV head each hold some of its keys."""
        group, offsets = get_dcp_group(), batch.query_start_loc
        shard = {"seq_lens": batch.seq_lens, "block_table": batch.block_table, "max_seqlen_q": batch.max_query_len}
        out, lse = self._attend_shard(group.all_gather(q.contiguous(), dim=1), caches, **shard, cu_seqlens_q=offsets)
        out, lse = self._combine(out, lse.T, group, return_lse=True)
        new_out, new_lse = self._attend_new(q, k, v, offsets, causal=batch.causal, return_lse=True)
        merged: Tensor = hl.merge_states([out, new_out], [lse.T, new_lse])[0]
        return merged

    def _caches(self, layer: Any, kv_cache: Tensor) -> Caches:
        known = self._kv_view_cache
        if known is None or known[0] is not kv_cache or known[1] is not layer._k_scale:
            known = self._kv_view_cache = kv_cache, layer._k_scale, self._split(layer, kv_cache)
        return known[2]

    def _split(self, layer: Any, kv_cache: Tensor) -> Caches:
        """From `[pages, kv_heads, page_size, head_dim + value_dim]`. A scale is one number, or one for each KV head."""
        rows = kv_cache.transpose(1, 2)
        k, v = rows[..., : self.head_size], rows[..., self.head_size :]
        if (dtype := CACHE_DTYPES[self.kv_cache_dtype]) is None or dtype.itemsize > 1:
            return k, v
        k_scale, v_scale = (scale.detach().view(-1, 1) for scale in (layer._k_scale, layer._v_scale))
        return hl.Quantized(k.view(dtype), k_scale), hl.Quantized(v.view(dtype), v_scale)

    def _prepare(self, layer: Any, query: Tensor, output: Tensor) -> None:
        """Compile every kernel that the layer may need, on a cache of one page.

        vLLM's first run of the model measures memory, so that counts one sequence's scratch. Long prefills of several
        over an FP8 cache can take up to 256 MiB more, from the margin that vLLM leaves.
        """
        spans = self._has_spans and layer.use_mm_prefix  # which the layer sets after it has made this object
        if spans and self._spans_outgrow_window and not layer.mm_prefix_clamp_sliding_window:
            raise NotImplementedError("Headlong does not serve image spans that reach behind a sliding window")
        if self._slopes is not None:
            self._options["alibi_slopes"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=query.device)
        token, dims = query.new_empty(query.shape[1:]), (self.head_size, output.shape[-1])
        k, v = (query.new_zeros(BLOCK_MULTIPLE, self.num_kv_heads, dim) for dim in dims)
        sharded, offsets = self.dcp_world_size > 1, query.new_tensor([0, len(k)], dtype=torch.int32)
        if sharded or not self._cached:
            out, lse = self._attend_new(token.new_zeros(len(k), *token.shape), k, v, offsets, return_lse=True)
            if sharded:
                hl.merge_states([out, out], [lse, lse])
        # The page size is not settled yet, and for heads over 256 it chooses the kernel.
        page_sizes = (BLOCK_MULTIPLE, 64) if max(dims) > 256 else (BLOCK_MULTIPLE,)
        for page_size in page_sizes if self._cached else ():
            page = 1, self.num_kv_heads, page_size, sum(dims)
            caches = self._split(layer, query.new_zeros(page, dtype=CACHE_DTYPES[self.kv_cache_dtype]))
            hl.store_kv(k, v, *caches, torch.arange(len(k), device=query.device))
            table = warm_up_table(self._longest, page_size, query.device)
            if sharded:
                warm_up(partial(self._attend_shard, caches=caches), token.repeat(self.dcp_world_size, 1), table)
            else:
                options = {"k_cache": caches[0], "v_cache": caches[1], "sinks": self.sinks, **self._options}
                warm_up(partial(hl.paged_attention, **options), token, table)
                if spans:
                    warm_up_ranges(partial(hl.paged_attention, **options | self._span_options), token, table)
        self._ready = True
