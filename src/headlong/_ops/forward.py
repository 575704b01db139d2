"""The way from a forward call to a back end, and what autograd records of it.

A compiler, mode or subclass sees an op with a derivative. A plain eager call takes an `autograd.Function` around the
back end instead, which costs the host far less. Both save the same tensors and have the same backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._core.calls import AttentionCall
from headlong._ops.backward import backward_of, differentiate, working_dtype
from headlong._ops.library import define_op, needs_dispatcher
from headlong._ops.scales import uses_fp8
from headlong._ops.seeds import draw_seed
from headlong._ops.shortcuts import Outcome, with_shortcuts
from headlong._ops.transforms import with_func_gradients
from headlong._ops.values import check_values

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def attend(call: AttentionCall) -> Outcome:
    if call.dropout_p > 0:
        call = call._replace(dropout_seed=draw_seed(call.device))
    inputs = call.q, call.k, call.v, call.bias, call.sinks
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    # `torch.jit.trace` requires the same graph with gradients and without.
    if not trains or (not torch.compiler.is_compiling() and torch._C._is_tracing()):
        return Outcome(*_op(*call)) if needs_dispatcher(call.tensors()) else _run(call)

    recorded = _for_training(call)
    if needs_dispatcher(call.tensors(), with_autograd=False):
        out, lse = _op(*recorded)
    else:
        out, lse = _Attention.apply(recorded, *inputs)
    return Outcome(out if out.dtype == call.out_dtype else out.to(call.out_dtype), lse)


def _for_training(call: AttentionCall) -> AttentionCall:
    """The backward pass needs the LSE, and an output that is no coarser than the inputs."""
    return call._replace(return_lse=True, out_dtype=working_dtype(call.out_dtype, call.q.dtype))


def _run(call: AttentionCall) -> Outcome:
    _, backend, _ = select("forward", call)
    check_values(call)
    out, lse = call.new_outputs()
    return Outcome(out, lse, backend.run(call, out, lse) if out.numel() else None)


_run_or_repeat = with_shortcuts(AttentionCall, _run)


def _save(context: Any, call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    """Every tensor goes through autograd, so that it notices changes to them, and checkpointing can drop them."""
    context.set_materialize_grads(False)
    context.places = [place for place, value in enumerate(call) if isinstance(value, Tensor)]
    context.fields = fields = list(call)
    context.save_for_backward(out, lse, *[fields[place] for place in context.places])
    for place in context.places:
        fields[place] = None


def _gradients(
    context: Any, dout: Tensor | None, dlse: Tensor | None, wants_dbias: bool, wants_dsinks: bool
) -> tuple[Tensor | None, ...]:
    """Those of `_DIFFERENTIABLE`."""
    out, lse, *tensors = context.saved_tensors
    fields = list(context.fields)
    for place, tensor in zip(context.places, tensors, strict=True):
        fields[place] = tensor
    call = AttentionCall(*fields)
    if uses_fp8(call):  # in a graph that was traced for inference
        raise NotImplementedError("attention that reads or writes FP8 has no gradients")
    if not call.return_lse or out.dtype != working_dtype(out.dtype, call.q.dtype):
        # A graph that was traced for inference is being trained.
        out, lse = _op(*_for_training(call))
        dlse = dlse if call.return_lse else None
    if dout is None:
        dout = torch.zeros_like(out, dtype=call.q.dtype)
    # For a bias that all of a row's keys share, a sum over them would cancel and leave only the rounding of `out`.
    bias = call.bias if wants_dbias else None
    row_bias = bias if bias is not None and (bias.dim() == 0 or bias.shape[-1] == 1) else None
    wants_dbias = wants_dbias and row_bias is None
    dq, dk, dv, dbias, row_dots = differentiate(backward_of(call, out, lse, dout, dlse, call.q.dtype, wants_dbias))
    dsinks = None
    if call.sinks is not None and wants_dsinks:
        dsinks = _of_sinks(call.sinks, lse, row_dots).sum(1 if call.packed else (0, 2)).to(call.sinks.dtype)
    if row_bias is not None:
        # The gradients of a row's scores, its sink among them, add up to dlse.
        rows = torch.zeros_like(lse) if dlse is None else dlse.masked_fill(lse == -math.inf, 0)
        if call.sinks is not None:
            rows = rows - _of_sinks(call.sinks, lse, row_dots)
        dbias = rows[..., None].sum_to_size(row_bias.shape).to(row_bias.dtype)
    return dq, dk, dv, dbias, dsinks


def _of_sinks(sinks: Tensor, lse: Tensor, row_dots: Tensor) -> Tensor:
    """Each row's share of its sink's gradient. A sink is a key whose value is 0."""
    weights = (sinks.to(lse.dtype)[:, None] - lse).clamp(max=0).exp()
    return (weights * -row_dots).masked_fill(lse == -math.inf, 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: AttentionCall, *inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        out, lse = _run_or_repeat(call)
        _save(context, call, out, lse)
        return out, lse

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(context, dout, dlse, *context.needs_input_grad[4:])


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = AttentionCall(*inputs)
    if call.dropout_seed is None or torch._C._are_functorch_transforms_active():
        _save(ctx, call, *output)
        return
    # A selective checkpoint may keep the output but draw the seed again, from a generator that has skipped the draws of
    # other kept ops. So the seed is held where no checkpoint replaces it.
    _save(ctx, call._replace(dropout_seed=None), *output)
    ctx.fields[AttentionCall._fields.index("dropout_seed")] = call.dropout_seed


def _backward_of_op(context: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = dict(zip(AttentionCall._fields, context.needs_input_grad, strict=True))
    gradients = _gradients(context, dout, dlse, wanted["bias"], wanted["sinks"])
    return tuple(map(dict(zip(_DIFFERENTIABLE, gradients, strict=True)).get, AttentionCall._fields))


_registered = define_op("attention", AttentionCall, _run_or_repeat)
torch.library.register_autograd(_registered, _backward_of_op, setup_context=_save_for_op)
_op = with_func_gradients(_registered, _save_for_op, _backward_of_op)
