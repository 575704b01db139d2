"""What the decode suite measures, that it reads a cold cache, and that nothing wrong gets a time."""

import sys
import types
from functools import partial

import pytest
import torch

from headlong._backends.torch import paged
from headlong._bench import decode, floor, paged_candidates, problems
from headlong._bench.paged_candidates import PAGED_CANDIDATES, headlong_apart, rotating
from headlong._bench.problems import PagedProblem
from headlong._bench.reference import Reference, WrongOutput
from headlong._bench.results import Measured, Settings
from headlong._bench.suites import CANDIDATE_NAMES
from tests import oracle
from tests.bench.test_checks import CPU

E4M3 = torch.float8_e4m3fn
DECODE = PagedProblem((70, 16, 1), (1, 1, 1), 4, 2, 32, torch.float32)
MIXED = DECODE._replace(lengths=(70, 33, 40), query_lengths=(1, 1, 24))
PROBLEMS = {
    "decode": DECODE,
    "fp8": DECODE._replace(cache_dtype=E4M3, kv_heads=1, batch_invariant=True),
    "drafts": DECODE._replace(lengths=(70, 16), query_lengths=(4, 4), page_size=1),
    "mixed": MIXED,
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch):
    monkeypatch.setattr(problems, "MAX_COPIES", 3)


def exact(queries, cache, tables, lengths, **options):
    """`[T, H, D]`, from each sequence's queries and pages."""
    outs = []
    for q, pages, length in zip(queries, tables, lengths, strict=True):
        k, v = (pool.float()[pages].flatten(0, 1)[None, :length] for pool in cache)
        outs.append(oracle.attention(q[None], k, v, causal=True, **options)[0][0])
    return torch.cat(outs).float()


def assert_right(bind, problem):
    inputs = problem.draw(CPU, torch.float32)
    bound, reference = bind(problem, inputs), Reference(problem, inputs)
    assert bound.period == len(inputs.caches) == 3
    with bound.context():
        assert reference.check(bound.output(bound.call())) > 0
        inputs.caches[1][1].zero_()  # only the second of each three calls reads this V
        assert not bound.output(bound.call()).any()
        assert reference.check(bound.output(bound.call())) > 0


def test_the_rows_on_a_gpu():
    tables = {table.name: table for table in decode.tables(Settings(torch.device("cuda"), torch.bfloat16, 1))}
    sizes = [f"{size}-32/8" for size in ("1x1k", "1x8k", "1x128k", "16x4k", "128x4k", "skew")] + ["64x4k-32/1"]
    rows = [f"{size}-128-{cache}" for cache in ("bf16", "e4m3") for size in sizes]
    expected = {
        "decode": rows,
        "drafts": [rows[3], rows[10]],
        "page1": [rows[3], rows[10]],
        "invariant": [*rows[2:6], rows[9], *rows[11:13]],
        "prefill": ["4x4k-32/8-128-bf16", "4x4k-32/8-128-e4m3"],
        "mixed": ["packed-32/8-128-bf16"],
    }
    assert {name: list(table.rows) for name, table in tables.items()} == {
        name: [f"{name}-{row}" for row in rows] for name, rows in expected.items()
    }
    assert {"floor", "cuda", "triton", "flashinfer", "xqa"} == set(tables["decode"].candidates) <= set(CANDIDATE_NAMES)


@each_problem
def test_each_page_is_used_once_and_out_of_order(problem):
    inputs = problem.draw(CPU, torch.float32)
    pages = torch.cat([row[:count] for row, count in zip(inputs.block_table, problem.page_counts, strict=True)])
    assert pages.tolist() != sorted(pages.tolist()) == list(range(len(inputs.caches[0][0])))
    assert {k.nbytes + v.nbytes for k, v in inputs.caches} == {problem.cache_bytes}
    assert len({pool.data_ptr() for cache in inputs.caches for pool in cache}) == 6


@each_problem
def test_the_check_passes_right_outputs_and_no_others(problem):
    inputs = problem.draw(CPU, torch.float32)
    reference, queries = Reference(problem, inputs), inputs.q.flatten(0, -3).split(problem.query_lengths)

    def check(tables=inputs.block_table, lengths=problem.lengths, **options):
        return reference.check(exact(queries, inputs.caches[0], tables, lengths, **options).view(inputs.q.shape))

    assert check() <= torch.finfo(torch.float32).eps
    for mistake in ({"tables": inputs.block_table.flip(0)}, {"lengths": (69, *problem.lengths[1:])}, {"scale": 0.19}):
        with pytest.raises(WrongOutput):
            check(**mistake)


@each_problem
def test_a_back_end_cycles_through_the_copies(problem):
    assert_right(PAGED_CANDIDATES["torch"], problem)


def test_a_mixed_batch_as_two_dense_calls(monkeypatch):
    shapes, run = [], paged.run
    monkeypatch.setattr(paged, "run", lambda call, *outputs: (shapes.append(call.q.shape[:2]), run(call, *outputs)))
    assert_right(partial(headlong_apart, "torch"), MIXED)
    assert shapes == [(2, 1), (1, 24)] * 3


class DecodeWrapper:
    def __init__(self, workspace, layout, *, use_tensor_cores):
        assert (layout, use_tensor_cores) == ("NHD", True)

    def plan(self, starts, pages, last_page_lengths, *sizes, q_data_type, kv_data_type):
        assert starts.dtype == pages.dtype == last_page_lengths.dtype == torch.int32
        assert sizes == (4, 2, 32, 16)
        self.tables, self.lengths = pages.split(starts.diff().tolist()), (starts.diff() - 1) * 16 + last_page_lengths

    def run(self, q, cache):
        return exact(q[:, None], cache, self.tables, self.lengths)


def xqa(q, cache, workspace, block_table, lengths, longest, scale):
    assert longest == lengths.max()
    return exact(q[:, None], cache, block_table, lengths, scale=scale)


@pytest.mark.parametrize("name", ["flashinfer", "xqa"])
def test_flashinfer_is_asked_the_right_question(name, monkeypatch):
    module = types.SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper, xqa_batch_decode_with_kv_cache=xqa)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setitem(sys.modules, "flashinfer.decode", module)
    monkeypatch.setattr(paged_candidates, "require_gpu", lambda q: None)
    monkeypatch.setattr(paged_candidates, "WORKSPACE_BYTES", 16)
    assert_right(PAGED_CANDIDATES[name], DECODE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_the_floors_kernel_reads_every_word(dtype):
    pytest.importorskip("triton")
    from headlong._bench.floor_kernel import add_words

    # Small words, since Triton's interpreter refuses a sum that wraps.
    words = torch.arange(20_000, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    totals = add_words(*words.view(dtype).chunk(2))
    assert len(totals) == 3
    assert totals.sum() == words.sum()


def test_a_floor_that_misses_words_gets_no_time(monkeypatch):
    monkeypatch.setattr(floor, "rotating", lambda inputs, add: rotating(inputs, lambda k, v: add(k[1:], v)))
    with pytest.raises(WrongOutput, match="checksum"):
        floor.bind_floor(DECODE, DECODE.draw(CPU, torch.float32))


def test_a_row_is_compared_with_its_own_base(monkeypatch):
    seen = []

    def bind(problem, inputs, original=PAGED_CANDIDATES["torch"]):
        seen.append(problem.page_size)
        return original(problem, inputs) if problem.page_size == 1 else rotating(inputs, lambda k, v: inputs.q)

    monkeypatch.setitem(PAGED_CANDIDATES, "torch", bind)
    (table,) = (table for table in decode.tables(Settings(CPU, torch.float32, 2)) if table.name == "page1")
    results = next(iter(table.rows.values()))(["floor", "torch"])
    assert seen == [1, 16]
    assert {name: (result.status, len(result.samples)) for name, result in results.items()} == {
        "floor": ("unavailable", 0),
        "torch": ("ok", 2),
        "torch-base": ("wrong", 0),
    }
    assert Measured("decode", table, {"row": results}).faulty
