"""What `varlen_attention` refuses of an `out`, and when it repeats a call that has one."""

import pytest
import torch

import headlong
from headlong._backends.torch import forward
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from tests.inputs import indices, randn
from tests.ops.refusals import assert_refused

SHAPE = 5, 2, 8


def arguments():
    q, k, v, out = (randn(*SHAPE, seed=seed) for seed in range(4))
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": indices([0, 2, 5]), "sinks": randn(2), "out": out}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out": [0]}, TypeError, "out has type list"),
        ({"out": torch.zeros(5, 2, 6)}, ValueError, "out has shape [5, 2, 6]; ...of v, here [5, 2, 8]"),
        ({"out": torch.zeros(SHAPE).double()}, TypeError, "out has dtype torch.float64"),
        ({"out_dtype": torch.float16}, TypeError, "out has dtype ...it must be torch.float16"),
        ({"out_scale": 2.0}, ValueError, "for torch.float32 output it must be None"),
        ({"out": torch.zeros(SHAPE, device="meta")}, ValueError, "out is on meta"),
        ({"out": torch.zeros(8).expand(SHAPE)}, ValueError, "out is expanded"),
        ({"out": torch.zeros(6, 8).unfold(0, 2, 1).mT}, ValueError, "out overlaps itself"),
    ],
)
def test_a_bad_out_is_refused(monkeypatch, changes, error, message):
    assert_refused(monkeypatch, headlong.varlen_attention, arguments() | changes, error, message)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "out"])
def test_out_is_refused_only_where_a_gradient_would_be_recorded(monkeypatch, name):
    given = arguments()
    expected = headlong.varlen_attention(**given | {"out": None})
    given[name].requires_grad_()
    with torch.no_grad():
        assert headlong.varlen_attention(**given).equal(expected)
    message = f"{name} needs a gradient, and calls with out record none"
    assert_refused(monkeypatch, headlong.varlen_attention, given, ValueError, message)


@pytest.mark.usefixtures("fresh_compiler")
def test_an_out_that_enters_a_compiled_call_beside_a_view_of_its_buffer_is_refused():
    q, out = torch.zeros(5, 2, 2, 8).unbind(1)
    with pytest.raises(Exception, match="out and another input enter a compiled function"):
        torch.compile(headlong.varlen_attention, fullgraph=True, backend="eager")(**arguments() | {"q": q, "out": out})


def test_a_repeat_writes_to_its_own_out_unless_that_overlaps_an_input(monkeypatch, request):
    """A CPU poses as a GPU, and the back end notes each repeat."""
    seen = []
    monkeypatch.setattr(forward, "run", lambda call, out, lse: Repeat([call.q, call.k, call.v, out], seen.append))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    request.addfinalizer(launch_cache.clear)
    first, second = arguments(), arguments()
    headlong.varlen_attention(**first)
    assert headlong.varlen_attention(**second) is second["out"]
    assert second["out"]._version == 1
    for name in "qkv":
        whole = torch.zeros(6, 2, 8)
        headlong.varlen_attention(**second | {name: whole[:5], "out": whole[1:]})
    assert seen == [tuple(second[name].data_ptr() for name in ("q", "k", "v", "out"))]
