"""What the back end tells vLLM that it serves. vLLM refuses all else at start-up, by name."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from headlong.integrations._engines import check_version

check_version("vllm", "0.36")

from headlong.integrations.vllm._attention import CACHE_DTYPES, HeadlongImpl  # noqa: E402
from headlong.integrations.vllm._metadata import BLOCK_MULTIPLE, HeadlongBuilder  # noqa: E402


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
