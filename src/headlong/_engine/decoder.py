"""The model: from new tokens and a paged cache to the next token's logits."""

from typing import Any

import torch
from torch import Tensor

import headlong as hl
from headlong._engine.layer import Layer, Norm, Projection
from headlong._engine.support import unsupported, windows


class Decoder:
    """Runs on the weights of `network`, a transformers model for causal language modelling, and copies none."""

    def __init__(self, network: Any) -> None:
        if (feature := unsupported(network)) is not None:
            raise ValueError(f"the engine cannot run {feature}")
        self.network = network
        self.device: torch.device = network.device
        self.dtype: torch.dtype = network.dtype
        self.backends: set[str] = set()  # those that have served its attention
        model = network.model
        self._embeddings = model.embed_tokens.weight.detach()
        self._layers = [Layer(*pair) for pair in zip(model.layers, windows(network), strict=True)]
        self._norm, self._head = Norm(model.norm), Projection(network.lm_head)

    @classmethod
    def random(cls, config: Any, device: torch.device | str, dtype: torch.dtype) -> "Decoder":
        """A model of this transformers configuration, whose weights are drawn on the device."""
        import transformers

        with torch.device(device):
            return cls(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())

    def new_cache(self, dtype: torch.dtype | None = None, **sizes: Any) -> hl.PagedKVCache:
        return hl.PagedKVCache(
            layers=len(self._layers),
            kv_heads=self.network.config.num_key_value_heads,
            head_dim=self.network.model.layers[0].self_attn.head_dim,
            dtype=dtype or self.dtype,
            device=self.device,
            **sizes,
        )

    def new_rope(self, positions: int) -> hl.Rope:
        """With transformers' scaled frequencies, and its fp32 angles."""
        rotary = type(self.network.model.rotary_emb)(self.network.config)  # a cast of the model rounds its own
        angles = torch.arange(positions, device=self.device)[:, None] * rotary.inv_freq.to(self.device)
        return hl.Rope(angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling)

    def __call__(
        self, tokens: Tensor, cache: hl.PagedKVCache, seq_lens: Tensor, block_table: Tensor, rope: hl.Rope
    ) -> Tensor:
        """Store the keys and values of `tokens`, the last [B, S] of `seq_lens`, and return [B, vocabulary] logits."""
        batch, length = tokens.shape
        x = torch.nn.functional.embedding(tokens.flatten(), self._embeddings)
        for layer, k_cache, v_cache in zip(self._layers, cache.k, cache.v, strict=True):
            tensors: Any = (*layer.project(x, batch), k_cache, v_cache, seq_lens, block_table)
            options: Any = {"norm": layer.qk_norm, "rope": rope, "window": layer.window}
            if layer is self._layers[0]:
                self.backends.add(hl.explain(hl.attention_step, *tensors, **options).backend)
            layer.finish(x, hl.attention_step(*tensors, **options))
        return self._head(self._norm(x[length - 1 :: length]))
