"""The rows under eager autograd time the pass that they name, and check it."""

import pytest
import torch

from headlong._backends.torch import backward
from headlong._bench import overhead
from tests.bench.test_models import ON_CPU


@pytest.fixture
def rows(monkeypatch, one_thread):
    monkeypatch.setattr(overhead, "HOST_ROUNDS_FACTOR", 1)
    return next(table.rows for table in overhead.tables(ON_CPU) if table.name == "autograd")


@pytest.mark.parametrize(("row", "seen"), [("forward", (True, False)), ("backward", (True, True))])
def test_the_timed_call_is_recorded_and_may_change_threads(rows, monkeypatch, row, seen):
    def host_burst(call, device):
        result = call()
        is_backward = isinstance(result, tuple)
        calls.append((torch.autograd.is_multithreading_enabled() if is_backward else result.requires_grad, is_backward))
        return 1e-6

    calls = []
    monkeypatch.setattr(overhead, "host_burst", host_burst)
    assert rows[f"autograd-{row}"](["torch"])["torch"].status == "ok"
    assert set(calls) == {seen}


def test_a_wrong_gradient_is_not_timed(rows, monkeypatch):
    monkeypatch.setattr(backward, "run", lambda call, gradients: [each.zero_() for each in gradients[:3]] and None)
    assert rows["autograd-backward"](["torch"])["torch"].status == "wrong"
