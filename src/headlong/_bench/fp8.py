"""The `fp8` suite: throughput of the forward pass in E4M3, with and without the cost of quantising."""

from collections.abc import Sequence
from functools import cache, partial

from headlong._bench import bandwidth, forward
from headlong._bench.candidates import CANDIDATES, OURS, QUANTIZE, find
from headlong._bench.fp8_candidates import FP8_CANDIDATES, quantize
from headlong._bench.problems import Problem
from headlong._bench.reference import Reference
from headlong._bench.results import BASE, Result, Results, Settings, Table
from headlong._bench.timing import REST_SECONDS, Burst
from headlong._bench.trial import checked_burst, enter, race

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
    on_gpu = settings.device.type == "cuda"
    long, others = GPU_PROBLEMS if on_gpu else CPU_PROBLEMS
    unit, unit_size = settings.throughput_unit

    def table(name: str, title: str, problems: Sequence[Problem]) -> Table:
        rows = {f"fp8-{problem.name}": partial(_measure, problem, settings, unit_size) for problem in problems}
        return Table(name, title, unit, rows, ("cuda", "fa3") if on_gpu else ("torch",))

    return [
        table("fp8", "Forward in E4M3", long),
        table("fp8-other", "Forward in E4M3, with small heads or short sequences", others),
        bandwidth.quantize_table(settings, long[0][1:4], ("cuda",) if on_gpu else ("torch",)),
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
    results, bursts = enter(sides, prepare, settings.device)
    work = problem.operations() / unit_size
    return race(results, bursts, settings.rounds, lambda seconds: work / seconds)
