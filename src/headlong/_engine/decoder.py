"""The model: from new tokens and a paged cache to the next token's logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import headlong as hl

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others' angles may change as a sequence grows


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
        self._layers = [Layer(*pair) for pair in zip(model.layers, _windows(network), strict=True)]
        self._norm, self._head = Norm(model.norm), Projection(network.lm_head)

    @classmethod
    def random(cls, config: Any, device: torch.device | str, dtype: torch.dtype) -> "Decoder":
        """Build a model of this transformers configuration, with random weights made on the device."""
        import transformers

        with torch.device(device):
            return cls(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())

    def new_cache(self, dtype: torch.dtype | None = None, **options: Any) -> hl.PagedKVCache:
        return hl.PagedKVCache(
            layers=len(self._layers),
            kv_heads=self.network.config.num_key_value_heads,
            head_dim=self.network.model.layers[0].self_attn.head_dim,
            dtype=dtype or self.dtype,
            device=self.device,
            **options,
        )

    def new_rope(self, positions: int) -> hl.Rope:
        """Build the tables from transformers' scaled frequencies, with its fp32 angles."""
        rotary = type(self.network.model.rotary_emb)(self.network.config)  # a cast of the model rounds its own
        angles = torch.arange(positions, device=self.device)[:, None] * rotary.inv_freq.to(self.device)
        return hl.Rope(angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling)

    def __call__(
        self, tokens: Tensor, cache: hl.PagedKVCache, seq_lens: Tensor, block_table: Tensor, rope: hl.Rope
    ) -> Tensor:
        """Store the keys and values of `tokens`, the last [B, S] of `seq_lens`, and return [B, vocabulary] logits."""
        length = tokens.shape[1]
        return self.logits(self.hidden_states(tokens, cache, seq_lens, block_table, rope)[length - 1 :: length])

    def hidden_states(
        self, tokens: Tensor, cache: hl.PagedKVCache, seq_lens: Tensor, block_table: Tensor, rope: hl.Rope
    ) -> Tensor:
        """Do likewise, but return the last layer's output for every token, [B * S, hidden]."""
        x = torch.nn.functional.embedding(tokens.flatten(), self._embeddings)
        for layer, k_cache, v_cache in zip(self._layers, cache.k, cache.v, strict=True):
            tensors: Any = (*layer.project(x, len(tokens)), k_cache, v_cache, seq_lens, block_table)
            options: Any = {"norm": layer.qk_norm, "rope": rope, "window": layer.window}
            if layer is self._layers[0]:
                self.backends.add(hl.explain(hl.attention_step, *tensors, **options).backend)
            layer.finish(x, hl.attention_step(*tensors, **options))
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(self._norm(hidden_states))


class Projection:
    """Linear layers that read the same input, as one GEMM."""

    def __init__(self, *parts: Any) -> None:
        self.weight = _join([part.weight for part in parts])
        self.bias = None if parts[0].bias is None else _join([part.bias for part in parts])

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """Accumulate into the residual in the GEMM's epilogue, which saves a launch."""
        residual.addmm_(x, self.weight.T)
        if self.bias is not None:
            residual.add_(self.bias)


def _join(parameters: list[Tensor]) -> Tensor:
    """The parameters become views of the result, so that the weights are held once and their model still runs."""
    if len(parameters) == 1:
        return parameters[0].detach()
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, view in zip(parameters, joined.split([len(one) for one in parameters]), strict=True):
        parameter.data = view
    return joined


class Norm:
    def __init__(self, source: Any) -> None:
        self.weight, self.eps = source.weight.detach(), source.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.shape, self.weight, self.eps)


class Layer:
    """One layer of the decoder: four GEMMs, one `attention_step` and four small kernels."""

    def __init__(self, source: Any, window: int | None) -> None:
        attention, mlp, config = source.self_attn, source.mlp, source.self_attn.config
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.window = window
        self.attention_norm, self.mlp_norm = Norm(source.input_layernorm), Norm(source.post_attention_layernorm)
        self.qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = Projection(attention.o_proj)
        self.gate_and_up, self.down = Projection(mlp.gate_proj, mlp.up_proj), Projection(mlp.down_proj)
        self.qk_norm = None
        if hasattr(attention, "q_norm"):
            weights = attention.q_norm.weight.detach(), attention.k_norm.weight.detach()
            self.qk_norm = hl.QKNorm(*weights, eps=config.rms_norm_eps)

    def project(self, x: Tensor, batch: int) -> list[Tensor]:
        """Map from [B * S, hidden] to q, k and v, which are [B, S, heads, D] slices of one buffer."""
        fused = self.qkv(self.attention_norm(x))
        return list(fused.view(batch, len(x) // batch, sum(self.heads), -1).split(self.heads, dim=2))

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Add the attention's output, [B, S, H, D], to `x`, and then the MLP's."""
        self.output.add_to(x, attended.view(len(x), -1))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=1)
        self.down.add_to(x, silu(gate).mul_(up))


def unsupported(network: Any) -> str | None:
    """Return a feature of this model that the engine lacks, or None."""
    config = network.config
    if config.model_type not in _ARCHITECTURES:
        return f"the {config.model_type} architecture"
    if getattr(config, "quantization_config", None) is not None:
        return "quantised weights"
    for name, module in network.named_modules():
        if name.endswith(("_proj", "lm_head")) and type(module) is not torch.nn.Linear:  # an adapter, say
            return f"a {type(module).__name__} as {name}"
    if config.hidden_act not in ("silu", "swish"):
        return f"the {config.hidden_act} activation"
    if (kind := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
        return f"{kind} RoPE scaling"
    if config.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0:
        return "a partial_rotary_factor"
    if not getattr(config, "is_causal", True):
        return "attention that is not causal"

    # transformers' cache follows these settings even in an architecture whose layers ignore them.
    sizes = _windows(network)
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds is None and sizes != [window] * len(sizes):
        return f"a sliding_window in {config.model_type}"
    if kinds is not None and kinds != ["full_attention" if size is None else "sliding_attention" for size in sizes]:
        return f"layer_types of {' and '.join(sorted(set(kinds)))} in {config.model_type}"
    return None


def _windows(network: Any) -> list[int | None]:
    """Return each layer's sliding window. Mistral has one for all layers, and in Qwen each layer knows its own."""
    shared = network.config.sliding_window if network.config.model_type == "mistral" else None
    return [getattr(layer.self_attn, "sliding_window", shared) for layer in network.model.layers]
