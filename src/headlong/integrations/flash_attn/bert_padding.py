"""Between padded `[B, S, ...]` tensors and packed `[T, ...]` ones. Gradients flow through all of these."""

import importlib
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def __getattr__(name: str) -> Any:
    """OpenRLHF and verl import einops's functions from this module, where FlashAttention happens to have them."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` of `input`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows `indices` of `input`, and `input` itself."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that either `[B, S]` mask keeps. It waits for the device, since they decide a shape.

    Returns:
        The tokens, their indices among all `B * S`, the offsets, the longest length, and the number of tokens that
        `attention_mask` alone keeps in each sequence.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_pack(hidden_states, "attention_mask", kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return `unpad_input`'s first four results, for rows that hold several sequences end to end and then padding.

    Each row of the `[B, S]` mask lists the lengths of that row's sequences, and is otherwise 0.
    """
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, "attention_mask_in_length", kept, lengths[lengths != 0])


def _pack(tokens: Tensor, name: str, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != tokens.shape[:2]:
        raise ValueError(
            f"{name} has shape {list(kept.shape)}; it must have the batch size and length of hidden_states, "
            f"which is {list(tokens.shape)}"
        )
    indices, lengths = kept.flatten().nonzero()[:, 0], torch.nn.functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(tokens.flatten(0, 1), indices), indices, offsets, int(lengths.max())
