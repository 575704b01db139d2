"""The `fp8-error` and `fp8-model` suites: the error of the forward pass in FP8, on made-up and on real inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

from headlong._bench import fp8
from headlong._bench.bandwidth import Per
from headlong._bench.candidates import CANDIDATES, OURS, Unavailable, find
from headlong._bench.fp8 import E4M3, E5M2, FP8_CANDIDATES, quantize
from headlong._bench.problems import FORMAT_NAMES, Inputs, Problem, size_name
from headlong._bench.reference import WholeError
from headlong._bench.results import BASE, Result, Results, Settings, Table
from headlong._bench.timing import recording_failure

GPU_LENGTHS, CPU_LENGTHS = (128, 1024, 8192, 32768, 131072), (128, 512)


class Method(NamedTuple):
    """How inputs go to FP8, and what an output is compared with."""

    dtype: torch.dtype = E4M3
    per: Per | None = "head"
    out_dtype: torch.dtype | None = None  # for the candidates that have a choice
    total: bool = False  # attention on the original inputs, and not on the dequantised ones


def _candidates(settings: Settings) -> tuple[str, ...]:
    return ("cuda", "fa3") if settings.on_gpu else ("torch",)


def tables(settings: Settings) -> list[Table]:
    lengths = GPU_LENGTHS if settings.on_gpu else CPU_LENGTHS
    shapes = [Problem((length,), 2, 1, 128, causal=False) for length in lengths]
    longest = [shapes[-1]._replace(head_dim=head_dim) for head_dim in (64, 256)]
    timed = [
        problem for problems in (fp8.GPU_PROBLEMS if settings.on_gpu else fp8.CPU_PROBLEMS) for problem in problems
    ]

    def table(kind: str, title: str, both: Sequence[Problem], only_e4m3: Sequence[Problem]) -> Table:
        rows = {
            f"{kind}-{problem.name}-{FORMAT_NAMES[dtype]}": partial(_drawn, kind, problem, dtype, settings)
            for dtype, problems in ((E4M3, [*both, *only_e4m3]), (E5M2, both))
            for problem in problems
        }
        return Table(f"fp8-{kind}", title, "%", rows, _candidates(settings), compare=False)

    return [
        table("ones", "Error of FP8 arithmetic in a mean of ones", shapes[-1:], longest),
        table("random", "Error of FP8 arithmetic on random inputs", shapes, [*longest, *timed]),
        table("shifted", "Error of FP8 arithmetic when v has mean 1", shapes, longest),
    ]


def _drawn(kind: str, problem: Problem, dtype: torch.dtype, settings: Settings, names: Sequence[str]) -> Results:
    inputs = problem.draw(settings.device, settings.dtype)
    if kind == "ones":
        inputs.q.zero_()
        inputs.v.zero_()
    if kind != "random":
        inputs.v.add_(1)
    return _errors([(problem, inputs)], Method(dtype, None if kind == "ones" else "head", torch.float32), names)


def _errors(cases: Iterable[tuple[Problem, Inputs]], method: Method, names: Sequence[str]) -> Results:
    """Each case gives one sample."""
    results = {name: Result("ok") for name in names}
    for problem, inputs in cases:
        quantized = quantize(inputs, method.dtype, method.per)
        error_of = WholeError(problem, inputs if method.total else quantized.dequantized())
        for name in [name for name in names if results[name].status == "ok"]:
            with recording_failure(results, name, inputs.q.device):
                if name.endswith(BASE):
                    bound = CANDIDATES[name.removesuffix(BASE)](problem, inputs)
                else:
                    bound = find(FP8_CANDIDATES, name)(problem, quantized, out_dtype=method.out_dtype)
                with bound.context():
                    error = error_of(bound.output(bound.call()))
                results[name] = Result("ok", [*results[name].samples, 100 * error], note=bound.note)
    return results


Layers = Sequence[Inputs]


def model_tables(settings: Settings) -> list[Table]:
    """A result's samples are the layers. Ours rounds its output to bf16 here, as the peer must."""

    def table(name: str, title: str, unit: str, measures: Mapping[str, Callable[..., Results]]) -> Table:
        rows: dict[str, Callable[[Sequence[str]], Results]] = {}
        for length, load in settings.activations.items():
            for label, measure in measures.items():
                once = cache(partial(_on_layers, measure, load))
                for summary in ("median", "worst"):
                    row = f"model-{size_name((length,))}-{label}-{summary}"
                    rows[row] = partial(_summarise, once, summary == "worst")
        return Table(name, title, unit, rows, _candidates(settings), compare=name == "fp8-arithmetic")

    scalings: list[tuple[torch.dtype, Per]] = [(E4M3, "head"), (E4M3, "tensor"), (E5M2, "head")]
    totals = {
        f"{FORMAT_NAMES[dtype]}-per-{per}": partial(_layer_errors, Method(dtype, per, total=True))
        for dtype, per in scalings
    }
    arithmetic = {"arithmetic": partial(_layer_errors, Method())}
    return [
        table("fp8-arithmetic", "Error of E4M3 arithmetic in a model's layers", "%", arithmetic),
        table("fp8-total", "Error of quantising and arithmetic together", "%", totals),
        table("outliers", "The largest size in a layer", "× its root mean square", {"outliers": _outliers}),
    ]


def _on_layers(measure: Callable[..., Results], load: Callable[[], Layers], names: Sequence[str]) -> Results:
    try:
        return measure(load(), names)
    except Unavailable as error:
        return {name: Result("unavailable", note=str(error)) for name in names}


def _summarise(measure: Callable[[Sequence[str]], Results], worst: bool, names: Sequence[str]) -> Results:
    results = measure(tuple(names))
    return {
        name: replace(result, samples=[max(result.samples)]) if worst and result.samples else result
        for name, result in results.items()
    }


def _layer_errors(method: Method, layers: Layers, names: Sequence[str]) -> Results:
    cases = [(Problem((x.q.shape[1],), x.q.shape[2], x.k.shape[2], x.k.shape[3]), x) for x in layers]
    sides = [side for name in names for side in ((name, name + BASE) if method.total and name in OURS else (name,))]
    return _errors(cases, method, sides)


def _outliers(layers: Layers, names: Sequence[str]) -> Results:
    def ratio(x: torch.Tensor) -> float:
        return float((x.abs().max() / x.double().square().mean().sqrt()).nan_to_num())

    return {name: Result("ok", [ratio(getattr(layer, name)) for layer in layers]) for name in "qkv"}
