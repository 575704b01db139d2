"""The `fp8` suite: throughput of the forward pass in E4M3, with and without the cost of quantising."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._bench import bandwidth, forward
from headlong._bench.bandwidth import Per
from headlong._bench.candidates import CANDIDATES, OURS, QUANTIZE, Backend, Bound, Unavailable, explain_on, find
from headlong._bench.problems import Inputs, Problem
from headlong._bench.reference import Reference
from headlong._bench.results import BASE, Result, Results, Settings, Table
from headlong._bench.timing import REST_SECONDS, Burst, checked_burst, time_candidates

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_LONG = [((4096,) * 4, 32, 8, 128), ((16384,), 32, 8, 128), ((16384,), 16, 8, 256)]

# Each is the rows of the first table, and those that stay out of its means.
GPU_PROBLEMS = (
    [Problem(*shape, causal=causal) for causal in (True, False) for shape in _LONG],
    [
        Problem((4096,) * 4, 32, 8, 64),
        Problem((1024,) * 16, 32, 8, 128),
        *(problem for problem in forward.GPU_PROBLEMS if problem.packed),
    ],
)
CPU_PROBLEMS = (
    [Problem((512,), 8, 2, 64, causal=causal) for causal in (True, False)],
    [Problem((256, 100, 39, 39), 8, 2, 64)],
)


def tables(settings: Settings) -> list[Table]:
    long, others = GPU_PROBLEMS if settings.on_gpu else CPU_PROBLEMS
    unit, unit_size = settings.throughput_unit

    def table(name: str, title: str, problems: Sequence[Problem]) -> Table:
        rows = {f"fp8-{problem.name}": partial(_measure, problem, settings, unit_size) for problem in problems}
        return Table(name, title, unit, rows, ("cuda", "fa3") if settings.on_gpu else ("torch",))

    return [
        table("fp8", "Forward in E4M3", long),
        table("fp8-other", "Forward in E4M3, with small heads or short sequences", others),
        bandwidth.quantize_table(settings, long[0][1:4], ("cuda",) if settings.on_gpu else ("torch",)),
    ]


def _measure(problem: Problem, settings: Settings, unit_size: float, names: Sequence[str]) -> Results:
    inputs = problem.draw(settings.device, settings.dtype)
    quantized = cache(lambda shared: quantize(inputs, shared=shared))
    reference = cache(lambda shared: Reference(problem, quantized(shared).dequantized()))

    def prepare(name: str) -> tuple[Result, Burst]:
        if name.endswith(BASE):
            bound = CANDIDATES[name.removesuffix(BASE)](problem, inputs)
            return checked_burst(bound, Reference(problem, inputs), settings.device, REST_SECONDS)
        shared = not name.endswith(QUANTIZE)
        bound = find(FP8_CANDIDATES, name)(problem, quantized(shared))
        return checked_burst(bound, reference(shared), settings.device, REST_SECONDS)

    sides = [side for name in names for side in ((name, name + QUANTIZE, name + BASE) if name in OURS else (name,))]
    work = problem.operations() / unit_size
    return time_candidates(sides, prepare, settings.device, settings.rounds, lambda seconds: work / seconds)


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
    """Quantise the original inputs in the timed call, which gives what `quantize(..., shared=False)` does."""
    bound, originals = _headlong(backend, problem, inputs), inputs.original[:3]
    attend: Any = bound.call
    note = explain_on(backend, partial(headlong.quantize, originals[0]))
    return bound._replace(
        call=lambda: attend.func(*map(headlong.quantize, originals), *attend.args[3:], **attend.keywords),
        note=f"{bound.note}\n{note}",
    )


def _flash_attention(problem: Problem, inputs: Fp8Inputs, out_dtype: torch.dtype | None = None) -> Bound:
    """Bind FlashAttention-3, whose output is always bf16."""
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
