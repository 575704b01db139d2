"""What the back end tells vLLM that it serves. vLLM refuses all else at start-up, by name."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from headlong.integrations._engines import check_version

check_version("vllm", "0.36")

from headlong.integrations.vllm._attention import CACHE_DTYPES, HeadlongImpl  # noqa: E402
from headlong.integrations.vllm._metadata import BLOCK_MULTIPLE, HeadlongBuilder  # noqa: E402


def __getattr__(name: str) -> type[AttentionBackend]:
    """vLLM wants a class for each kind of attention, and finds it by one name. So the model being built chooses."""
    if name != "for_this_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is None or not model.use_mla:
        return HeadlongBackend
    from headlong.integrations.vllm import _mla, _sparse

    return _sparse.SparseBackend if hasattr(model.hf_text_config, "index_topk") else _mla.MLABackend


class HeadlongBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "HEADLONG"

    @staticmethod
    def get_impl_cls() -> type[HeadlongImpl]:
        return HeadlongImpl

    @staticmethod
    def get_builder_cls() -> type[HeadlongBuilder]:
        return HeadlongBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        kinds = AttentionType.DECODER, AttentionType.ENCODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER
        return attn_type in kinds

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
