"""The arithmetic from clocks to ratios, on a simulated GPU."""

import contextlib
import gc
import types

import pytest

from headlong._bench import timing
from headlong._bench.results import Measured, Result, Table


class SimulatedCuda:
    """As much of `torch.cuda` as `GraphBurst` uses. Work moves the clock on, unless a graph is capturing it."""

    def __init__(self):
        self.milliseconds, self.capturing, self.current = 0.0, None, "default"

    def work(self, milliseconds):
        if self.capturing is None:
            self.milliseconds += milliseconds
        else:
            self.capturing.milliseconds += milliseconds

    def Stream(self):
        return types.SimpleNamespace(wait_stream=lambda other: None)

    def current_stream(self):
        return self.current

    def default_stream(self):
        return "default"

    stream = contextlib.nullcontext

    def CUDAGraph(self):
        graph = types.SimpleNamespace(milliseconds=0.0, replay=lambda: self.work(graph.milliseconds))
        return graph

    @contextlib.contextmanager
    def graph(self, graph, stream):
        assert stream != "default"
        assert not gc.isenabled()
        self.capturing, self.captured_on = graph, stream
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.milliseconds)
        return event


@pytest.mark.parametrize("milliseconds", [0.002, 0.25, 2.9, 50])
@pytest.mark.parametrize(("period", "brief"), [(1, False), (7, True), (64, False)])
def test_a_burst_gives_the_seconds_of_one_call_in_whole_periods(milliseconds, period, brief, monkeypatch):
    cuda = SimulatedCuda()
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(cuda=cuda))
    burst = timing.GraphBurst(lambda: cuda.work(milliseconds), period, rest=0, brief=brief)
    assert gc.isenabled()
    assert burst() == pytest.approx(milliseconds / 1e3)
    before = cuda.milliseconds
    burst.replay()
    assert round((cuda.milliseconds - before) / milliseconds) % period == 0


def test_a_graph_is_captured_on_the_stream_where_autograd_will_run(monkeypatch):
    cuda = SimulatedCuda()
    cuda.current = "the forward's"
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(cuda=cuda))
    timing.GraphBurst(lambda: cuda.work(1), rest=0)
    assert cuda.captured_on == "the forward's"


def test_each_candidate_goes_first_in_turn():
    clock = iter(range(9))
    samples = timing.interleave(dict.fromkeys("abc", lambda: next(clock)), 3)
    assert samples == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


def test_ratios_are_of_medians_on_the_rows_that_both_serve():
    rows = {
        "first": {"cuda": Result("ok", [1, 8, 900]), "fa3": Result("ok", [1]), "fa4": Result("unavailable")},
        "second": {"cuda": Result("ok", [1]), "fa3": Result("ok", [2]), "fa4": Result("unavailable")},
        "third": {"cuda": Result("ok", [5]), "fa3": Result("wrong"), "fa4": Result("unavailable")},
    }
    measured = Measured("forward", Table("forward", "Forward", "TFLOP/s", {}, ()), rows)
    (ratio,) = measured.ratios()
    assert ratio == ("cuda", "fa3", {"first": 8, "second": 0.5})
    assert ratio.geometric_mean == pytest.approx(2)
    assert not measured.faulty  # the wrong one is a peer


def test_speedups_are_over_each_peer_and_over_each_row_s_fastest():
    times = {"first": (4, 1, 8, 6, 2), "second": (2, 1, 1, None, 8), "third": (3, 1, None, None, 3)}
    names = "headlong", "floor", "cudnn", "fa3", "headlong-base"
    rows = {
        row: {name: Result("ok", [time]) if time else Result("wrong") for name, time in zip(names, each, strict=True)}
        for row, each in times.items()
    }
    measured = Measured("models", Table("serve", "Serving", "µs", {}, (), speedups=True), rows)
    assert {measured.name(ratio): list(ratio.rows.values()) for ratio in measured.ratios()} == {
        "floor/headlong": [1 / 4, 1 / 2, 1 / 3],
        "cudnn/headlong": [2, 0.5],
        "fa3/headlong": [1.5],
        "headlong-base/headlong": [0.5, 4, 1],
        "best/headlong": [1.5, 0.5],
    }
    assert not measured.faulty
    rows["third"]["headlong"] = Result("wrong")
    assert measured.faulty


def test_a_back_end_is_divided_by_its_own_base_only():
    times = {"cuda": 6, "cuda-base": 4, "triton": 10, "triton-base": 5}
    rows = {"row": {name: Result("ok", [time]) for name, time in times.items()}}
    ratios = Measured("decode", Table("drafts", "Drafts", "µs", {}, ()), rows).ratios()
    assert ratios == [("cuda", "cuda-base", {"row": 1.5}), ("triton", "triton-base", {"row": 2})]


def test_the_deterministic_mode_is_ours_and_divides_its_own_back_end_only():
    row = {"cuda": Result("ok", [6]), "cuda-deterministic": Result("ok", [4]), "triton": Result("ok", [2])}
    measured = Measured("backward", Table("backward", "Backward", "TFLOP/s", {}, ()), {"row": row})
    assert measured.ratios() == [("cuda", "cuda-deterministic", {"row": 1.5})]
    row["cuda-deterministic"] = Result("wrong")
    assert measured.faulty
