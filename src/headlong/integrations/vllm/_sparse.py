"""Sparse MLA. vLLM's indexer chooses each query's keys, and vLLM turns their positions into rows of the cache."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import headlong as hl
from headlong.integrations._engines import warm_up_sparse
from headlong.integrations.vllm._mla import LATENT_CACHE_DTYPES, LatentRows, MLABackend, Query, refuse, refuse_options
from headlong.integrations.vllm._mla_prefill import own_prefill

_V32_ROWS = "fp8_ds_mla"  # DeepSeek-V3.2's rows of 656 bytes
_V32_HEAD_SIZE = 576
# A prompt with more new tokens than this, and no more keys than the top-k, is expanded and attends to all of them.
_MOST_SPARSE_QUERIES = 256


class SparseImpl(LatentRows, common.SparseMLACommonImpl):
    supports_pcp = False
    group_conversion_decode_only = True  # layers that share an indexer convert its positions once, in decodes

    def __init__(self, **layer: Any) -> None:
        refuse_options(layer)
        super().__init__(**layer)
        self.masked_mha_available = False  # which is FlashAttention-4's
        other_rows = self.kv_cache_dtype == _V32_ROWS and self.head_size != _V32_HEAD_SIZE
        refuse({f"{_V32_ROWS} at a head size of {self.head_size}": other_rows})

    def _store(self, latent: Tensor, rope: Tensor, kv_cache: Tensor, scale: Tensor, slots: Tensor) -> None:
        if self.kv_cache_dtype == _V32_ROWS:
            hl.store_kv(torch.cat([latent, rope], -1), None, hl.LatentCache(kv_cache.unsqueeze(2)), None, slots)
        else:
            super()._store(latent, rope, kv_cache, scale, slots)

    def _forward_mqa_kernel(
        self, q: Query, kv_cache: Tensor, topk_indices: Tensor, valid_counts: Tensor, *, layer: Any, block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """Other layers' pages may lie between this cache's, and the indices count their rows too."""
        rows = flat_kv_row_view(kv_cache, block_size)[0][None, :, None]
        if self.kv_cache_dtype == _V32_ROWS:
            k = v = hl.LatentCache(rows)
        else:
            k, v = self._keys_and_values(rows, layer._k_scale)
        return hl.sparse_attention(self._query(q), k, v, topk_indices, counts=valid_counts, scale=self.scale), None

    def warm_up(self, layer: Any, spec: Any, config: Any, device: torch.device) -> None:
        token = torch.zeros(self.num_heads, self.head_size, dtype=config.dtype, device=device)
        page = self._warm_up_store(layer, spec, token)
        attend = partial(self._forward_mqa_kernel, layer=layer, block_size=spec.block_size, is_decode=True)
        warm_up_sparse(lambda q, *rest: attend(self._split(q), page, *rest), token, self.topk_indices_buffer.shape[1])


class SparseBuilder(common.SparseMLACommonMetadataBuilder):
    metadata_cls = common.SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_MOST_SPARSE_QUERIES, supports_spec_as_decode=True)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._prefill_backend = own_prefill(layer, vllm_config, device)
        layer.impl.warm_up(layer, kv_cache_spec, self.model_config, device)


class SparseBackend(MLABackend):
    supported_kv_cache_dtypes: ClassVar = [*LATENT_CACHE_DTYPES, _V32_ROWS]

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return SparseBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)
