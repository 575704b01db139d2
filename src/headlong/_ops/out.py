"""A caller's `out`: its checks, and the way a result gets into it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headlong._core import checks
from headlong._core.spec import KV, NO_SCALES, Scales, Spec
from headlong._ops import collisions
from headlong._ops.overlap import overlap
from headlong._ops.traced_views import refuse_shared_input


def check_out(value: object, dtypes: Sequence[torch.dtype], q: Tensor, kv: KV, scales: Scales = NO_SCALES) -> Tensor:
    out = checks.check_tensor("out", value, dtypes, q.device)
    meaning = f"q's, with the head dim of {'v_cache' if kv.paged else 'v'}"
    checks.check_shape("out", out, meaning, (*q.shape[:-1], kv.v.shape[-1]))
    checks.check_writable("out", out)
    collisions.check_out(out, collisions.cache_parts(kv, scales))
    return out


def writes_directly(call: Spec, out: Tensor) -> bool:
    """Say whether a kernel can write to the caller's `out`, which is known not to overlap a cache."""
    return is_writable_beside(out, call.q, call.q_rope, *(() if call.kv.paged else (call.k, call.v)))


def is_writable_beside(out: Tensor, *inputs: Tensor | None) -> bool:
    """Say whether a kernel that reads `inputs` can write to `out`."""
    if not out.is_contiguous() or out.data_ptr() % 16:
        return False
    return not any(tensor is not None and overlap(out, tensor) for tensor in inputs)


def deliver(outcome: Sequence[Any], out: Tensor | None, kv: KV, scales: Scales = NO_SCALES) -> Sequence[Any]:
    """See that the caller's `out` is filled, and then put None in its place, so that a repeat allocates none."""
    if out is None:
        return outcome
    if (result := outcome[0]) is out:
        return None, *outcome[1:]
    if torch.compiler.is_compiling():
        _fill_op(out, result, list(collisions.cache_parts(kv, scales)), "out")
    else:
        out.copy_(result)
    return None, *outcome[1:-1], None


def fill(output: Tensor | None, result: Tensor, name: str = "out") -> Tensor:
    """Return the result: in a drop-in's own `output`, if it was given one."""
    if output is None:
        return result
    if not torch.compiler.is_compiling():
        return output.copy_(result)
    _fill_op(output, result, [], name)
    return output


def _fill_traced(out: Tensor, result: Tensor, cache_parts: list[Tensor], name: str) -> None:
    """Fill `out` as an op, since Dynamo cannot ask which tensors share memory. AOTAutograd traces through it."""
    refuse_shared_input(name, out)
    collisions.check_traced_out(out, cache_parts)
    out.copy_(result)


torch.library.define("headlong::_fill_out", "(Tensor(a!) out, Tensor result, Tensor[] cache_parts, str name) -> ()")
torch.library.impl("headlong::_fill_out", "CompositeImplicitAutograd", _fill_traced)
_fill_op = torch.ops.headlong._fill_out.default
