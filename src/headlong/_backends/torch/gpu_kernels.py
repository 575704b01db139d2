"""PyTorch's FlashAttention-2, and the calls that it serves faster than Triton. docs/benchmarks.md has the figures.

In fp16 it rounds P with no scale, and so loses the small weights behind a sink. In fp32 the memory-efficient kernel is
outside the bound on errors, and no kernel can draw Headlong's dropout. The packed kernels need the longest length,
which only the device knows, and trust the offsets. cuDNN compiles for each new length.
"""

from contextvars import ContextVar
from operator import mul

import torch
from torch import Tensor
from torch.backends import cuda

from headlong._backends import targets
from headlong._backends.torch.outputs import adopt
from headlong._core import torch_compat
from headlong._core.calls import BackwardCall, Gradients
from headlong._core.spec import Spec

# Of a pass. Below this, the checks of the results and the host's time cost more than the kernel saves.
FEWEST_FLOPS = 2**36
_SHORTEST = 128  # a tile's rows
_LONGEST = 2**19  # of a sum that tensor cores take with one accumulator
MOST_IN_GRID = 65535  # sequences, or heads
SMALL_SHARED_MEMORY = (86, 87, 89, 120, 121)  # compute capabilities
_MOST_ELEMENTS = 2**31 - 1

SWITCHED_OFF = "this PyTorch lacks it for this GPU, or has it switched off"

# True inside a kernel's operator, which an integration may have overridden with a call of Headlong.
in_kernel = ContextVar("in_kernel", default=False)


def decline_sizes(batch: int, heads: int, dim: int, value_dim: int) -> str | None:
    """These limits, the next and `is_enabled` are the kernel's own, and also hold for the SDPA drop-in."""
    if value_dim != dim or dim % 8 or not 0 < dim <= 256:
        return "it needs one head dim that is a multiple of 8 up to 256"
    if not (0 < batch <= MOST_IN_GRID and 0 < heads <= MOST_IN_GRID):
        return f"it takes from 1 to {MOST_IN_GRID} sequences and heads"
    return None


def decline_shared_memory(capability: int, dim: int, dropout_p: float = 0.0) -> str | None:
    if capability in SMALL_SHARED_MEMORY and dim > 192 and (dim <= 224 or dropout_p):
        return f"on sm_{capability} its backward pass lacks the shared memory for this head dim"
    return None


def is_enabled(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0) -> bool:
    """Ask PyTorch of `[B, H, S, D]` tensors. It knows its build, its GPUs, and what `sdpa_kernel` has switched off."""
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout_p, False, True)))


def decline(call: Spec, backward: bool = False) -> str | None:
    q, k, v = call.q, call.k, call.v
    if used := [name for name, uses in call.features().items() if uses and name != "windows"]:
        return f"it does not serve {' or '.join(used)}"
    if any(x is not None for x in call.sequences.index_tensors().values()) or call.batch_invariant:
        return "it does not serve key_start, key_end, a tensor q_offset or batch_invariant"
    if q.dtype != torch.bfloat16 or call.out_dtype != q.dtype or call.score.scale <= 0:
        return "it needs bf16 inputs and outputs, and a positive scale"
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    if (reason := decline_sizes(batch, heads, dim, v.shape[3])) is not None:
        return reason
    if not all(map(_is_aligned, (q, k, v))):
        return "it needs aligned rows"
    if max(queries, keys) > _LONGEST:
        return f"it keeps its accuracy to {_LONGEST} tokens"
    if max(max(map(mul, x.shape, x.stride())) for x in (q, k, v)) > _MOST_ELEMENTS:
        return "it may count elements in 32 bits"
    left, right = _window(call)
    if (left, right) != (-1, -1) and (queries > keys or _offset(call) != keys - queries or 0 <= left < keys - queries):
        return "it needs the last query on the last key, a key for each query, and a query for each key"
    if min(queries, keys) < _SHORTEST or _flops(call, backward) < FEWEST_FLOPS:
        return "it is no faster for a call this small"
    if targets.assumed.get() is not None:
        return None
    q, k, v = (x.detach().transpose(1, 2) for x in (q, k, v))
    return None if is_enabled(q, k, v) else SWITCHED_OFF


def decline_backward(call: BackwardCall, capability: int) -> str | None:
    forward = call.forward._replace(batch_invariant=False, max_of=None, out_dtype=call.grad_dtype)
    if (reason := decline(forward, backward=True)) is not None:
        return reason
    if call.dlse is not None or call.deterministic:
        return "it takes no gradient of the LSE, and sums dq in no fixed order"
    if call.out.dtype != forward.q.dtype or not (_is_aligned(call.out) and _is_aligned(call.dout)):
        return "it needs out and dout in q's dtype, with aligned rows"
    return decline_shared_memory(capability, forward.q.shape[3])


def forward(call: Spec, out: Tensor, lse: Tensor | None) -> Tensor:
    """Fill the outputs, and return the kernel's LSE whether or not it is wanted."""
    (q, k, v), (left, right) = (call.q, call.k, call.v), _window(call)
    options = {"scale": call.score.scale, "window_size_left": left, "window_size_right": right}
    sizes = q.shape[1], k.shape[1]
    own_out, own_lse, *_ = _run("_flash_attention_forward", q, k, v, None, None, *sizes, 0.0, False, False, **options)
    adopt(out, own_out)
    if lse is not None:
        adopt(lse, own_lse)
    return own_lse


def backward(call: BackwardCall, gradients: Gradients) -> None:
    (q, k, v), (left, right) = (call.forward.q, call.forward.k, call.forward.v), _window(call.forward)
    tensors, sizes = (call.dout, q, k, v, call.out, call.lse.contiguous()), (q.shape[1], k.shape[1])
    options = {"scale": call.forward.score.scale, "window_size_left": left, "window_size_right": right}
    results = _run("_flash_attention_backward", *tensors, None, None, *sizes, 0.0, False, None, None, **options)
    for gradient, result in zip(gradients[:3], results, strict=True):
        adopt(gradient, result)
    gradients.delta.zero_()  # which only sinks need


def _run(name: str, *arguments: object, **keywords: object) -> tuple[Tensor, ...]:
    token = in_kernel.set(True)
    try:
        with torch_compat.autocast_disabled(torch.device("cuda")):
            return tuple(torch_compat.gpu_attention(name)(*arguments, **keywords))
    finally:
        in_kernel.reset(token)


def _offset(call: Spec) -> int:
    return call.k.shape[1] - call.q.shape[1] if call.sequences.q_offset is None else call.sequences.q_offset


def _window(call: Spec) -> tuple[int, int]:
    """Return the sides, with -1 for one that hides no key."""
    (left, right), first = call.mask[:2], _offset(call)
    return left if first + call.q.shape[1] - 1 > left else -1, right if first + right < call.k.shape[1] - 1 else -1


def _flops(call: Spec, backward: bool) -> int:
    """Estimate a pass's work. Triton's forward pass keeps up for longer with grouped heads, so one of each counts."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _), (left, right) = call.q.shape, call.k.shape, _window(call)
    seen = keys if right < 0 else min(keys - queries // 2 + right, keys)
    seen = seen if min(left, right) < 0 else min(left + right + 1, seen)
    return (10 * heads if backward else 4 * kv_heads) * batch * queries * seen * dim


def _is_aligned(tensor: Tensor) -> bool:
    *others, last = tensor.stride()
    address = tensor.storage_offset() * 2 if tensor.is_meta else tensor.data_ptr()
    return bool(last == 1 and address % 16 == 0 and all(stride % 8 == 0 and stride > 0 for stride in others))
