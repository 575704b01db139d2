"""The `decode` suite: attention over a paged cache, beside the time that reading the cache takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from headlong._bench.candidates import ALL_OURS, CANDIDATES, Bound, find
from headlong._bench.floor import bind_floor
from headlong._bench.paged_candidates import PAGED_CANDIDATES, headlong_apart
from headlong._bench.problems import PagedInputs, PagedProblem, Problem
from headlong._bench.reference import Reference
from headlong._bench.results import FLOOR, Result, Results, Settings, Table
from headlong._bench.timing import (
    REST_SECONDS,
    Burst,
    burst_of,
    checked_burst,
    microseconds,
    time_against_base,
    time_candidates,
)
from headlong._bench.vllm_candidates import PAGED_VLLM_CANDIDATES


class Shapes(NamedTuple):
    heads: tuple[int, int, int]  # query heads, KV heads and head dim
    batches: Sequence[tuple[int, ...]]  # lengths
    one_kv_head: tuple[int, ...]
    medium: tuple[int, ...]
    prefill: tuple[int, ...]
    chunk: int
    long_bytes: int  # a decode that reads less than this is too short to judge `batch_invariant` by

    def decode(self, lengths: tuple[int, ...], dtype: torch.dtype) -> PagedProblem:
        return PagedProblem(lengths, (1,) * len(lengths), *self.heads, dtype)

    def decodes(self, formats: Sequence[torch.dtype]) -> list[PagedProblem]:
        return [
            problem
            for dtype in formats
            for problem in (
                *(self.decode(lengths, dtype) for lengths in self.batches),
                self.decode(self.one_kv_head, dtype)._replace(kv_heads=1),
            )
        ]


GPU_SHAPES = Shapes(
    heads=(32, 8, 128),
    batches=[(1024,), (8192,), (131072,), (4096,) * 16, (4096,) * 128, (65536, 32768, *(512,) * 62)],
    one_kv_head=(4096,) * 64,
    medium=(4096,) * 16,
    prefill=(4096,) * 4,
    chunk=2048,
    long_bytes=200 << 20,  # about 50 µs
)
CPU_SHAPES = Shapes(
    heads=(8, 2, 64),
    batches=[(256,) * 4, (1024, 512, 40, 40)],
    one_kv_head=(256,) * 4,
    medium=(256,) * 4,
    prefill=(128,) * 2,
    chunk=128,
    long_bytes=1 << 20,
)

Binders = Mapping[str, Callable[[Any, Any], Bound]]  # by candidate: from a problem and its inputs

_APART: Binders = {backend: partial(headlong_apart, backend) for backend in ALL_OURS}


def tables(settings: Settings) -> list[Table]:
    shapes = GPU_SHAPES if settings.on_gpu else CPU_SHAPES
    ours = settings.backends
    formats = (settings.dtype, torch.float8_e4m3fn)

    def comparison(name: str, title: str, unit: str, rows: Mapping[PagedProblem, Callable[..., Results]]) -> Table:
        measures = {f"{name}-{row.name}": partial(each, row, settings) for row, each in rows.items()}
        return Table(name, title, unit, measures, ours)

    def against(base: PagedProblem, binders: Binders = PAGED_CANDIDATES, rest: float = 0) -> Callable[..., Results]:
        return partial(compare, base, binders, rest, microseconds)

    decodes = shapes.decodes(formats)
    rows = {f"decode-{problem.name}": partial(_measure, problem, settings) for problem in decodes}

    medium = [shapes.decode(shapes.medium, dtype) for dtype in formats]
    drafts = {base._replace(query_lengths=(4,) * len(base.lengths)): against(base) for base in medium}
    small_pages = {base._replace(page_size=1): against(base) for base in medium}
    long = [problem for problem in decodes if problem.cache_bytes >= shapes.long_bytes]
    invariant = {base._replace(batch_invariant=True): against(base) for base in long}

    dense = Problem(shapes.prefill, *shapes.heads)
    unit, unit_size = settings.throughput_unit
    work = dense.operations() / unit_size
    against_dense = partial(compare, dense, CANDIDATES, REST_SECONDS, lambda seconds: work / seconds)
    prefill = {PagedProblem(dense.lengths, dense.lengths, *shapes.heads, dtype): against_dense for dtype in formats}

    others = shapes.one_kv_head[1:]
    mixed = PagedProblem((*others, shapes.chunk), (*(1,) * len(others), shapes.chunk), *shapes.heads, settings.dtype)
    mixed_title = f"{len(others)} decodes and a chunk of {shapes.chunk} in one call, against two calls"
    peers = ("flashinfer", "xqa") if settings.on_gpu else ()
    return [
        Table("decode", "Paged decode", "µs", rows, (FLOOR, *ours, *peers)),
        comparison("drafts", "4 draft tokens, against one", "µs", drafts),
        comparison("page1", "Pages of one token, against 16", "µs", small_pages),
        comparison("invariant", "With batch_invariant, against without", "µs", invariant),
        comparison("prefill", "Causal prefill over pages, against the dense forward", unit, prefill),
        comparison("mixed", mixed_title, "µs", {mixed: against(mixed, _APART, REST_SECONDS)}),
    ]


def _measure(problem: PagedProblem, settings: Settings, names: Sequence[str]) -> Results:
    """A decode draws too little power to need a rest between bursts."""
    return measure(problem, problem.draw(settings.device, settings.dtype), settings, names, rest=0)


def measure(
    problem: PagedProblem,
    inputs: PagedInputs,
    settings: Settings,
    names: Sequence[str],
    rest: float,
    brief: bool = False,
) -> Results:
    """A `brief` row has short bursts, and only a sample of its queries is compared with fp64."""
    reference = Reference(problem, inputs, sampled=brief)

    def prepare(name: str) -> tuple[Result, Burst]:
        if name == FLOOR:
            return Result("ok"), burst_of(bind_floor(problem, inputs), settings.device, 0, brief)
        bound = find(PAGED_CANDIDATES | PAGED_VLLM_CANDIDATES, name)(problem, inputs)
        return checked_burst(bound, reference, settings.device, rest, brief)

    return time_candidates(names, prepare, settings.device, settings.rounds, microseconds)


def compare(
    base: Problem | PagedProblem,
    base_binders: Binders,
    rest: float,
    convert: Callable[[float], float],
    problem: PagedProblem,
    settings: Settings,
    names: Sequence[str],
    binders: Binders = PAGED_CANDIDATES,
) -> Results:
    """Time each of our back ends on `problem`, interleaved with itself on `base`."""

    @cache
    def draw(problem: Problem | PagedProblem) -> tuple[Any, Reference]:
        inputs = problem.draw(settings.device, settings.dtype)
        return inputs, Reference(problem, inputs)

    def prepare(side: Problem | PagedProblem, binders: Binders, name: str) -> tuple[Result, Burst]:
        inputs, reference = draw(side)
        return checked_burst(binders[name](side, inputs), reference, settings.device, rest)

    sides = partial(prepare, problem, binders), partial(prepare, base, base_binders)
    return time_against_base(names, *sides, settings.device, settings.rounds, convert)
