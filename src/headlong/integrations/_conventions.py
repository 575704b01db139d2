"""The conventions of FlashAttention-2's operators, which PyTorch's flash attention shares."""

import math
from typing import Any

import torch
from torch import Tensor

from headlong import paged_attention
from headlong._core import checks
from headlong._core.limits import INDEX_DTYPES


def on_host(name: str, value: Any) -> Any:
    """Read a tensor as a number or a list, since PyTorch's operators take a tensor wherever they want a number."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, and it is read as a plain number; detach it")
    return value.item() if value.numel() == 1 else value.tolist()


def empty_rows_to_inf(lse: Tensor) -> Tensor:
    """Turn an empty row's LSE from `-inf` to `+inf`. The backward pass and `merge_states` take either."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def attend_key_ranges(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor,
    leftpad_k: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, with no gradient, over ranges of packed keys that may overlap or be in any order.

    With `seqused_k`, FlashAttention-2 reads `cu_seqlens_k` only as each sequence's first key. xformers relies on that
    for its masks with gaps, in which sequences may share a prefix. Here every sequence reads all the keys as one page.
    """
    checks.check_tensor("cu_seqlens_k", cu_seqlens_k, INDEX_DTYPES, q.device)
    checks.check_shape("cu_seqlens_k", cu_seqlens_k, "that of cu_seqlens_q", cu_seqlens_q.shape)
    starts = cu_seqlens_k[:-1]
    for name, values in (("seqused_k", seqused_k), ("leftpad_k", leftpad_k)):
        if values is not None:
            checks.check_per_sequence(name, values, starts.shape[0], q.device)
    out, lse = paged_attention(
        q, k[None], v[None], starts + seqused_k, starts.new_zeros(starts.shape[0], 1), cu_seqlens_q=cu_seqlens_q,
        key_start=starts if leftpad_k is None else starts + leftpad_k, return_lse=True, **options,
    )  # fmt: skip
    return out, lse
