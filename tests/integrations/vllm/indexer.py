"""Stands in for the indexer of vLLM's DeepSeek, whose kernels need DeepGEMM. It chooses keys by position alone."""

import torch

from tests.integrations import latent


class Indexer(torch.nn.Module):
    def __init__(self, vllm_config, config, hidden_size, q_lora_rank, quant_config, cache_config, buffer, *_, **__):
        super().__init__()
        self.topk_tokens, self.topk_indices_buffer = config.index_topk, buffer

    def forward(self, hidden_states, q_latent, positions, rotary_emb):
        self.topk_indices_buffer[: positions.shape[0]] = latent.chosen_keys(positions)
