"""`attention_backward`, and the way from a backward pass, public or autograd's, to a back end."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._backends.torch.visibility import Visibility
from headlong._core.backward_calls import BackwardCall, Gradients
from headlong._core.calls import AttentionCall, lse_dtype
from headlong._core.limits import FLOAT_DTYPES, FP8_DTYPES
from headlong._ops import checks, options, scales
from headlong._ops.describe import describe_attention
from headlong._ops.library import define_backward_op, is_batched, needs_dispatcher, schema_parameters
from headlong._ops.shortcuts import execute
from headlong._ops.values import check_values


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    grad_dtype: torch.dtype | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = False,
    window: options.Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    q_offset: int | Tensor | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `attention`, or with `cu_seqlens_q` of `varlen_attention`. Autograd records nothing.

    `out` and `lse` may span more keys than `k`, as after `merge_states`. Then `dk` and `dv` are those keys' whole
    gradients, and `dq` is their share of a sum. The keywords not listed here must be those of the forward call.

    Args:
        dout: The gradient of `out`, in its shape.
        q: As in the forward call, and likewise `k` and `v`.
        out: The forward call's output.
        lse: Its LSE, which carries the effect of any `sinks`. A row that saw no key has `-inf` or `+inf`.
        dlse: The gradient of `lse`, if it has one.
        grad_dtype: The inputs' dtype by default; `torch.float32` gives partial results fit for summing.
        dropout_p: Must be 0. Only autograd knows which weights a forward call dropped.

    Returns:
        `(dq, dk, dv)`, contiguous.
    """
    arguments = {
        "dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse, "dlse": dlse, "grad_dtype": grad_dtype,
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "causal": causal, "window": window, "scale": scale,
        "softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes, "mask": mask, "bias": bias,
        "dropout_p": dropout_p, "q_offset": q_offset, "key_start": key_start, "key_end": key_end,
        "deterministic": deterministic,
    }  # fmt: skip
    with torch.no_grad():
        call = describe_backward(arguments)
        dq, dk, dv, _, _ = differentiate(call)
        if grad_dtype is None or grad_dtype == call.grad_dtype:
            return dq, dk, dv
        return dq.to(grad_dtype), dk.to(grad_dtype), dv.to(grad_dtype)


def describe_backward(arguments: Mapping[str, Any], cast: options.Cast = options.cast) -> BackwardCall:
    """Check the arguments, given by name, and cast those that the back ends take in another dtype."""
    of_forward = {**arguments, "batch_invariant": False, "out_dtype": None, "out_scale": None, "return_lse": True}
    for name in "qkv":
        if (dtype := scales.check_data(name, arguments[name]).dtype) in FP8_DTYPES:
            raise TypeError(f"{name} has dtype {dtype}; FP8 is for inference, so dequantize it to take gradients")
    packed = arguments["cu_seqlens_q"] is not None
    for name in ("mask", "bias") if packed else ("cu_seqlens_k",):
        if arguments[name] is not None:
            raise ValueError(f"{name} is given; {'with' if packed else 'without'} cu_seqlens_q it must be None")
    if not packed:
        del of_forward["cu_seqlens_q"]
    forward = describe_attention(of_forward, cast)
    if forward.dropout_p > 0:
        raise ValueError(
            f"dropout_p is {forward.dropout_p}; it must be 0, since only autograd knows which weights were dropped"
        )

    q, dout, out, lse, dlse = forward.q, arguments["dout"], arguments["out"], arguments["lse"], arguments["dlse"]
    *batch, length, heads, _ = q.shape
    for name, value in (("dout", dout), ("out", out)):
        checks.check_tensor(name, value, FLOAT_DTYPES, q.device)
        checks.check_shape(name, value, "q's, with the head dim of v", (*batch, length, heads, forward.v.shape[-1]))
    layout = "[heads, tokens]" if packed else "[batch, heads, length]"
    checks.check_tensor("lse", lse, (lse_dtype(q.dtype),), q.device)
    checks.check_shape("lse", lse, layout, (*batch, heads, length))
    if dlse is not None:
        checks.check_tensor("dlse", dlse, FLOAT_DTYPES, q.device)
        checks.check_shape("dlse", dlse, layout, (*batch, heads, length))
    grad_dtype = q.dtype
    if arguments["grad_dtype"] is not None:
        grad_dtype = options.out_dtype(arguments["grad_dtype"], q.dtype, "grad_dtype")
    return backward_of(forward, out, lse, dout, dlse, working_dtype(grad_dtype, q.dtype), False, False, cast)


def working_dtype(wanted: torch.dtype, inputs: torch.dtype) -> torch.dtype:
    """The dtype in which a backward pass reads an output or writes a gradient: the inputs', or that of sums."""
    return wanted if wanted == inputs else lse_dtype(inputs)


def backward_of(
    forward: AttentionCall,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grad_dtype: torch.dtype,
    wants_dbias: bool,
    whole_rows: bool = True,
    cast: options.Cast = options.cast,
) -> BackwardCall:
    dtype = forward.q.dtype
    if out.dtype != dtype:
        out = cast(out, lse.dtype)
    if dout.dtype != dtype:
        dout = cast(dout, dtype)
    if dlse is not None and dlse.dtype != lse.dtype:
        dlse = cast(dlse, lse.dtype)
    deterministic = forward.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return BackwardCall(forward, out, lse, dout, dlse, grad_dtype, wants_dbias, whole_rows, deterministic)


def differentiate(call: BackwardCall) -> Gradients:
    tensors = (*call.forward.tensors(), call.out, call.lse, call.dout, call.dlse)
    if not (needs_dispatcher(tensors) or is_batched(call.dout) or is_batched(call.dlse)):
        return _run_or_repeat(call)
    dq, dk, dv, dbias, row_dots = _op(*call.forward, *call[1:-1])
    return Gradients(dq, dk, dv, dbias if call.wants_dbias else None, row_dots)


def _run_or_repeat(call: BackwardCall) -> Gradients:
    return Gradients(*execute({"q": call.forward.q, "forward": call.forward[1:], "backward": call[1:]}, _in_full))


def _in_full(fields: Mapping[str, Any]) -> tuple[Any, ...]:
    forward = AttentionCall(fields["q"], *fields["forward"])
    call = BackwardCall(forward, *fields["backward"])
    checks.check_all_allocated(forward._asdict() | call._asdict())
    _, backend, _ = select("backward", call)
    check_values(forward)
    gradients = call.new_outputs()
    if call.has_pairs:
        return *gradients, backend.run(call, gradients)
    _fill_without_scores(call, gradients)
    return *gradients, None


def _fill_without_scores(call: BackwardCall, gradients: Gradients) -> None:
    """No query meets a key. But a bad sequence still gets NaN, and a sink still needs the row dots."""
    for gradient in gradients[:4]:
        if gradient is not None:
            gradient.zero_()
    dots = (call.dout.to(call.lse.dtype) * call.out).sum(-1).mT
    gradients.row_dots.copy_(dots if call.dlse is None else dots - call.dlse)
    visibility = Visibility(call.forward)
    if call.forward.batch and gradients.dq.numel() and not visibility.uniform:
        bad = visibility.spans.bad[..., None, None]
        gradients.dq.masked_fill_(bad[0] if call.forward.packed else bad, math.nan)


# The op takes the forward call's fields, then the others but `deterministic`, which it works out as it runs.


def _described(values: tuple[Any, ...]) -> BackwardCall:
    count = len(AttentionCall._fields)
    return backward_of(AttentionCall(*values[:count]), *values[count:])


_op = define_backward_op(
    "attention_backward",
    f"({schema_parameters(AttentionCall)}, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    "ScalarType grad_dtype, bool wants_dbias, bool whole_rows=True) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *values: _run_or_repeat(_described(values)),
    lambda *values: _described(values).new_outputs(),
    subject="headlong's attention",
)
