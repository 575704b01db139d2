"""The way from a forward call to a back end, and what autograd records of it.

A compiler, mode or subclass sees an op with a derivative. A plain eager call takes an `autograd.Function` around the
back end instead, which costs the host far less. Both save the same tensors and have the same backward pass.
"""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._core import torch_compat
from headlong._core.flattening import flatten, leaves
from headlong._core.flex import Captured
from headlong._core.limits import FP8_DTYPES
from headlong._core.spec import Spec
from headlong._ops import dtypes, launch_cache
from headlong._ops.backward import differentiate, of_qkv
from headlong._ops.library import define_op, needs_dispatcher, with_gradients
from headlong._ops.seeds import draw_seed
from headlong._ops.templates import Template, shared_template, split
from headlong._ops.values import check_values

# Places among the op's arguments.
*_DIFFERENTIABLE, _SEED, _OUT_DTYPE, _RETURN_LSE, _MAX_OF = map(
    list(leaves(Spec)).index,
    ("q", "kv.k", "kv.v", "score.bias", "score.sinks", "score.dropout_seed", "out_dtype", "return_lse", "max_of"),
)
_SCORE_MOD = list(leaves(Spec)).index("score.score_mod")
_CAPTURED = [place for place, name in enumerate(leaves(Spec)) if name.startswith("captured.")]
_differentiable_of, _captured_of = itemgetter(*_DIFFERENTIABLE), itemgetter(*_CAPTURED)


def attend(call: Spec) -> tuple[Any, ...]:
    """Return those of `Spec.new_outputs`, and what the launch cache may keep of the call."""
    inputs: tuple[Tensor | None, ...] = call.q, call.kv.k, call.kv.v, call.score.bias, call.score.sinks
    if call.score.score_mod is not None:
        inputs = *inputs, *call.captured
    trains = torch.is_grad_enabled() and (
        call.q.requires_grad or any(x is not None and x.requires_grad for x in inputs)
    )
    # `torch.jit.trace` requires the same graph with gradients and without.
    if not trains or (not torch.compiler.is_compiling() and torch_compat.is_jit_tracing()):
        call = with_seed(call)
        return (*through_op(values), None) if needs_dispatcher(values := flatten(call)) else run(call)
    _ready_for_training(values := flatten(call))
    if needs_dispatcher(values, False):
        values[_SEED] = with_seed(call).score.dropout_seed
        return *_in_dtype(call.out_dtype, through_op(values)), None
    tensors, places, others = split(values)
    recorded = _Recorded(call, places, others)
    return *recorded.run(tensors, _Attention.apply), launch_cache.Checked(tensors, recorded.run)


def _in_dtype(dtype: torch.dtype, outputs: Sequence[Any]) -> Any:
    return outputs if outputs[0].dtype == dtype else (outputs[0].to(dtype), *outputs[1:])


def through_op(values: Sequence[Any]) -> Any:
    """The maxima have an op of their own, so that other calls allocate no third output."""
    return (forward_op if values[_MAX_OF] is None else _with_max_op)(*values)


def with_seed(call: Spec) -> Spec:
    if call.score.dropout_p == 0 or call.score.dropout_seed is not None:
        return call
    return call._replace(score=call.score._replace(dropout_seed=draw_seed(call.device)))


def _ready_for_training(values: list[Any]) -> None:
    """The backward pass needs the LSE, and an output that is no coarser than the inputs."""
    values[_RETURN_LSE], values[_OUT_DTYPE] = True, dtypes.working_dtype(values[_OUT_DTYPE], values[0].dtype)


def run(call: Spec, out: Tensor | None = None) -> tuple[Any, ...]:
    backend = select("paged" if call.kv.paged else "forward", call)
    check_values(call)
    if out is not None and backend.backend == "torch" and not (out.is_cuda or call.kv.paged):
        out = None  # a fused CPU kernel's result may replace the memory of an output
    outputs = call.new_outputs(out)
    if outputs[0].numel():
        return *outputs, backend.run(call, *outputs)
    if call.max_of is not None:
        outputs[2].fill_(-math.inf)
    return *outputs, None


_run_or_repeat, _in_full = launch_cache.for_op(Spec, run), launch_cache.in_full_of(Spec, run)
_TEMPLATE_KV = launch_cache.Accesses(shared=(1, 2))


def _template_in_full(arguments: Sequence[Any], plain: bool) -> Sequence[Any]:
    return _in_full(arguments[-1].filled(arguments[:-1]), plain)


def save(context: Any, values: Sequence[Any], out: Tensor, lse: Tensor | None) -> None:
    tensors, places, others = split(values)
    _save(context, Template(places, *others), tensors, out, lse)


def _save(
    context: Any, template: Template, tensors: Sequence[Tensor], out: Tensor, lse: Tensor | None, *largest: Tensor
) -> None:
    """Every tensor goes through autograd, so that it notices changes to them, and checkpointing can drop them."""
    context.set_materialize_grads(False)
    context.template = template
    context.save_for_backward(out, lse, *tensors)
    if largest:
        context.mark_non_differentiable(*largest)


def saved(context: Any) -> tuple[list[Any], Tensor, Tensor]:
    """Return the values, the output and the LSE that `save` was given."""
    out, lse, *tensors = context.saved_tensors
    return context.template.filled(tensors), out, lse


def _gradients(
    context: Any, dout: Tensor | None, dlse: Tensor | None, wants_dbias: bool, wants_dsinks: bool, *wanted: bool
) -> tuple[Tensor | None, ...]:
    """Return the gradients of q, k, v, bias and sinks, and of as many captured tensors as `wanted` has flags for."""
    values, out, lse = saved(context)
    values[_MAX_OF] = None  # which the backward pass need not know of
    q, k, _, bias, sinks = _differentiable_of(values)
    if k.dtype in FP8_DTYPES or out.dtype in FP8_DTYPES:  # in a graph that was traced for inference
        raise NotImplementedError("attention that reads or writes FP8 has no gradients")
    if not values[_RETURN_LSE] or out.dtype != dtypes.working_dtype(out.dtype, q.dtype):
        # A graph that was traced for inference is being trained.
        dlse = dlse if values[_RETURN_LSE] else None
        _ready_for_training(values)
        out, lse = forward_op(*values)
    if dout is None:
        dout = torch.zeros_like(out, dtype=q.dtype)
    # For a bias that all of a row's keys share, a sum over them would cancel and leave only the rounding of `out`.
    row_bias = bias if wants_dbias and bias is not None and (bias.dim() == 0 or bias.shape[-1] == 1) else None
    bits = sum(flag << number for number, flag in enumerate(wanted)) if wanted else 0
    results = out, lse, dout, dlse
    dq, dk, dv, dbias, delta, flat = differentiate(values, results, wants_dbias and row_bias is None, True, bits)
    dsinks = None
    if sinks is not None and wants_dsinks:
        dsinks = of_sinks(sinks, lse, delta).sum(1 if q.dim() == 3 else (0, 2)).to(sinks.dtype)
    if row_bias is not None:
        # The gradients of a row's scores, its sink among them, add up to dlse.
        rows = torch.zeros_like(lse) if dlse is None else dlse.masked_fill(lse == -math.inf, 0)
        if sinks is not None:
            rows = rows - of_sinks(sinks, lse, delta)
        dbias = rows[..., None].sum_to_size(row_bias.shape).to(row_bias.dtype)
    dcaptured: list[Tensor | None] = [None] * len(wanted)
    if flat is not None:
        captured = Captured(*_captured_of(values))
        for number, span in captured.spans(bits).items():
            dcaptured[number] = flat[span].view_as(tensor := values[_CAPTURED[number]]).to(tensor.dtype)
    return dq, dk, dv, dbias, dsinks, *dcaptured


def of_sinks(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """Return each row's share of its sink's gradient. A sink is a key whose value is 0."""
    weights = (sinks.to(lse.dtype)[:, None] - lse).clamp(max=0).exp()
    return (weights * -delta).masked_fill(lse == -math.inf, 0)


def gradient_of_sinks(sinks: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Return it for `[B, S, H, Dv]` results, where no kernel has given delta. Padding's `dout` may hold anything."""
    delta = (dout.to(lse.dtype) * out).masked_fill(out == 0, 0).sum(-1).mT
    return of_sinks(sinks, lse, delta).sum((0, 2)).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    """Its `inputs` are q, k and v alone, or all that `_gradients` differentiates."""

    @staticmethod
    def forward(context: Any, call: tuple["_Recorded", Sequence[Tensor]], *inputs: Tensor | None) -> Any:
        recorded, tensors = call
        outputs = recorded.launch(tensors)
        _save(context, recorded.template, tensors, *outputs)
        return outputs

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dlse: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if wanted := context.needs_input_grad[4:]:
            return None, *_gradients(context, dout, dlse, *wanted)
        if dout is None:
            return None, *_gradients(context, dout, dlse, False, False)[:3]
        return None, *of_qkv(context.saved_tensors, dout, dlse, context.template)[:3]


_bare_apply = torch_compat.bare_apply(_Attention)  # a repeat's tensors have addresses, so none is a wrapper


class _Recorded:
    """The eager calls of one signature that autograd records. It holds no tensor."""

    def __init__(self, call: Spec, places: tuple[int, ...], others: list[Any]) -> None:
        score = call.score
        self._dtype, self._draws = call.out_dtype, score.dropout_p > 0 and score.dropout_seed is None
        self.template = shared_template((*places, _SEED) if self._draws else places, *others)
        # Whether the backward pass has only dq, dk and dv to give, and nothing to cast.
        extras = score.bias, score.sinks, score.score_mod, call.max_of
        self._simple = others[_OUT_DTYPE] is call.q.dtype and all(extra is None for extra in extras)
        self._entries: list[launch_cache.Entry] = []  # that of the launches, once it is known

    def run(self, tensors: Sequence[Tensor], apply: Callable[..., Any] = _bare_apply) -> Any:
        if self._draws:
            tensors = *tensors, draw_seed(tensors[0].device)
        inputs = tensors[:3]
        if not self._simple:
            values = self.template.filled(tensors)
            inputs = _differentiable_of(values) + (() if values[_SCORE_MOD] is None else _captured_of(values))
        return _in_dtype(self._dtype, apply((self, tensors), *inputs))

    def launch(self, tensors: Sequence[Tensor]) -> Any:
        for entry in self._entries:
            if outputs := entry(tensors, list(map(Tensor.data_ptr, tensors)), 0, 0):
                return outputs
        return launch_cache.execute((*tensors, self.template), _template_in_full, _TEMPLATE_KV, found=self._entries)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # A selective checkpoint may keep the output but draw the seed again, from a generator that has skipped the draws of
    # other kept ops. So the seed is held where no checkpoint replaces it.
    held = None if inputs[_SEED] is None or torch_compat.in_transform() else inputs[_SEED]
    tensors, places, others = split(inputs if held is None else (*inputs[:_SEED], None, *inputs[_SEED + 1 :]))
    others[_SEED] = held
    _save(ctx, Template(places, *others), tensors, *output)


def _backward_of_op(context: Any, dout: Tensor | None, dlse: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    wanted, places = context.needs_input_grad, (*_DIFFERENTIABLE, *_CAPTURED)
    gradients = _gradients(context, dout, dlse, *(wanted[place] for place in places[3:]))
    return tuple(map(dict(zip(places, gradients, strict=True)).get, range(len(wanted))))


forward_op = with_gradients(define_op("attention", Spec, _run_or_repeat), _save_for_op, _backward_of_op)
_with_max_op = with_gradients(define_op("attention_with_max", Spec, _run_or_repeat, 3), _save_for_op, _backward_of_op)
paged_op = define_op("paged_attention", Spec, _run_or_repeat)
