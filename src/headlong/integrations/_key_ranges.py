"""Packed queries over ranges of packed keys that may lie in any order and overlap.

With `seqused_k`, FlashAttention-2 reads `cu_seqlens_k` as no more than each sequence's first key. xformers relies on
that for its masks with gaps, in which sequences may share a prefix.
"""

from typing import Any

from torch import Tensor

from headlong import paged_attention
from headlong._core import checks
from headlong._core.limits import INDEX_DTYPES


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor,
    leftpad_k: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, with no gradient. All the keys are one page, which every sequence reads."""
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
