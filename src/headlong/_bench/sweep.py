"""The sweep of the `models` suite: every number of new tokens over every number of keys, in search of cliffs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from headlong._bench import decode
from headlong._bench.candidates import AUTOMATIC
from headlong._bench.problems import COLD_BYTES, PagedInputs, PagedProblem, short, size_name
from headlong._bench.results import FLOOR, Results, Settings, Table
from headlong._bench.vllm_candidates import VLLM_FA3

SWEEP = "sweep"


class Axes(NamedTuple):
    heads: Sequence[tuple[int, int, int]]  # query heads, KV heads and head dim
    batches: Sequence[int]
    keys: Sequence[int]  # the new tokens included
    new: Sequence[int]


GPU_AXES = Axes([(32, 8, 128), (8, 1, 128)], [1, 8], [1024 << n for n in range(8)], [1 << n for n in range(13)])
CPU_AXES = Axes([(4, 2, 32)], [1, 2], [32, 128], [1, 8, 64])


def table(settings: Settings) -> Table:
    @lru_cache(1)  # the rows over one cache follow each other
    def draw(problem: PagedProblem) -> PagedInputs:
        inputs = problem.draw(settings.device, settings.dtype)
        # A cache this large is cold by itself, and a second copy would double the longest bursts.
        return inputs._replace(caches=inputs.caches[:1]) if problem.cache_bytes >= COLD_BYTES else inputs

    def measure(problem: PagedProblem, names: Sequence[str]) -> Results:
        inputs = draw(problem._replace(query_lengths=(1,) * len(problem.lengths)))
        inputs = inputs._replace(q=problem.draw_queries(settings.device, settings.dtype))
        return decode.measure(problem, inputs, settings, names, rest=0, brief=True)

    rows = {
        f"{SWEEP}-{heads}/{kv_heads}-{size_name((keys,) * batch)}-{short(new)}-new": partial(
            measure, PagedProblem((keys,) * batch, (new,) * batch, heads, kv_heads, head_dim, settings.dtype)
        )
        for (heads, kv_heads, head_dim), batch, keys, new in product(*(GPU_AXES if settings.on_gpu else CPU_AXES))
        if new <= keys
    }
    candidates = AUTOMATIC, VLLM_FA3 if settings.on_gpu else FLOOR
    return Table(SWEEP, "New tokens over a cache", "µs", rows, candidates, speedups=True)
