"""`merge_states`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, select
from headlong._core import checks
from headlong._core.calls import MergeCall
from headlong._core.limits import FLOAT_DTYPES, MAX_VALUE_DIM
from headlong._core.spec import Arguments
from headlong._ops import sharding
from headlong._ops.launch_cache import execute, for_op
from headlong._ops.library import define_op, needs_dispatcher, with_func_gradients
from headlong._ops.signatures import implemented_by


@implemented_by(lambda arguments: execute(arguments, _in_full))
def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys into attention over all of them.

    Give the sinks to exactly one part. A part whose LSE is `-inf` adds nothing, whatever its output holds. Nor does
    one whose LSE is `+inf`, which is FlashAttention-2's mark of a query that saw no key.

    Args:
        outs: The parts' outputs, each `[B, S, H, Dv]` or packed `[T, H, Dv]`. Their dtypes may differ.
        lses: The parts' LSEs, each `[B, H, S]` or packed `[H, T]`.

    Returns:
        `(out, lse)`, with `out` in a dtype that holds every part's.
    """


def _in_full(arguments: Arguments, plain: bool) -> tuple[Any, ...]:
    if not plain and isinstance(outs := arguments["outs"], (list, tuple)) and outs and checks.is_dtensor(outs[0]):
        return *sharding.merge_states(lambda local: execute(local, _in_full), arguments), None
    call = describe_merge(arguments)
    tensors = *call.outs, *call.lses
    return (*_flat_op(*tensors, call.backend), None) if not plain and needs_dispatcher(tensors) else _run(call)


def describe_merge(arguments: Arguments) -> MergeCall:
    outs, lses = arguments["outs"], arguments["lses"]
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise checks.wrong_type(name, parts, "a list or tuple of tensors, one a part")
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; both need the same number, at least 1")

    first = checks.check_tensor("outs[0]", outs[0], FLOAT_DTYPES)
    if first.dim() not in (3, 4) or not 1 <= first.shape[-1] <= MAX_VALUE_DIM:
        raise ValueError(
            f"outs[0] has shape {list(first.shape)}; it must be [batch, length, heads, head_dim] or "
            f"[tokens, heads, head_dim], with a head dim from 1 to {MAX_VALUE_DIM}"
        )
    *batch, length, heads, _ = first.shape
    lse_layout = "[batch, heads, length]" if batch else "[heads, tokens]"
    lse_dtype = checks.check_tensor("lses[0]", lses[0], (torch.float32, torch.float64)).dtype
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.check_tensor(f"outs[{index}]", out, FLOAT_DTYPES, first.device)
        checks.check_shape(f"outs[{index}]", out, "that of outs[0]", first.shape)
        checks.check_tensor(f"lses[{index}]", lse, (lse_dtype,), first.device)
        checks.check_shape(f"lses[{index}]", lse, lse_layout, (*batch, heads, length))
    return MergeCall(list(outs), list(lses), forced_backend())


def _run(call: MergeCall) -> tuple[Any, ...]:
    backend = select("merge", call)
    out, lse = call.new_outputs()
    return out, lse, backend.run(call, out, lse) if out.numel() else None


def _halves(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parts' outputs, and their LSEs."""
    return list(tensors[: len(tensors) // 2]), list(tensors[len(tensors) // 2 :])


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    outs, lses, _ = inputs
    ctx.save_for_backward(*outs, *lses)


def _backward(context: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
    """The merge is attention, with the parts for keys and their LSEs for scores."""
    outs, part_lses = _halves(context.saved_tensors)
    checks.check_all_allocated({"outs": outs, "lses": part_lses, "dout": dout, "dlse": dlse})
    lses = torch.stack(part_lses)
    dout = dout.to(torch.promote_types(dout.dtype, lses.dtype))
    # [parts, ..., length, heads, 1]. Empty parts are filled and not multiplied, since they may hold NaN.
    scores = lses.to(dout.dtype).mT[..., None]
    empty = scores.isinf()
    weights = scores.masked_fill(empty, -math.inf).masked_fill(empty.all(0), 0).softmax(0).masked_fill(empty, 0)
    dots = torch.stack(
        [(dout * out.masked_fill(empty[part], 0)).sum(-1, keepdim=True) for part, out in enumerate(outs)]
    )
    dscores = (weights * (dots - (weights * dots).sum(0) + dlse.mT[..., None])).masked_fill(empty, 0)
    douts = [(weights[part] * dout).masked_fill(empty[part], 0).to(out.dtype) for part, out in enumerate(outs)]
    return douts, list(dscores.squeeze(-1).mT.to(lses.dtype).unbind()), None


def _flat_backward(context: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    douts, dlses, _ = _backward(context, dout, dlse)
    return *douts, *dlses, None


_op = define_op("merge_states", MergeCall, for_op(MergeCall, _run))
torch.library.register_autograd(_op, _backward, setup_context=_save)

# An `autograd.Function` does not look inside lists, so this takes the outputs, the LSEs and the back end in one row.
_flat_op = with_func_gradients(
    lambda *values: _op(*_halves(values[:-1]), values[-1]),
    lambda context, inputs, output: context.save_for_backward(*inputs[:-1]),
    _flat_backward,
)
