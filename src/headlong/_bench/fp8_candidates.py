"""Inputs in FP8, and each implementation that takes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import CANDIDATES, OURS, QUANTIZE, Backend, Bound, Unavailable, explain_on
from headlong._bench.problems import Inputs, Problem

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

Per = Literal["head", "tensor"]


class Fp8Inputs(NamedTuple):
    original: Inputs
    tensors: Sequence[Any]  # q, k and v as `Quantized`, whose scales are tensors

    def dequantized(self) -> Inputs:
        q, k, v = (x.dequantize() for x in self.tensors)
        return Inputs(q, k, v, self.original.offsets)


def quantize(inputs: Inputs, dtype: torch.dtype = E4M3, per: Per | None = "head", shared: bool = True) -> Fp8Inputs:
    """`per=None` is scale 1. If `shared`, the query heads of a KV head have one scale, as FlashAttention-3 needs."""

    def one(x: Tensor) -> headlong.Quantized:
        if per is None:
            return headlong.Quantized(x.to(dtype), torch.ones((), device=x.device))
        group = x.shape[-2] // inputs.k.shape[-2] if shared and per == "head" else 1
        with headlong.use_backend("torch"):  # the inputs must not depend on a candidate
            found: Any = headlong.quantize(x.reshape(*x.shape[:-2], -1, group * x.shape[-1]), dtype, per=per)
        scale = found.scale.repeat_interleave(group, 0) if group > 1 else found.scale
        return headlong.Quantized(found.data.view(x.shape), scale)

    return Fp8Inputs(inputs, [one(x) for x in inputs[:3]])


def _headlong(backend: Backend, problem: Problem, inputs: Fp8Inputs, **options: Any) -> Bound:
    q, k, v = inputs.tensors
    bound = CANDIDATES[backend](problem, Inputs(q, k, v, inputs.original.offsets), **options)
    return bound._replace(precision=q.data.dtype)


def _quantizing(backend: Backend, problem: Problem, inputs: Fp8Inputs) -> Bound:
    """From the original inputs, which gives what `quantize(..., shared=False)` does."""
    bound, originals = _headlong(backend, problem, inputs), inputs.original[:3]
    attend: Any = bound.call
    note = explain_on(backend, partial(headlong.quantize, originals[0]))
    return bound._replace(
        call=lambda: attend.func(*map(headlong.quantize, originals), *attend.args[3:], **attend.keywords),
        note=f"{bound.note}\n{note}",
    )


def _flash_attention(problem: Problem, inputs: Fp8Inputs, out_dtype: torch.dtype | None = None) -> Bound:
    """Its output is always bf16."""
    q, k, v = (x.data for x in inputs.tensors)
    if q.dtype != E4M3:
        raise Unavailable("it takes only E4M3")
    descales = {  # each [B, Hkv]
        f"{name}_descale": x.scale.expand(x.data.shape[-2], 1).reshape(problem.kv_heads, -1)[:, 0]
        for name, x in zip("qkv", inputs.tensors, strict=True)
    }
    descales = {name: scale.repeat(len(problem.lengths), 1) for name, scale in descales.items()}
    return CANDIDATES["fa3"](problem, Inputs(q, k, v, inputs.original.offsets), **descales)._replace(precision=E4M3)


FP8_CANDIDATES: dict[str, Callable[..., Bound]] = {
    **{backend: partial(_headlong, backend) for backend in OURS},
    **{backend + QUANTIZE: partial(_quantizing, backend) for backend in OURS},
    "fa3": _flash_attention,
}
