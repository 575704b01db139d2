"""What a model's own source says about the arguments that its layers pass on. Each takes the name of that module."""

import functools
import inspect
import sys

import torch
from transformers import PreTrainedModel

_HONOURED = frozenset({
    "scaling", "dropout", "softcap", "s_aux", "position_bias", "is_causal", "sliding_window", "position_ids",
    "cu_seq_lens_q", "cu_seq_lens_k",
})  # fmt: skip
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices")


@torch.compiler.assume_constant_result
def refused_keywords(module_name: str) -> tuple[str, ...]:
    return _refused_keywords(module_name)


@torch.compiler.assume_constant_result
def ignores_flags(module_name: str) -> bool:
    return _ignores_flags(module_name)


@functools.cache
def _refused_keywords(module_name: str) -> tuple[str, ...]:
    """Models pass on every keyword that they get, and most mean nothing to attention. Those that do are the ones
    that the model's own eager attention names, so any of them that is new to us is refused and not dropped.
    """
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    named = list(inspect.signature(eager).parameters)[5:] if eager is not None else []
    return (*_REFUSED, *(name for name in named if name not in _HONOURED))


@functools.cache
def _ignores_flags(module_name: str) -> bool:
    """transformers' eager attention never reads `is_causal`, so in a model that offers no other it may be wrong."""
    if not module_name.startswith("transformers.models."):
        return False
    models = [
        value
        for value in vars(sys.modules[module_name]).values()
        if inspect.isclass(value) and issubclass(value, PreTrainedModel) and value.__module__ == module_name
    ]
    offers = ("_supports_sdpa", "_supports_flash_attn", "_supports_attention_backend")
    return bool(models) and not any(getattr(model, name, True) for model in models for name in offers)
