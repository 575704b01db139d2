"""Which of transformers' models the engine computes rightly."""

from typing import Any

import torch

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others' angles may change as a sequence grows


def unsupported(network: Any) -> str | None:
    """A feature of this model that the engine lacks, or None."""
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
    sizes = windows(network)
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds is None and sizes != [window] * len(sizes):
        return f"a sliding_window in {config.model_type}"
    if kinds is not None and kinds != ["full_attention" if size is None else "sliding_attention" for size in sizes]:
        return f"layer_types of {' and '.join(sorted(set(kinds)))} in {config.model_type}"
    return None


def windows(network: Any) -> list[int | None]:
    """Each layer's sliding window. Mistral has one for all layers, and in Qwen each layer knows its own."""
    shared = network.config.sliding_window if network.config.model_type == "mistral" else None
    return [getattr(layer.self_attn, "sliding_window", shared) for layer in network.model.layers]
