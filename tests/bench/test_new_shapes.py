"""A token count that is timed as new is new, and every timed call is checked."""

from collections import Counter

import pytest

import headlong
from headlong._bench import new_shapes, problems
from tests.bench.test_models import ON_CPU

FUNCTIONS = ["paged_attention", "attention_step", "store_kv"]
KNOWN = new_shapes.CPU_SHAPES.decodes + new_shapes._FIRST_CHUNK


@pytest.fixture(autouse=True)
def _few_copies_and_no_explanations(monkeypatch, one_thread):
    monkeypatch.setattr(problems, "MAX_COPIES", 2)
    monkeypatch.setattr(new_shapes, "explain_on", lambda backend, call: "")


def intercept(monkeypatch, function, wrapper):
    original = getattr(headlong, function)
    monkeypatch.setattr(headlong, function, lambda *values, **options: wrapper(original, *values, **options))


@pytest.mark.parametrize("grows", ["tokens", "batch"])
def test_no_two_calls_have_one_count_but_those_of_the_base(monkeypatch, grows):
    counts, batches = Counter(), set()

    def note(original, first, *others, **options):
        counts[len(first)] += 1
        batches.add(len(options.get("seq_lens", "12")))
        return original(first, *others, **options)

    for function in FUNCTIONS:
        intercept(monkeypatch, function, note)
    rows = [measure for row, measure in new_shapes.table(ON_CPU).rows.items() if row.endswith(grows)]
    for measure in rows:
        assert [result.status for result in measure(["torch", "headlong"]).values()] == ["ok"] * 4
    assert batches == ({2} if grows == "tokens" else counts.keys())
    assert counts.pop(KNOWN) == len(counts) == counts.total() == len(rows) * 2 * 2 * 3  # back ends, bursts and calls


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_timed_call_that_does_nothing_costs_the_time(monkeypatch, function):
    calls = []

    def skip_one(original, first, *others, **options):
        calls.extend([len(first)] * (len(first) != KNOWN))
        if len(first) == KNOWN or len(calls) != 5:
            original(first, *others, **options)

    intercept(monkeypatch, function, skip_one)
    results = new_shapes.table(ON_CPU).rows[f"{function}-new-tokens"](["torch", "floor"])
    found = {name: (result.status, len(result.samples)) for name, result in results.items()}
    assert found == {"torch": ("wrong", 0), "torch-base": ("ok", 1), "floor": ("unavailable", 0)}
