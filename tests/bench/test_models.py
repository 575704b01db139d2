"""The models suite's rows, and that the checks know each option that they use."""

from collections import Counter
from functools import partial

import pytest
import torch

import headlong
from headlong._backends.torch import paged
from headlong._bench import backward, floor, forward, models, problems, sweep
from headlong._bench.candidates import CANDIDATES, Unavailable
from headlong._bench.paged_candidates import PAGED_CANDIDATES, headlong_cascade
from headlong._bench.problems import PagedProblem, Problem
from headlong._bench.reference import GradientReference, Reference, WrongOutput
from headlong._bench.results import Settings
from headlong._bench.suites import CANDIDATE_NAMES
from tests import oracle
from tests.bench.test_checks import CPU
from tests.inputs import randn

ON_CPU, E4M3 = Settings(CPU, torch.float32, 1), torch.float8_e4m3fn
FULL = Problem((40,) * 3, 4, 2, 32, causal=False)
TRAIN = {
    "value_dim": FULL._replace(value_dim=16, causal=True),
    "keys": FULL._replace(keys=70),
    "softcap": FULL._replace(softcap=2.0),
    "mask": FULL._replace(padding=range(5, 20)),
    "bias": FULL._replace(bias=True),
    "dropout_p": FULL._replace(lengths=(128,) * 4, dropout_p=0.1),
}
DRAFTS = PagedProblem((70, 50), (7, 7), 4, 2, 32, torch.float32)
SERVE = {
    "window": DRAFTS._replace(window=9),
    "shared": DRAFTS._replace(shared=32),
    "tree": DRAFTS._replace(tree=True),
    "static": DRAFTS._replace(cache_dtype=E4M3, scales="static"),
    "dynamic": DRAFTS._replace(cache_dtype=E4M3, scales="dynamic"),
    "latent": DRAFTS._replace(kv_heads=1, head_dim=576, latent=True),
}


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch, one_thread):
    monkeypatch.setattr(problems, "MAX_COPIES", 3)


def test_the_rows_on_a_gpu():
    tables = models.tables(Settings(torch.device("cuda"), torch.bfloat16, 1))
    counts = {"train-forward": 18, "train-backward": 18, "serve": 17, "mla": 7, "cascade": 1, "fp8-cache": 1}
    counts |= {"tree": 3, "dynamic": 5, "sweep": 4 * (13 * 8 - 3)}
    counts |= {"sparse-backward": 2, "wide-forward": 1, "wide-backward": 1}
    for name, count in {"mask-blocks": 4, "mask-ranges": 3, "builtin": 4, "mask-dense": 1}.items():
        counts |= {f"{name}-forward": count, f"{name}-backward": count}
    rows = [row for table in tables for row in table.rows]
    assert {table.name: len(table.rows) for table in tables} == counts
    assert Counter(name for name in counts for row in rows if name in row) == counts  # a table's name selects it
    assert {
        "train-backward-deepseek-v3-1x8k-32/32-192/128-causal",
        "train-forward-wan-cross-1x32760x512-12/12-128-full",
        "mask-ranges-backward-shared-prompt-1x8k-32/8-128-ranges",
        "builtin-forward-alibi-1x8k-32/8-128-causal-alibi-score_mod",
        "serve-32-new-1x64k-32/8-128-bf16",
        "mla-sparse-decode-tp8-64x2kof1024k-16/1-576-fp8",
        "sweep-8/1-8x128k-4k-new",
    } <= set(rows)
    assert {name for table in tables for name in table.candidates} <= set(CANDIDATE_NAMES)


@pytest.mark.parametrize("option", [option for option in TRAIN if option != "dropout_p"])
def test_the_references_agree_with_the_oracle(option, monkeypatch):
    monkeypatch.setattr("headlong._bench.reference.SCORES_AT_ONCE", 13000)  # two sequences at once, and then one
    monkeypatch.setattr("headlong._bench.reference.QUERIES_AT_ONCE", 32)
    problem = TRAIN[option]
    inputs = problem.draw(CPU, torch.float32)
    options = {"causal": problem.causal, **problem.options(inputs.q)}
    assert option in options or option in ("value_dim", "keys")
    out = oracle.attention(*inputs, **options)[0]
    assert out.shape == (3, 40, 4, problem.value_dim or 32)
    assert Reference(problem, inputs).check(out) < 1e-12
    gradients = oracle.gradients(dout := randn(*out.shape), *inputs, **options)
    assert GradientReference(problem, inputs, dout).check([gradients[name] for name in "qkv"]) < 1e-12


@pytest.mark.parametrize("suite", [forward, backward], ids=["forward", "backward"])
def test_only_the_right_dropout_gets_a_time(suite, monkeypatch):
    def bind(changes, factor, problem, inputs):
        bound = CANDIDATES["sdpa"](problem._replace(**changes), inputs)
        return bound._replace(call=lambda: factor * bound.call())

    mistakes = {
        "none": partial(bind, {"dropout_p": 0.0}, 1),
        "more": partial(bind, {"dropout_p": 0.15}, 1),
        "not rescaled": partial(bind, {}, 0.9),
        "causal": partial(bind, {"causal": True}, 1),
    }
    for name, mistake in mistakes.items():
        monkeypatch.setitem(CANDIDATES if suite is forward else backward.FORWARDS, name, mistake)
    torch.manual_seed(0)
    results = suite.measure(TRAIN["dropout_p"], ON_CPU, float, ["headlong", "sdpa", *mistakes])
    assert [result.status for result in results.values()] == ["ok"] * 2 + ["wrong"] * 4


@pytest.mark.parametrize("option", SERVE)
def test_a_served_option_is_both_called_and_checked(option):
    problem = SERVE[option]
    inputs = problem.draw(CPU, torch.float32)
    reference = Reference(problem, inputs)
    assert 0 < reference.check(PAGED_CANDIDATES["headlong"](problem, inputs).call()) < 1e-5
    if option in ("window", "tree"):
        with pytest.raises(WrongOutput):
            reference.check(PAGED_CANDIDATES["headlong"](DRAFTS, inputs).call())


def test_what_is_drawn_for_each_option():
    drawn = {option: problem.draw(CPU, torch.float32) for option, problem in SERVE.items()}
    table = drawn["shared"].block_table
    assert table[0, :2].equal(table[1, :2])
    assert sorted([*table[0].tolist(), *table[1, 2:4].tolist()]) == list(range(len(drawn["shared"].caches[0][0])))
    ancestors = SERVE["tree"].options(drawn["tree"].q)["draft_mask"][1]
    assert [row.nonzero().flatten().tolist() for row in ancestors[2:6]] == [[0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]]
    static, dynamic = (drawn[option].caches[0][0] for option in ("static", "dynamic"))
    assert (static.scale.shape, dynamic.scale.shape, dynamic.dynamic) == ((2, 1), (9, 16, 2, 1), True)
    assert (dynamic.data.float().abs().amax(-1) == 448).all()
    k, v = drawn["latent"].caches[1]
    assert (v.data_ptr(), v.shape[-1], k.nbytes) == (k.data_ptr(), 512, SERVE["latent"].cache_bytes)


def test_the_floor_reads_a_latent_cache_once_and_has_no_window():
    inputs = SERVE["latent"].draw(CPU, torch.float32)
    total = inputs.caches[0][0].view(torch.int32).sum(dtype=torch.int32)
    assert floor.bind_floor(SERVE["latent"], inputs).call() == total
    with pytest.raises(Unavailable, match="window"):
        floor.bind_floor(SERVE["window"], inputs)


def test_a_cascade_reads_the_prefix_in_one_sequence(monkeypatch):
    seen, run, problem = [], paged.run, SERVE["shared"]
    monkeypatch.setattr(paged, "run", lambda call, *outputs: (seen.append(call.seq_lens.tolist()), run(call, *outputs)))
    inputs = problem.draw(CPU, torch.float32)
    assert Reference(problem, inputs).check(headlong_cascade("torch", problem, inputs).call()) < 1e-5
    assert seen == [[32], [38, 18]]


def test_a_sampled_check_sees_both_ends_of_each_sequence_and_any_nan():
    problem = DRAFTS._replace(lengths=(200, 200), query_lengths=(128, 128))
    inputs = problem.draw(CPU, torch.float32)
    right = headlong.paged_attention(inputs.q, *inputs.caches[0], inputs.seq_lens, inputs.block_table)
    reference = Reference(problem, inputs, sampled=True)
    assert reference.check(right) < 1e-5
    assert len(reference.expected["the output"]) == 2 * 16
    for row, factor in (((0, 0, 3), 1.1), ((0, 127, 0), 1.1), ((1, 63, 1), 1.1), ((1, 1, 2), torch.nan)):
        out = right.clone()
        out[row] *= factor
        with pytest.raises(WrongOutput):
            reference.check(out)


def test_the_sweep_draws_each_cache_once(monkeypatch):
    drawn, draw = [], PagedProblem.draw
    monkeypatch.setattr(PagedProblem, "draw", lambda problem, *rest: (drawn.append(problem), draw(problem, *rest))[1])
    assert [measure(["headlong"])["headlong"].status for measure in sweep.table(ON_CPU).rows.values()] == ["ok"] * 10
    assert [problem.lengths for problem in drawn] == [(32,), (128,), (32, 32), (128, 128)]
