"""Which calls the drop-in leaves to PyTorch's kernels: FlashAttention-2, or else the memory-efficient one.

Off Hopper a call would go to Triton, which there has the same MMA instructions as those two, and is slower:
docs/benchmarks.md has the figures. `_backends/hand_off.py` takes only calls for which it can keep Headlong's
guarantees, at a cost. This drop-in's callers had PyTorch's results before, so they keep those, and lose no time.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention  # before a program can put Headlong's in its place

from headlong._core.checks import PLAIN_TYPES
from headlong._ops import internal
from headlong._ops.internal import gpu_kernels

# Compute capabilities. A GPU of another maker has 0.
HOPPER = 90
BEFORE_AMPERE = range(1, 80)  # with neither Triton nor FlashAttention-2
_MMA_SYNC = (80, *gpu_kernels.SMALL_SHARED_MEMORY)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@torch.compiler.assume_constant_result
def _capability(device: torch.device) -> int:
    return internal.capability(device)


@torch.compiler.assume_constant_result
def _tf32() -> bool:
    return bool(cuda.matmul.fp32_precision == "tf32")


def other_gpu(query: object, heeds_use_backend: bool = True) -> int | None:
    """Return the capability of the query's GPU, unless that is Hopper or `use_backend` has chosen for the call."""
    if not isinstance(query, Tensor) or not query.is_cuda or (found := _capability(query.device)) == HOPPER:
        return None
    return None if heeds_use_backend and internal.forced_backend() is not None else found


def decline(capability: int, q: Any, k: Any, v: Any, dropout_p: Any, scale: Any) -> str | None:
    """Say why PyTorch's kernel cannot serve `[B, H, S, D]` tensors, is slower, or would differ in more than rounding.

    The arguments are yet to be checked. A bad one is declined, so that Headlong names it.
    """
    if any(type(x) not in PLAIN_TYPES or x.is_nested or x.dim() != 4 or x.device != q.device for x in (q, k, v)):
        return "it takes plain tensors of four dimensions"
    if q.dtype not in _DTYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        return "it takes one of fp16, bf16 and fp32"
    (batch, heads, queries, dim), (kv_batch, kv_heads, keys, key_dim) = q.shape, k.shape
    if k.shape != v.shape or kv_batch != batch:
        return "it needs one batch size, and values with the keys' length, heads and head dim"
    if (reason := gpu_kernels.decline_sizes(batch, heads, dim, key_dim)) is not None:
        return reason
    if not (queries and keys and kv_heads) or heads % kv_heads:
        return "it needs queries, keys, and heads in whole groups"
    if not (_is_aligned(q) and _is_aligned(k) and _is_aligned(v)):
        return "it needs rows that are contiguous and 16-byte aligned"
    if not (isinstance(dropout_p, (int, float)) and not isinstance(dropout_p, bool) and 0 <= dropout_p < 1):
        return "it needs a dropout_p below 1"
    if scale is not None and not (type(scale) in (int, float) and 0 < scale < math.inf):
        return "it needs a positive scale"
    if q.dtype == torch.float32 or capability in BEFORE_AMPERE:
        if heads != kv_heads:
            return "its memory-efficient kernel has no grouped heads"
        if capability >= 80 and _tf32():
            return "it does not follow the setting for TF32, which is faster"
        return "in fp32 it is slower up to a head dim of 64" if dim <= 64 and capability in _MMA_SYNC else None
    return gpu_kernels.decline_shared_memory(capability, dim, dropout_p)


def _is_aligned(tensor: Tensor) -> bool:
    batch, head, token, column = tensor.stride()
    offset = 0 if torch.compiler.is_compiling() else tensor.storage_offset()  # which cannot be traced
    return column == 1 and not (batch % 8 or head % 8 or token % 8 or offset % 8)


def is_usable(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, causal: bool) -> bool:
    """Ask PyTorch whether either kernel would run."""
    if gpu_kernels.is_enabled(q, k, v, dropout_p):
        return True
    if q.shape[1] != k.shape[1] or (causal and q.shape[2] != k.shape[2]):
        return False
    return bool(cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, dropout_p, False, False)))


def attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, causal: bool, scale: float | None) -> Tensor:
    """Run a call that is not declined. A causal mask is square, or in 16 bits bottom-right with more keys."""
    if causal and q.shape[2] != k.shape[2]:
        out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, True, scale=scale)[0]
        return out
    # PyTorch may prefer cuDNN, as it does on Blackwell.
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210, since `bool` of a symbol does not trace
    return scaled_dot_product_attention(q, k, v, None, dropout_p, causal, scale=scale, enable_gqa=grouped)
