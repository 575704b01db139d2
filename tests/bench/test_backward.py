"""The backward suite's rows, and that no wrong gradient gets a time."""

import math
from functools import partial

import pytest
import torch

from headlong._bench import backward
from headlong._bench.backward import FORWARDS, bind_backward
from headlong._bench.candidates import bind_headlong
from headlong._bench.problems import Problem
from headlong._bench.reference import GradientReference, WrongOutput
from headlong._bench.results import Settings
from tests import oracle
from tests.bench.test_checks import CPU, PROBLEMS, each_problem

pytestmark = pytest.mark.usefixtures("one_thread")


def draw(problem, device=CPU, dtype=torch.float32):
    inputs = problem.draw(device, dtype)
    dout = torch.randn(inputs.q.shape, generator=torch.Generator().manual_seed(1)).to(inputs.q)
    return inputs, dout, GradientReference(problem, inputs, dout)


def exact_gradients(problem, inputs, dout, **changes):
    found = oracle.gradients(dout, *inputs, **{"causal": problem.causal, "window": problem.window, **changes})
    return [found[name].to(dout.dtype).contiguous() for name in "qkv"]


def test_the_rows_on_a_gpu():
    dense, packed, windowed = backward.tables(Settings(torch.device("cuda"), torch.bfloat16, 1))
    assert list(dense.rows) == [
        *(f"{size}-32/8-128-causal" for size in ("16x1k", "4x4k", "1x16k")),
        "4x4k-32/8-128-full",
        "4x4k-32/1-128-causal",
        "4x4k-32/8-64-causal",
        "4x4k-16/8-256-causal",
    ]
    assert list(packed.rows) == ["packed-32/8-128-causal"]
    assert list(windowed.rows) == ["1x16k-32/8-128-window1k"]
    for table, peers in ((dense, {"fa2", "cudnn"}), (packed, set()), (windowed, {"flex"})):
        assert {"cuda", "cuda-deterministic", "triton", "fa4", *peers} <= set(table.candidates) <= set(FORWARDS)


@each_problem
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_check_passes_right_gradients_and_no_others(problem, dtype, monkeypatch):
    monkeypatch.setattr("headlong._bench.reference.QUERIES_AT_ONCE", 32)
    inputs, dout, reference = draw(problem, CPU, dtype)
    right = exact_gradients(problem, inputs, dout)
    assert reference.check(right) <= torch.finfo(dtype).eps

    others = [
        exact_gradients(problem, inputs, dout, **changes)
        for changes in ({"causal": not problem.causal}, {"window": 17}, {"scale": 0.19})
    ]
    for place, name in enumerate(("dq", "dk", "dv")):
        one_nan, last_row_missing = right[place].clone(), right[place].clone()
        one_nan.view(-1)[777] = math.nan
        last_row_missing.view(-1, problem.head_dim)[-1] = 0
        mistakes = [one_nan, last_row_missing, right[place] * 1.05, right[place].transpose(-2, -3)]
        for mistake in mistakes + [other[place] for other in others]:
            with pytest.raises(WrongOutput, match=name):
                reference.check([*right[:place], mistake, *right[place + 1 :]])


@each_problem
@pytest.mark.slow_to_interpret
def test_the_check_passes_a_back_end_whose_backward_alone_is_called(backend, problem):
    inputs, dout, reference = draw(problem, torch.device(backend.device), backend.dtype)
    bound = bind_backward(FORWARDS[backend.name], problem, inputs, dout)
    with bound.context():
        assert reference.check(bound.call()) > 0
    assert backend.runs == ["forward", "backward"]


def test_a_compiled_backward_runs_many_times(fresh_compiler):
    def bind(problem, inputs):
        bound = FORWARDS["sdpa"](problem, inputs)
        return bound._replace(call=torch.compile(lambda: bound.call(), backend="aot_eager", fullgraph=True))

    inputs, dout, reference = draw(PROBLEMS[0])
    bound = bind_backward(bind, PROBLEMS[0], inputs, dout)
    with bound.context():
        assert all(reference.check(bound.call()) > 0 for _ in range(2))


@pytest.mark.gpu
def test_a_backward_is_timed_in_a_graph():
    settings = Settings(torch.device("cuda"), torch.float16, 1)
    results = backward._measure(Problem((256, 256), 4, 2, 64), settings, 1e9, ["triton", "sdpa"])
    assert [result.status for result in results.values()] == ["ok", "ok"], results


def test_only_right_candidates_are_timed(monkeypatch):
    def with_hook_on_k(hook, problem, inputs):
        inputs.k.register_hook(hook)
        return bind_headlong("torch", problem, inputs)

    def unsteady(dk):
        return dk * (1 + 1e-6 * torch.rand_like(dk))

    monkeypatch.setitem(FORWARDS, "wrong", partial(with_hook_on_k, lambda dk: 2 * dk))
    monkeypatch.setitem(FORWARDS, "unsteady", partial(with_hook_on_k, unsteady))
    monkeypatch.setitem(FORWARDS, "unsteady-deterministic", FORWARDS["unsteady"])
    monkeypatch.setitem(FORWARDS, "torch-deterministic", partial(bind_headlong, "torch", deterministic=True))
    names = ["wrong", "unsteady", "unsteady-deterministic", "torch-deterministic", "cuda-deterministic"]
    results = backward._measure(PROBLEMS[0], Settings(CPU, torch.float32, 2), 1e9, names)
    assert [(result.status, len(result.samples)) for result in results.values()] == [
        ("wrong", 0),
        ("ok", 2),
        ("wrong", 0),
        ("ok", 2),
        ("unavailable", 0),
    ]
    assert "back end: torch" in results["torch-deterministic"].note


def test_a_backward_counts_five_gemms_to_the_forwards_two(monkeypatch):
    monkeypatch.setattr("headlong._bench.timing.cpu_burst", lambda call, seconds: 0.5)
    results = backward._measure(PROBLEMS[1], Settings(CPU, torch.float32, 1), 1, ["sdpa"])
    assert results["sdpa"].value == 5 * 2 * 32 * 4 * (2 * 70 * 70) / 0.5
