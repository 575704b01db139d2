"""Multi-head latent attention. Decodes and short turns attend to the latent rows, and prompts to expanded ones."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf, max_decode_query_len

import headlong as hl
from headlong.integrations._engines import MOST_LATENT_QUERIES, warm_up
from headlong.integrations.vllm._attention import CACHE_DTYPES, Caches, warm_up_table
from headlong.integrations.vllm._metadata import BLOCK_MULTIPLE
from headlong.integrations.vllm._mla_prefill import own_prefill

# vLLM reads any FP8 cache of latent rows as E4M3.
LATENT_CACHE_DTYPES = [name for name, dtype in CACHE_DTYPES.items() if dtype != torch.float8_e5m2]

Query = Tensor | tuple[Tensor, Tensor]  # [tokens, heads, 576], or its latent columns and those for RoPE


class LatentRows:
    """What a dense and a sparse layer share. vLLM's cache is `[pages, page_size, head_size]`, and as bytes in FP8."""

    num_heads: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str
    _kv_view_cache: tuple[Tensor, Tensor, Caches] | None = None  # vLLM clears this as it frees a cache

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
        k_scale: Tensor, skip_scale: bool = False,
    ) -> None:  # fmt: skip
        """`skip_scale` says only that the scale is 1."""
        if kv_cache.numel():
            if len(k_pe) != (tokens := len(slot_mapping)):  # padded
                kv_c_normed, k_pe = kv_c_normed[:tokens], k_pe[:tokens]
            self._store(kv_c_normed.unsqueeze(1), k_pe, kv_cache, k_scale, slot_mapping)

    def _store(self, latent: Tensor, rope: Tensor, kv_cache: Tensor, scale: Tensor, slots: Tensor) -> None:
        """A row's two parts are stored as a key and a value, which saves joining them."""
        known = self._kv_view_cache
        if known is None or known[0] is not kv_cache or known[1] is not scale:
            parts = kv_cache.unsqueeze(2).tensor_split([self.kv_lora_rank], -1)
            known = self._kv_view_cache = (
                kv_cache,
                scale,
                (self._scaled(parts[0], scale), self._scaled(parts[1], scale)),
            )
        if self.qk_rope_head_dim:
            hl.store_kv(latent, rope, *known[2], slots)
        else:
            hl.store_kv(latent, None, known[2][0], None, slots)

    def _keys_and_values(self, rows: Tensor, scale: Tensor) -> Caches:
        return self._scaled(rows, scale), self._scaled(rows[..., : self.kv_lora_rank], scale)

    def _scaled(self, rows: Tensor, scale: Tensor) -> Any:
        return rows if rows.itemsize > 1 else hl.Quantized(rows.view(torch.float8_e4m3fn), scale.detach().view(-1, 1))

    def _query(self, q: Query) -> Query:
        return q[0] if isinstance(q, tuple) and not self.qk_rope_head_dim else q

    def _warm_up_store(self, layer: Any, spec: Any, token: Tensor) -> Tensor:
        """Return the cache of one page that it stores in."""
        page = token.new_zeros(
            1, spec.block_size, spec.state_content_size_bytes // spec.dtype.itemsize, dtype=spec.dtype
        )
        latent, rope = (token.new_zeros(1, 1, dim) for dim in (self.kv_lora_rank, self.qk_rope_head_dim))
        self._store(latent, rope, page, layer._k_scale, token.new_zeros(1, dtype=torch.int64))
        return page

    def _split(self, q: Tensor) -> Query:
        return q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]


def refuse(features: dict[str, object]) -> None:
    if found := [what for what, asked in features.items() if asked]:
        raise NotImplementedError(f"Headlong does not serve MLA with {', nor '.join(found)}")


def refuse_options(layer: dict[str, Any]) -> None:
    """vLLM's base classes take these and drop them."""
    refuse({name: layer.get(name) is not None for name in ("alibi_slopes", "sliding_window", "logits_soft_cap")})


@dataclass
class Decodes(common.MLACommonDecodeMetadata):
    """It holds the runner's own buffers, so a captured graph follows them."""

    query_start_loc: Tensor
    max_query_len: int


class MLAImpl(LatentRows, common.MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        refuse_options(layer)
        super().__init__(**layer)
        self.supports_quant_query_input = False
        speculates = get_current_vllm_config().speculative_config is not None
        refuse({"speculative decoding under decode context parallelism": speculates and self.dcp_world_size > 1})

    def forward_mqa(self, q: Query, kv_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, Tensor | None]:
        """Under decode context parallelism a sequence has one query, over this rank's share of its keys."""
        batch = attn_metadata.decode
        return self._attend(
            q, kv_cache, layer, seq_lens=batch.seq_lens, block_table=batch.block_table,
            cu_seqlens_q=batch.query_start_loc, max_seqlen_q=batch.max_query_len,
        )  # fmt: skip

    def forward_mha(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, attn_metadata: Any, k_scale: Tensor,
        output: Tensor, output_scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        """With no earlier keys there is nothing to merge, so the kernel can write `output` itself."""
        batch = attn_metadata.prefill
        if batch.chunked_context is not None or batch.prefill_backend.get_name() != "HEADLONG":
            super().forward_mha(q, kv_c_normed, k_pe, kv_cache, attn_metadata, k_scale, output, output_scale)
            return
        expanded = self.kv_b_proj(kv_c_normed)[0].view(len(q), self.num_heads, -1)
        k, v = expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        out = output.view(len(q), self.num_heads, -1)
        batch.prefill_backend.run_prefill_new_tokens(q, self._concat_k_nope_k_pe(k, k_pe), v, False, out, output_scale)

    def _attend(self, q: Query, kv_cache: Tensor, layer: Any, **batch: Any) -> tuple[Tensor, Tensor | None]:
        k, v = self._keys_and_values(kv_cache.unsqueeze(2), layer._k_scale)
        sharded = self.need_to_return_lse_for_decode
        result = hl.paged_attention(self._query(q), k, v, **batch, scale=self.scale, return_lse=sharded)
        return (result[0], result[1].T) if sharded else (result, None)

    def warm_up(self, layer: Any, spec: Any, config: Any, device: torch.device) -> None:
        token = torch.empty(self.num_heads * self.dcp_world_size, self.head_size, dtype=config.dtype, device=device)
        page = self._warm_up_store(layer, spec, token)

        def attend(q: Tensor, **batch: Any) -> None:  # ranks gather their queries whole
            self._attend(q if self.dcp_world_size > 1 else self._split(q), page, layer, **batch)

        warm_up(attend, token, warm_up_table(config.max_model_len, spec.block_size, device))


class MLABuilder(common.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = common.QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_LATENT_QUERIES

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse({"use_prefill_query_quantization": self.q_data_type != self.model_config.dtype})
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._prefill_backend = own_prefill(layer, vllm_config, device)
        self._longest_draft = max_decode_query_len(vllm_config)
        layer.impl.warm_up(layer, kv_cache_spec, self.model_config, device)

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, max_seq_len: int, query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor, num_decode_tokens: int, max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:  # fmt: skip
        """`max_query_len` counts the prompts beside these too. Only the device knows the lengths of drafts."""
        if max_query_len > self._longest_draft:
            max_query_len = max(int(query_start_loc_cpu.diff().max()), self._longest_draft)
        queries = query_start_loc_device, max(max_query_len, 1)
        return Decodes(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, *queries)


class MLABackend(common.MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = LATENT_CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "HEADLONG"

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return MLABuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(BLOCK_MULTIPLE)]
