"""The way from a backward pass, public or autograd's, to a back end."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._backends.torch.mask import Visibility
from headlong._core.calls import BackwardCall, Gradients
from headlong._core.flattening import leaves
from headlong._ops import dtypes, launch_cache
from headlong._ops.library import define_backward_op, needs_dispatcher
from headlong._ops.templates import Template
from headlong._ops.values import check_values


def cast_for_backward(
    dtype: torch.dtype, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, cast: dtypes.Cast = dtypes.cast
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the four in the dtypes that a `BackwardCall` has for queries of `dtype`."""
    if out.dtype != dtype:
        out = cast(out, lse.dtype)
    if dout.dtype != dtype:
        dout = cast(dout, dtype)
    if dlse is not None and dlse.dtype != lse.dtype:
        dlse = cast(dlse, lse.dtype)
    return out, lse, dout, dlse


def differentiate(
    forward: Sequence[Any], results: Sequence[Any], wants_dbias: bool, whole_rows: bool, wanted_captured: int = 0
) -> Gradients:
    """Take a flattened `Spec`, and `out`, `lse`, `dout` and `dlse`. Building the records would only cost host time."""
    values = _flattened(forward, results, wants_dbias, whole_rows, wanted_captured)
    dq, dk, dv, dbias, delta, dcaptured = _before_op(values)
    return Gradients(dq, dk, dv, dbias if wants_dbias else None, delta, dcaptured if wanted_captured else None)


def of_qkv(saved: Sequence[Tensor], dout: Tensor, dlse: Tensor | None, template: Template) -> Sequence[Any]:
    """Likewise from `out`, `lse` and a template's tensors, which make a shorter signature. It begins with dq, dk, dv.

    Only a call that needs no cast is repeated.
    """
    arguments = *saved, dout, dlse, template, torch.are_deterministic_algorithms_enabled()
    return launch_cache.execute(arguments, _template_in_full, _SAVED_KV)  # type: ignore[no-any-return]


def _template_in_full(arguments: Sequence[Any], plain: bool) -> Sequence[Any]:
    out, lse, *tensors, dout, dlse, template, _ = arguments
    return _in_full(_flattened(template.filled(tensors), (out, lse, dout, dlse), False, True, 0), plain)


def _flattened(forward: Sequence[Any], results: Sequence[Any], *wishes: int) -> list[Any]:
    """Return a flattened `BackwardCall`, and then the setting that joins its signature."""
    dtype = forward[0].dtype
    return [*forward, *cast_for_backward(dtype, *results), dtype, *wishes, torch.are_deterministic_algorithms_enabled()]


def run(call: BackwardCall) -> tuple[Any, ...]:
    backend = select("backward", call)
    check_values(call.forward)
    gradients = call.new_outputs()
    if call.has_pairs:
        return *gradients, backend.run(call, gradients)
    _fill_without_scores(call, gradients)
    return *gradients, None


def _fill_without_scores(call: BackwardCall, gradients: Gradients) -> None:
    """No query meets a key. But a bad sequence still gets NaN, and a sink still needs delta."""
    for gradient in (*gradients[:4], gradients.dcaptured):
        if gradient is not None:
            gradient.zero_()
    dots = (call.dout.to(call.lse.dtype) * call.out).sum(-1).mT
    gradients.delta.copy_(dots if call.dlse is None else dots - call.dlse)
    visibility = Visibility(call.forward)
    if call.forward.batch and gradients.dq.numel() and not visibility.uniform:
        bad = visibility.spans.bad[..., None, None]
        gradients.dq.masked_fill_(bad[0] if call.forward.packed else bad, math.nan)


def through_op(values: Sequence[Any]) -> Any:
    """Take a flattened `BackwardCall`, and give the op's results if anything watches the call, or else None."""
    return backward_op(*values) if needs_dispatcher(values, gradients=values[_DOUT : _DOUT + 2]) else None


def _dispatch(values: Sequence[Any]) -> Any:
    return through_op(values[:-1])


_SAVED_KV = launch_cache.Accesses(shared=(3, 4), operands=6)
_DOUT = list(leaves(BackwardCall)).index("dout")  # and then dlse
_cached = launch_cache.for_op(BackwardCall, run)
_before_op = launch_cache.for_op(BackwardCall, run, dispatch=_dispatch)
_in_full = launch_cache.in_full_of(BackwardCall, run, _dispatch)


def _run_or_repeat(values: Any) -> Any:
    return _cached([*values, torch.are_deterministic_algorithms_enabled()])


_FOR_FP8 = ("forward.scales.",)
backward_op = define_backward_op(
    "attention_backward", BackwardCall, _run_or_repeat, 6, "headlong's attention", _FOR_FP8
)
