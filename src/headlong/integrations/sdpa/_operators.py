"""Kernels for the ATen operators behind PyTorch's flash attention. They run below autograd, which calls the backward.

Their parameters are those of ATen's schemas, and their results have the shapes and strides of ATen's meta functions.
A causal mask here is bottom-right, as in FlashAttention-2; PyTorch sends a top-left one only where the two agree.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headlong import attention, attention_backward, paged_attention, varlen_attention
from headlong._core import torch_compat
from headlong._ops import internal
from headlong.integrations._conventions import attend_key_ranges, empty_rows_to_inf
from headlong.integrations.sdpa import _pytorch_kernels
from headlong.integrations.sdpa._function import heads_can_be_sequences

# ATen's backward operator is not told of these, so its gradients would be those of another function.
_NO_GRADIENTS = ("seqused_k", "alibi_slopes", "block_table")


class Override:
    """Headlong's kernels stand in for PyTorch's on one kind of device, until `remove`."""

    def __init__(self, dispatch_key: str) -> None:
        self._library = torch.library.Library("aten", "IMPL", dispatch_key)
        has_own = dispatch_key == "CUDA" and torch.backends.cuda.is_flash_attention_available()
        for name, kernel in _KERNELS.items():
            if hasattr(torch.ops.aten, name):  # the in-place forward is not in every version
                ours = _as_aten_kernel(kernel)
                if chooses := has_own and kernel is not forward_in_place:
                    ours = _unless_slower(ours, kernel, torch.library.get_kernel(f"aten::{name}", dispatch_key))
                self._library.impl(name, torch.compiler.disable(ours), with_keyset=chooses)

    def remove(self) -> None:
        torch_compat.remove_kernels(self._library)


def _unless_slower(ours: Callable[..., Any], kernel: Callable[..., Any], theirs: Any) -> Any:
    """On a GPU other than Hopper, pass PyTorch's own kernel the calls that it serves alike, and those of Headlong.

    With dropout both passes must choose alike, so the choice then follows only what both are told.
    """
    names = list(inspect.signature(kernel).parameters)
    query, heads_first = names.index("query"), kernel in (forward_heads_first, backward_heads_first)

    def serves_alike(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        given = dict(zip(names, arguments, strict=False)) | keywords
        tensors, dropout_p = (given["query"], given["key"], given["value"]), given.get("dropout_p", 0.0)
        if (capability := _pytorch_kernels.other_gpu(tensors[0], heeds_use_backend=not dropout_p)) is None:
            return False
        # It refuses some values of these, and makes no promise of batch invariance.
        if any(given.get(name) is not None for name in _NO_GRADIENTS) or (given.get("num_splits") and not dropout_p):
            return False
        if (offsets := given.get("cum_seq_q")) is not None and offsets.numel() > internal.gpu_kernels.MOST_IN_GRID:
            return False
        q, k, v = tensors if heads_first else ((x if x.dim() == 4 else x[None]).transpose(1, 2) for x in tensors)
        declined = _pytorch_kernels.decline(capability, q, k, v, dropout_p, given.get("scale"))
        return declined is None and q.element_size() == 2 and capability not in _pytorch_kernels.BEFORE_AMPERE

    def run(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        off_hopper = _pytorch_kernels.other_gpu(arguments[query], heeds_use_backend=False) is not None
        if internal.gpu_kernels.in_kernel.get() or (off_hopper and serves_alike(arguments, keywords)):
            return theirs.call_boxed(keys, *arguments, **keywords)
        return ours(*arguments, **keywords)

    return run


def _as_aten_kernel(kernel: Callable[..., Any]) -> Any:
    """Keep autograd and autocast out of a kernel, as they are kept out of one written in C++."""

    @functools.wraps(kernel)
    def run(*arguments: Any, **keywords: Any) -> Any:
        for name in _NO_GRADIENTS:
            given = keywords.get(name) is not None
            if given and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments[:3]):
                raise ValueError(f"{name} is given, and this operator has no gradients with it; use torch.no_grad()")
        with torch.no_grad(), torch_compat.autocast_disabled(arguments[0].device):
            return kernel(*arguments, **keywords)

    return run


def _options(is_causal: bool, scale: float | None, left: int | None, right: int | None) -> dict[str, Any]:
    window = tuple(None if side is None or side < 0 else side for side in (left, right))
    return {"causal": is_causal, "scale": scale, "window": window}


def _offsets(cum_seq_q: Tensor | None, cum_seq_k: Tensor | None) -> dict[str, Any]:
    if (cum_seq_q is None) != (cum_seq_k is None):
        raise ValueError("one of cum_seq_q and cum_seq_k is None; without a block_table, pass both or neither")
    return {} if cum_seq_q is None else {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k}


def _may_have_empty_rows(query: Tensor, key: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None) -> bool:
    """A query with a key at its own position sees that key, whatever the window."""
    return query.shape[1] > key.shape[1] if cum_seq_q is None else cum_seq_q is not cum_seq_k


def _refuse_dropout_recompute(dropout_p: float) -> None:
    """Under a memory budget, `torch.compile` may run this operator again without restoring the generator.

    A kernel has no say in that, and cannot tell it from a checkpoint's recomputation, which does restore it.
    """
    if (budget := torch_compat.partitioner_config().activation_memory_budget) < 1 and torch_compat.in_backward():
        raise ValueError(
            f"dropout_p is {dropout_p}, and attention is being recomputed under an activation_memory_budget of "
            f"{budget}, where PyTorch may use another dropout mask than in the forward pass; "
            "set the budget to 1, or call headlong.integrations.sdpa.scaled_dot_product_attention"
        )


def _laid_out_like(result: Tensor, model: Tensor) -> Tensor:
    """Return `result` with the strides of `empty_like(model)`, on which compiled code relies."""
    if result.shape != model.shape or result.stride() == model.stride():
        return result
    wanted = torch.empty_like(model)
    if all(size == 1 or a == b for size, a, b in zip(model.shape, result.stride(), wanted.stride(), strict=True)):
        return result
    return wanted.copy_(result)


def _as_sequences(*tensors: Tensor) -> list[Tensor]:
    """Reshape from `[B, S, H, D]` to `[B * H, S, 1, D]`."""
    return [tensor.transpose(1, 2).flatten(0, 1).unsqueeze(2) for tensor in tensors]


def _as_heads(tensor: Tensor, batch: int, heads: int) -> Tensor:
    return torch.unflatten(tensor.squeeze(2), 0, (batch, heads)).transpose(1, 2)


def _folds(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.dim() == 4 and heads_can_be_sequences(*(tensor.transpose(1, 2) for tensor in (query, key, value)))


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """Attend over `[B, S, H, D]`, or with `cum_seq_q` over `[T, H, D]`."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is True; headlong never materialises P, so it must be False")
    options = _options(is_causal, scale, window_size_left, window_size_right)
    options |= {"alibi_slopes": alibi_slopes, "batch_invariant": num_splits == 1}
    offsets = {} if block_table is not None else _offsets(cum_seq_q, cum_seq_k)
    rng_state = query.new_empty(2, dtype=torch.uint64)
    if block_table is not None:
        if dropout_p != 0:
            raise ValueError(f"dropout_p is {dropout_p}; with a block_table it must be 0")
        if seqused_k is None:
            raise ValueError("seqused_k is None; with a block_table it must give each sequence's number of keys")
        out, lse = paged_attention(
            query, key, value, seqused_k, block_table, cu_seqlens_q=cum_seq_q,
            max_seqlen_q=None if cum_seq_q is None else max_q, return_lse=True, **options,
        )  # fmt: skip
    elif dropout_p != 0:
        _refuse_dropout_recompute(dropout_p)
        rng_state.view(torch.int64).random_(2**62)  # on the device, so that each replay of a CUDA graph gets a new seed
        options |= offsets | {"key_end": seqused_k, "dropout_p": dropout_p}
        out, lse = internal.seeded_forward(query, key, value, options, rng_state)
    elif offsets and seqused_k is not None and num_splits != 1 and key.shape[0] > 0:
        # Not batch-invariant, since a sequence's place among all the keys decides its tiles.
        options["max_seqlen_q"] = max_q
        out, lse = attend_key_ranges(query, key, value, **offsets, seqused_k=seqused_k, leftpad_k=None, options=options)
    elif offsets:
        out, lse = varlen_attention(query, key, value, key_end=seqused_k, return_lse=True, **offsets, **options)
    elif seqused_k is None and alibi_slopes is None and _folds(query, key, value):
        batch, length, heads, _ = query.shape
        q, k, v = _as_sequences(query, key, value)
        out, lse = attention(q, k, v, return_lse=True, **options)
        out, lse = _as_heads(out, batch, heads), lse.view(batch, heads, length)
    else:
        out, lse = attention(query, key, value, key_end=seqused_k, return_lse=True, **options)
    if seqused_k is not None or _may_have_empty_rows(query, key, cum_seq_q, cum_seq_k):
        lse = empty_rows_to_inf(lse)
    return _laid_out_like(out, query), lse, rng_state, rng_state.new_empty(()), query.new_empty(0)


def forward_in_place(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    result, lse, *_ = forward(*arguments, **keywords)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"out is {out.dtype} {list(out.shape)} on {out.device}; "
            f"it must be {result.dtype} {list(result.shape)} on {result.device}"
        )
    out.copy_(result)
    return lse


def backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,  # not in every version
) -> tuple[Tensor | None, ...]:
    if grad_out is None:  # autograd's way to say zero
        return None, None, None
    options = _options(is_causal, scale, window_size_left, window_size_right)
    options |= _offsets(cum_seq_q, cum_seq_k) | {"dlse": grad_logsumexp}
    tensors = grad_out, query, key, value, out
    gradients: Any
    if dropout_p != 0:
        gradients = internal.seeded_backward(*tensors, logsumexp, options | {"dropout_p": dropout_p}, rng_state)
    elif grad_logsumexp is None and _folds(query, key, value):
        batch, length, heads, _ = query.shape
        dout, q, k, v, out = _as_sequences(*tensors)
        folded = attention_backward(dout, q, k, v, out, logsumexp.reshape(batch * heads, 1, length), **options)
        gradients = [_as_heads(gradient, batch, heads) for gradient in folded]
    else:
        gradients = attention_backward(*tensors, logsumexp, **options)
    return tuple(map(_laid_out_like, gradients, (query, key, value)))


def forward_heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Attend over `[B, H, S, D]`."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    lengths = q.shape[1], k.shape[1]
    out, lse, *rest = forward(q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return _laid_out_like(out.transpose(1, 2), query), lse, None, None, *lengths, *rest


def backward_heads_first(
    grad_out: Tensor | None, query: Tensor, key: Tensor, value: Tensor, out: Tensor, *rest: Any, **keywords: Any
) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return None, None, None
    tensors: Any = [tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out)]
    gradients: Any = backward(*tensors, *rest, **keywords)
    return tuple(_laid_out_like(gradients[place].transpose(1, 2), x) for place, x in enumerate((query, key, value)))


_KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": forward,
    "_flash_attention_forward_no_dropout_inplace": forward_in_place,
    "_flash_attention_backward": backward,
    "_scaled_dot_product_flash_attention": forward_heads_first,
    "_scaled_dot_product_flash_attention_backward": backward_heads_first,
}
