"""The `step` suite: what QK-norm, RoPE and the store add to a decode, and their bandwidth on a long prompt."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import headlong
from headlong._bench import bandwidth
from headlong._bench.bandwidth import Rotation
from headlong._bench.candidates import OURS, Backend, Bound, explain_on, find
from headlong._bench.decode import CPU_SHAPES, GPU_SHAPES
from headlong._bench.paged_candidates import PAGED_CANDIDATES, rotating
from headlong._bench.problems import PagedProblem
from headlong._bench.reference import ERROR_LIMITS, Reference, check_rows
from headlong._bench.results import BASE, Result, Results, Settings, Table
from headlong._bench.timing import Burst, checked_burst, microseconds, time_candidates


def tables(settings: Settings) -> list[Table]:
    shapes = GPU_SHAPES if settings.on_gpu else CPU_SHAPES
    ours = settings.backends
    problems = shapes.decodes((settings.dtype, torch.float8_e4m3fn))
    rows = {f"step-{problem.name}": partial(_measure, problem, settings) for problem in problems}
    title = "attention_step with QK-norm and RoPE, against paged_attention"
    return [Table("step", title, "µs", rows, ours, subtract=True), bandwidth.table(settings, shapes.heads, ours)]


class Step:
    """A problem whose queries' tokens are new. `appended` is what `paged_attention` needs for the same output."""

    def __init__(self, problem: PagedProblem, device: torch.device, dtype: torch.dtype) -> None:
        inputs = problem.draw(device, dtype)
        generator = torch.Generator(device).manual_seed(2)
        shape = (*inputs.q.shape[:-2], problem.kv_heads, problem.head_dim)
        k, v = (torch.randn(shape, generator=generator, device=device, dtype=dtype) for _ in "kv")
        self.tokens = inputs.q, k, v
        self.rotation = Rotation.draw(problem.head_dim, max(problem.lengths), device, dtype)

        places = [
            (sequence, position)
            for sequence, (length, new) in enumerate(zip(problem.lengths, problem.query_lengths, strict=True))
            for position in range(length - new, length)
        ]
        sequences, positions = torch.tensor(places, device=device).view(*shape[:-2], 2).unbind(-1)
        self.slots = inputs.block_table[sequences, positions // problem.page_size].long(), positions % problem.page_size
        q, k = (x.to(dtype) for x in self.rotation.expected(inputs.q, k, positions))
        self._stored = k.to(problem.cache_dtype), v.to(problem.cache_dtype)
        self.appended = inputs._replace(q=q)
        self.append_kv()
        self.reference = Reference(problem, self.appended)

    def append_kv(self) -> None:
        """Put the new tokens in every copy of the cache."""
        for cache in self.appended.caches:
            for pool, rows in zip(cache, self._stored, strict=True):
                pool.view(torch.uint8)[self.slots] = rows.view(torch.uint8)

    def bind(self, backend: Backend) -> Bound:
        """One key among thousands hardly shows in the output, so the first call finds NaN where it must store."""
        inputs = self.appended

        def call(k_cache: Tensor, v_cache: Tensor) -> partial[Tensor]:
            cache = k_cache, v_cache, inputs.seq_lens, inputs.block_table
            return partial(headlong.attention_step, *self.tokens, *cache, **self.rotation._asdict())

        note = explain_on(backend, call(*inputs.caches[0]))
        for pool in inputs.caches[0]:
            pool.view(torch.uint8)[self.slots] = 255  # all ones is a NaN in every dtype
        return rotating(inputs, lambda k, v: call(k, v)(), context=partial(headlong.use_backend, backend), note=note)

    def check(self, out: Tensor, precision: torch.dtype | None = None) -> float:
        for name, pool, rows in zip(
            ("the new keys", "the new values"), self.appended.caches[0], self._stored, strict=True
        ):
            check_rows(name, pool[self.slots], rows.double(), ERROR_LIMITS[pool.dtype])
        return self.reference.check(out, precision)


def _measure(problem: PagedProblem, settings: Settings, names: Sequence[str]) -> Results:
    step = Step(problem, settings.device, settings.dtype)

    def prepare(name: str) -> tuple[Result, Burst]:
        backend = find({backend: backend for backend in OURS}, name.removesuffix(BASE))
        if name == backend:
            return checked_burst(step.bind(backend), step, settings.device, rest=0)
        step.append_kv()
        return checked_burst(PAGED_CANDIDATES[backend](problem, step.appended), step.reference, settings.device, rest=0)

    sides = [side for name in names for side in ((name, name + BASE) if name in OURS else (name,))]
    return time_candidates(sides, prepare, settings.device, settings.rounds, microseconds)
