"""From Headlong's LSE to FlashAttention-2's, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong.integrations._conventions import empty_rows_to_inf, on_host
from headlong.integrations._flash import packing


class Rows(NamedTuple):
    """A call's queries, and how many keys each sequence has."""

    q: Tensor
    cu_seqlens_q: Tensor | None
    keys: int | Tensor | None  # read only under ALiBi
    max_seqlen_k: int


def to_flash(lse: Tensor, rows: Rows, options: dict[str, Any]) -> Tensor:
    shift = _alibi_shift(lse, rows, options)
    return empty_rows_to_inf(lse if shift is None else lse + shift)


def from_flash(lse: Tensor, rows: Rows, options: dict[str, Any]) -> Tensor:
    shift = _alibi_shift(lse, rows, options)
    return lse if shift is None else lse - shift


def packed_rows(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_k: int,
    options: dict[str, Any],
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Rows:
    keys = None
    if options["alibi_slopes"] is not None:
        keys = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        keys = keys if leftpad_k is None else keys - leftpad_k
    return Rows(q, cu_seqlens_q, keys, max_seqlen_k)


def _alibi_shift(lse: Tensor, rows: Rows, options: dict[str, Any]) -> Tensor | None:
    """FlashAttention-2's causal kernel adds `slope * j` to a score, which is `slope * position` more than ALiBi."""
    slopes, (left, right) = options["alibi_slopes"], options["window"] or (None, None)
    if slopes is None or not (options["causal"] or right == 0):
        return None
    if left is not None and left < on_host("max_seqlen_k", rows.max_seqlen_k):  # its kernel for windows does not
        return None
    q, offsets = rows.q, rows.cu_seqlens_q
    queries = torch.full(q.shape[:1], q.shape[1], device=q.device) if offsets is None else offsets.diff()
    if queries.shape[0] == 0 or rows.keys is None:
        return None
    sequences, index, _ = packing.locate_tokens(q, offsets)
    positions = (rows.keys - queries)[sequences] + index
    by_token: Tensor = slopes.detach().to(lse.dtype).expand(queries.shape[0], -1)[sequences]
    return torch.mul(by_token, positions[..., None]).mT
