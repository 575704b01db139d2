"""FlashAttention-3's attention with no cache, on `attention` and `varlen_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core import checks
from headlong._core.limits import FP8_DTYPES
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.arguments import Descales, scaled
from headlong.integrations._flash.modes import forward_only


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    *,
    descales: Descales,
    chunk: int,
    return_lse: bool,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """Return the output, or `(out, lse)`. The queries and the keys are each packed if they have offsets."""
    batch = _count_sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    descales, chunk = arguments.check_descales(descales, (q, k, v), batch), arguments.chunk_size(chunk)
    if qv is not None:  # q·k + qv·v is one longer dot product, whose length also sets the default scale
        arguments.check_qv(qv, q, v)
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    if batch == 0:
        seqused_q, chunk = None, 0
    options = {**options, "return_lse": return_lse}

    def run() -> tuple[Tensor, Tensor | None]:
        if cu_seqlens_q is None and cu_seqlens_k is None and seqused_q is None and not chunk:
            q_descale, k_descale, v_descale = descales
            inputs = scaled(q, q_descale), scaled(k, k_descale), scaled(v, v_descale)
            result = headlong.attention(*inputs, key_end=seqused_k, **options)
            return result if return_lse else (result, None)
        packed = [tokens.flatten(0, -3) for tokens in (q, k, v)]
        offsets = _offsets(q, cu_seqlens_q), _offsets(k, cu_seqlens_k)
        return packing.unflatten(*_attend_packed(packed, *offsets, seqused_q, seqused_k, descales, chunk, options), q)

    out, lse = forward_only("attention in FP8", (q, k, v), run) if k.dtype in FP8_DTYPES else run()
    return (out, lse) if return_lse else out


def differentiate(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: dict[str, Any],
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv of `attend`, from its output and LSE or from those over more keys."""
    batch = _count_sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    arguments.check_lse(lse, q)
    if cu_seqlens_q is None and cu_seqlens_k is None and seqused_q is None:
        return headlong.attention_backward(dout, q, k, v, out, lse, key_end=seqused_k, **options)

    cu_seqlens_q, cu_seqlens_k = _offsets(q, cu_seqlens_q), _offsets(k, cu_seqlens_k)
    options = {**options, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "key_end": seqused_k}
    of_queries, lse = [tokens.flatten(0, -3) for tokens in (dout, q, out)], lse.movedim(-2, 0).flatten(1)
    if seqused_q is not None and batch > 0:
        options["q_offset"] = (cu_seqlens_k.diff() if seqused_k is None else seqused_k) - seqused_q
        # The unused rows may hold anything. With no dout, and P at most 1, they add nothing to dk and dv.
        unused = _unused_queries(cu_seqlens_q, seqused_q, lse.shape[1])
        of_queries = [tokens.masked_fill(unused[:, None, None], 0) for tokens in of_queries]
        lse = lse.masked_fill(unused, 0)
    packed_dout, packed_q, packed_out = of_queries
    gradients = headlong.attention_backward(
        packed_dout, packed_q, k.flatten(0, -3), v.flatten(0, -3), packed_out, lse, **options
    )
    return tuple(gradient.view(tokens.shape) for gradient, tokens in zip(gradients, (q, k, v), strict=True))


def _count_sequences(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
) -> int:
    batch = arguments.count_sequences("q", q, "cu_seqlens_q", cu_seqlens_q)
    for name, tokens in (("k", k), ("v", v)):
        if (count := arguments.count_sequences(name, tokens, "cu_seqlens_k", cu_seqlens_k)) != batch:
            raise ValueError(f"{name} has {count} sequences and q has {batch}; they must have the same number")
    for name, used in (("seqused_q", seqused_q), ("seqused_k", seqused_k)):
        if used is not None:
            checks.check_per_sequence(name, used, batch, q.device)
    return batch


def _offsets(tokens: Tensor, given: Tensor | None) -> Tensor:
    return packing.even_offsets(tokens) if given is None else given


def _unused_queries(cu_seqlens_q: Tensor, seqused_q: Tensor, count: int) -> Tensor:
    sequences, index = packing.locate(cu_seqlens_q, count)
    return index >= seqused_q[sequences]


def _attend_packed(
    tensors: list[Tensor],
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    descales: Descales,
    chunk: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    q, k, v = tensors
    unused = rows = None
    if seqused_q is not None:
        unused = _unused_queries(cu_seqlens_q, seqused_q, q.shape[0])
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            q = q.masked_fill(unused[:, None, None], 0)  # a NaN there would reach dk and dv

    ranges = {"key_end": seqused_k}
    if seqused_q is not None or chunk:
        queries = cu_seqlens_q.diff() if seqused_q is None else seqused_q
        keys = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        if chunk:
            chunks = packing.split_into_chunks(cu_seqlens_q, queries, keys, q.shape[0], chunk)
            # Packed keys leave no gaps, so a sequence's first chunk also owns the keys before it.
            rows, base = chunks.sequences, chunks.key_start.masked_fill(chunks.is_first, 0)
            cu_seqlens_q, cu_seqlens_k = chunks.cu_seqlens_q, torch.cat([cu_seqlens_k[rows] + base, cu_seqlens_k[-1:]])
            ranges = {
                "q_offset": chunks.q_offset - base,
                "key_start": chunks.key_start - base,
                "key_end": chunks.key_end - base,
            }
        else:
            ranges["q_offset"] = keys - queries

    q_descale, k_descale, v_descale = descales
    inputs = scaled(q, q_descale, rows), scaled(k, k_descale, rows), scaled(v, v_descale, rows)
    result = headlong.varlen_attention(*inputs, cu_seqlens_q, cu_seqlens_k, **{**options, **ranges})
    out, lse = result if options["return_lse"] else (result, None)
    if unused is None:
        return out, lse
    return out.masked_fill(unused[:, None, None], 0), None if lse is None else lse.masked_fill(unused, -math.inf)
