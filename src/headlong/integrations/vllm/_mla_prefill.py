"""MLA's expanded form, in which long prompts have keys and values for each head. vLLM expands them, chunk by chunk."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import headlong as hl
from headlong.integrations._engines import warm_up_expanded


class Prefill(MLAPrefillBackend):
    """q is `[tokens, heads, head_dim]`, and an LSE is `[heads, tokens]`."""

    @staticmethod
    def get_name() -> str:
        return "HEADLONG"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:  # fmt: skip
        if output_scale is not None:
            raise NotImplementedError("Headlong does not quantise its output")
        offsets = (self._prefill_metadata.query_start_loc,) * 2
        return hl.varlen_attention(
            q, k, v, *offsets, causal=True, scale=self.scale, out=out, return_lse=return_softmax_lse
        )

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        offsets = chunk.query_start_loc, chunk.cu_seq_lens
        return hl.varlen_attention(q, k, v, *offsets, scale=self.scale, out=out, return_lse=True)


def own_prefill(layer: Any, vllm_config: Any, device: torch.device) -> Any:
    """Return Headlong's, with its kernels compiled, unless the user has named another in `mla_prefill_backend`."""
    if layer.prefill_backend is None or vllm_config.attention_config.mla_prefill_backend is not None:
        return layer.prefill_backend and layer.prefill_backend.clone()
    token = torch.zeros(layer.num_heads, layer.qk_head_dim, dtype=vllm_config.model_config.dtype, device=device)
    for causal, return_lse in ((True, False), (True, True), (False, True)):
        warm_up_expanded(token, layer.v_head_dim, causal=causal, return_lse=return_lse)
    dims = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
    return Prefill(layer.num_heads, layer.scale, *dims, vllm_config)
