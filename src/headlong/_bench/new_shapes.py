"""Part of the `overhead` suite: the host time of a call whose token count is new, as most of an engine's are.

Every call takes the first tokens of one large problem, so one reference checks them all. Arguments are made before the
clock starts, and outputs go to the caller's buffer, as in an engine.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import ALL_OURS, Unavailable, explain_on, running_on
from headlong._bench.paged_candidates import paged_options
from headlong._bench.problems import PagedInputs, PagedProblem
from headlong._bench.reference import ERROR_LIMITS, check_rows
from headlong._bench.results import BASE, Result, Results, Settings, Table
from headlong._bench.step import Step
from headlong._bench.timing import Burst, host_burst, microseconds, recording_failure, time_candidates
from headlong._bench.vllm_candidates import VLLM_FA3, paged_call


class Shapes(NamedTuple):
    heads: tuple[int, int, int]  # query heads, KV heads and head dim
    decodes: int  # beside the chunk, where the batch size stays
    context: int  # each sequence's keys before its new tokens
    burst_calls: int
    rounds_factor: int


GPU_SHAPES = Shapes((32, 8, 128), decodes=7, context=127, burst_calls=25, rounds_factor=4)
CPU_SHAPES = Shapes((4, 2, 32), decodes=1, context=15, burst_calls=2, rounds_factor=1)

_FIRST_CHUNK = 9  # too long for the decode kernel, so the known count has the launches of the new ones

# A function, and what grows: the tokens of a chunk, or a batch of decodes.
_ROWS = [
    *((function, "tokens") for function in ("paged_attention", "attention_step", "store_kv")),
    *((function, "batch") for function in ("paged_attention", "attention_step")),
]


def table(settings: Settings) -> Table:
    rows = {f"{function}-new-{grows}": partial(_measure, function, grows, settings) for function, grows in _ROWS}
    title = "Host time at a new token count, against a known one and FlashAttention-3's attention"
    return Table("new-shapes", title, "µs", rows, ("cuda", VLLM_FA3) if settings.on_gpu else ("torch",))


class _Calls:
    """The calls of up to `most` tokens."""

    def __init__(self, shapes: Shapes, grows: str, most: int, settings: Settings) -> None:
        self._shapes, self._grows, self._dtype = shapes, grows, settings.dtype
        self.step = Step(self._problem(most), settings.device, settings.dtype)

    def _problem(self, tokens: int) -> PagedProblem:
        shapes = self._shapes
        queries = (1,) * tokens if self._grows == "batch" else (*(1,) * shapes.decodes, tokens - shapes.decodes)
        return PagedProblem(tuple(shapes.context + count for count in queries), queries, *shapes.heads, self._dtype)

    def bind(self, function: str, tokens: int) -> partial[Any]:
        step, problem = self.step, self._problem(tokens)
        whole, (k_cache, v_cache) = step.appended, step.appended.caches[0]
        q, k, v, rotated = (x.flatten(0, -3)[:tokens] for x in (*step.tokens, whole.q))
        if function == "store_kv":
            pages, offsets = (x.flatten()[:tokens] for x in step.slots)
            k_pool, v_pool = (torch.full_like(pool, math.nan) for pool in (k_cache, v_cache))
            return partial(headlong.store_kv, k, v, k_pool, v_pool, pages * problem.page_size + offsets)
        lengths, starts = (whole.seq_lens.new_tensor(x) for x in (problem.lengths, problem.starts))
        inputs = PagedInputs(rotated, whole.caches, lengths, whole.block_table[: len(lengths)], starts)
        out, options = torch.full_like(q, math.nan), paged_options(problem, inputs)
        if function == "paged_attention":
            return partial(headlong.paged_attention, rotated, k_cache, v_cache, **options, out=out)
        if function == "attention_step":
            options |= step.rotation._asdict()
            return partial(headlong.attention_step, q, k, v, k_cache, v_cache, **options, out=out)
        attend, arguments = paged_call(problem, inputs)
        return partial(attend, k=k_cache, v=v_cache, **arguments, out=out)

    def prepare(self, function: str, tokens: int) -> None:
        """Put the new tokens in the cache, or NaN where steps of up to so many tokens must store them."""
        self.step.append_kv()
        if function == "attention_step":
            for pool in self.step.appended.caches[0]:
                pool[tuple(x.flatten()[:tokens] for x in self.step.slots)] = math.nan

    def check(self, function: str, call: partial[Any]) -> float:
        if function != "store_kv":
            out: Tensor = call.keywords["out"]
            expected = self.step.reference.expected["the output"][: len(out)]
            return check_rows("the output", out, expected, ERROR_LIMITS[out.dtype])
        k, v, k_cache, v_cache, slots = call.args
        pairs = ("k_cache", k_cache, k), ("v_cache", v_cache, v)
        return max(check_rows(name, pool.flatten(0, 1)[slots], rows.double(), 0) for name, pool, rows in pairs)


def _measure(function: str, grows: str, settings: Settings, names: Sequence[str]) -> Results:
    shapes, device = GPU_SHAPES if settings.on_gpu else CPU_SHAPES, settings.device
    rounds, known = settings.rounds * shapes.rounds_factor, shapes.decodes + _FIRST_CHUNK
    # Rows and back ends take the counts in turn, so that none finds what another has left in a cache of plans.
    ours = [name for name in names if name in ALL_OURS] or names[:1]
    takers, each_burst = [(row[0], name) for row in _ROWS if row[1] == grows for name in ours], shapes.burst_calls + 1
    calls = _Calls(shapes, grows, known + len(takers) * each_burst * (rounds + 1), settings)
    faults: Results = {}

    def prepare(name: str) -> tuple[Result, Burst]:
        backend = name.removesuffix(BASE)
        if backend in ALL_OURS:
            called, note = function, explain_on(backend, calls.bind(function, known))
        elif name == VLLM_FA3:
            called, note = name, None
        else:
            raise Unavailable("it takes no part in this suite")
        turn = takers.index((function, name)) if name in ours else 0
        counts: Iterator[int] = count(known + 1 + turn, len(takers)) if name == backend else repeat(known)
        result = Result("ok", error=0.0, note=note)

        def run() -> float:
            tokens = list(islice(counts, each_burst))
            bound = [calls.bind(called, each) for each in tokens]
            calls.prepare(called, tokens[-1])
            waiting = iter(bound)
            with running_on(backend) if backend in ALL_OURS else nullcontext():
                seconds = host_burst(lambda: next(waiting)(), device, shapes.burst_calls)
            result.error = max(result.error or 0.0, *(calls.check(called, call) for call in bound))
            return seconds

        def burst() -> float:
            with recording_failure(faults, name, device):
                return run()
            return math.nan

        run()  # compiles
        return result, burst

    sides = [side for name in names for side in ((name, name + BASE) if name in ALL_OURS else (name,))]
    return time_candidates(sides, prepare, device, rounds, microseconds) | faults
