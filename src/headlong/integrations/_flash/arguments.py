"""Checks FlashAttention's arguments, output tensors included, and translates them to Headlong's."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from headlong import Quantized
from headlong._core import checks
from headlong._core.limits import (
    CACHE_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    MAX_FACTOR,
    MAX_LENGTH,
    lse_dtype,
)
from headlong._ops import internal
from headlong.integrations._conventions import on_host

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v

_GRADIENTS = ("dq", "dk", "dv")


def score_and_mask(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float
) -> dict[str, Any]:
    """Return the keywords that every attention function takes."""
    window_size, softmax_scale = on_host("window_size", window_size), on_host("softmax_scale", softmax_scale)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right), with -1 for no bound")
    left, right = (_integer("window_size's side", side) for side in window_size)
    if softmax_scale is not None:
        softmax_scale = checks.check_number("softmax_scale", softmax_scale, -MAX_FACTOR, MAX_FACTOR)
    softcap = checks.check_number("softcap", on_host("softcap", softcap), -MAX_FACTOR, MAX_FACTOR)
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right),
        "softcap": softcap if softcap > 0 else None,
    }


def chunk_size(attention_chunk: int) -> int:
    chunk = _integer("attention_chunk", attention_chunk)
    if chunk < 0:
        raise ValueError(f"attention_chunk is {chunk}; it must be positive, or 0 for no chunks")
    return min(chunk, MAX_LENGTH)


def is_batch_invariant(num_splits: int | None) -> bool:
    """Engines pass one KV split for bits that do not depend on the batch. Any other count only tunes the speed."""
    return bool(on_host("num_splits", num_splits) == 1)


def query_bound(max_seqlen_q: int | Tensor | None) -> int | None:
    """Drop a bound that would need a device sync. FlashAttention needs the bound, and Headlong does not."""
    return None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q


def _integer(name: str, value: object) -> int:
    return checks.check_integer(name, on_host(name, value), "an integer")


def count_sequences(name: str, tokens: object, offsets_name: str, offsets: Tensor | None) -> int:
    """Check tokens that are packed if they have offsets, and dense otherwise."""
    if offsets is None:
        return checks.check_rank(name, tokens, CACHE_DTYPES, "[batch, length, heads, head_dim]").shape[0]
    device = checks.check_rank(name, tokens, CACHE_DTYPES, f"[tokens, heads, head_dim] beside {offsets_name}").device
    if checks.check_tensor(offsets_name, offsets, INDEX_DTYPES, device).dim() != 1 or offsets.shape[0] < 1:
        raise ValueError(f"{offsets_name} has shape {list(offsets.shape)}; it must be [batch + 1]")
    return offsets.shape[0] - 1


def check_offsets(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    """Require both tensors of offsets, so that neither is assumed."""
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if not isinstance(offsets, Tensor):
            raise checks.wrong_type(name, offsets, "a tensor")


def check_stack(name: str, stack: Tensor, count: int, packed: bool = False) -> Tensor:
    """Check k and v, or q, k and v, stacked before the heads."""
    layout = f"[{'tokens' if packed else 'batch, length'}, {count}, heads, head_dim]"
    if checks.check_rank(name, stack, CACHE_DTYPES, layout).shape[-3] != count:
        raise ValueError(f"{name} has shape {list(stack.shape)}; it must be {layout}")
    return stack


def count_kv_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[int, int]:
    """Count q's heads and k's, where q, k and v lie side by side along the heads."""
    heads = checks.check_rank("qkv", qkv, CACHE_DTYPES, "[batch, length, q's heads + 2 * k's heads, head_dim]").shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; for a qkv of {list(qkv.shape)} it must leave an even number of heads "
            "for k and v"
        )
    return num_heads_q, (heads - num_heads_q) // 2


def check_descales(descales: Descales, tensors: Sequence[Tensor], batch: int) -> Descales:
    """As in FlashAttention-3, a descale belongs to FP8 data. Engines pass them beside 16-bit data too."""
    kept: list[Tensor | None] = []
    for name, descale, tensor in zip("qkv", descales, tensors, strict=True):
        if descale is not None and tensor.dtype in FP8_DTYPES:
            checks.check_tensor(f"{name}_descale", descale, (torch.float32,), tensor.device)
            checks.check_shape(f"{name}_descale", descale, "[batch, kv_heads]", (batch, tensors[1].shape[-2]))
            kept.append(descale)
        else:
            kept.append(None)
    return kept[0], kept[1], kept[2]


def scaled(data: Tensor, descale: Tensor | None, rows: Tensor | None = None) -> Tensor | Quantized:
    """`descale` is `[B, Hkv]`, even for q. `rows` picks each sequence's row of it."""
    if descale is None:
        return data
    descale = descale if rows is None else descale[rows]
    if data.shape[-2] != descale.shape[1]:
        descale = descale.repeat_interleave(data.shape[-2] // descale.shape[1], dim=1)
    return Quantized(data, descale[:, None, :, None])


def check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    if q.dtype in FP8_DTYPES or v.dtype in FP8_DTYPES:
        raise ValueError("qv is given beside FP8 tensors; it needs a q, k and v of 16 bits or more")
    checks.check_tensor("qv", qv, (q.dtype,), q.device)
    checks.check_shape("qv", qv, "q's, with the head dim of v", (*q.shape[:-1], v.shape[-1]))


def _check_output(name: str, output: Tensor | None, meaning: str, shape: tuple[int, ...], device: torch.device) -> None:
    if output is not None:
        checks.check_tensor(name, output, FLOAT_DTYPES, device)
        checks.check_shape(name, output, meaning, shape)
        checks.check_writable(name, output)


def check_out(out: Tensor | None, q: Tensor, v: Tensor) -> None:
    if out is not None:
        _check_output("out", out, "q's, with the head dim of v", (*q.shape[:-1], v.shape[-1]), q.device)


def check_lse(lse: Tensor, q: Tensor) -> None:
    checks.check_tensor("softmax_lse", lse, (lse_dtype(q.dtype),), q.device)
    checks.check_shape("softmax_lse", lse, "the forward pass's", (*q.shape[:-3], q.shape[-2], q.shape[-3]))


def check_gradients(outputs: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> None:
    """Check the caller's buffers for dq, dk and dv against q, k and v."""
    for name, output, tensor in zip("qkv", outputs, inputs, strict=True):
        _check_output(f"d{name}", output, f"that of {name}", tensor.shape, tensor.device)
    given = [(name, output) for name, output in zip(_GRADIENTS, outputs, strict=True) if output is not None]
    for (first, a), (second, b) in combinations(given, 2):
        placed = not torch.compiler.is_compiling() and internal.has_address(a) and internal.has_address(b)
        if internal.overlap(a, b) if placed else (a is b and a.numel()):
            raise ValueError(f"{second} lies where {first} does; each gradient must have its own memory")


def fill_gradients(outputs: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (internal.fill(*each) for each in zip(outputs, gradients, _GRADIENTS, strict=True))
    return dq, dk, dv
