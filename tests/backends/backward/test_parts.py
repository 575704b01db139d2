"""Gradients of attention that is computed in parts: through `merge_states`, and as ring attention works them out."""

import math
from itertools import pairwise

import pytest
import torch

import headlong
from tests.backends.test_merge import parts
from tests.gradients import through_autograd, upstream
from tests.inputs import Case, attend, indices, poison, randn
from tests.oracle import assert_gradients_match, assert_same_bits, merge_states

WHOLE = Case("whole", 70, 200, {"causal": True, "window": 120, "sinks": (2,)}, batch=1, heads=(2, 1))
EDGES = (0, 40, 170, 200)  # the first queries see none of the last part, and the last queries none of the first
IN_FLOAT32 = {"out_dtype": torch.float32, "return_lse": True}


def split(k, v, sinks, **shared):
    return [
        shared | {"k": k[:, a:b], "v": v[:, a:b], "sinks": None if a else sinks, "q_offset": 130 - a}
        for a, b in pairwise(EDGES)
    ]


def merged(calls):
    return headlong.merge_states(*zip(*(attend(**call | IN_FLOAT32) for call in calls), strict=True))


@pytest.mark.slow_to_interpret
def test_autograd_through_parts_and_their_merge(backend):
    arguments = WHOLE.build(backend.device, backend.dtype)
    dout, dlse = upstream(arguments, with_dlse=True)
    _, gradients = through_autograd(arguments, dout.float(), dlse, lambda **whole: merged(split(**whole)))
    assert_gradients_match(gradients, dout, **arguments, dlse=dlse)
    assert backend.runs == ["forward"] * 3 + ["merge"] + ["backward"] * 3


@pytest.mark.parametrize("rounded", [False, pytest.param(True, marks=pytest.mark.slow_to_interpret)])
def test_a_ring_gives_each_part_the_whole_output_and_lse(backend, rounded):
    arguments = WHOLE.build(backend.device, backend.dtype)
    dout, dlse = upstream(arguments, with_dlse=True)
    calls = split(**arguments)
    out, lse = merged(calls)
    results = {"out": out.to(backend.dtype) if rounded else out, "lse": lse, "dlse": dlse, "grad_dtype": torch.float32}
    poison(backend.device)
    dqs, dks, dvs = zip(*(headlong.attention_backward(dout, **call, **results) for call in calls), strict=True)
    gradients = sum(dqs), torch.cat(dks, 1), torch.cat(dvs, 1)
    assert_gradients_match(gradients, dout, **arguments, dlse=dlse, grad_dtype=torch.float32)
    assert not dqs[2][:, :40].any()
    assert not dqs[0][:, 29:].any()


@pytest.mark.slow_to_interpret
def test_a_packed_ring_in_which_a_part_has_none_of_a_sequence(backend):
    case = Case("whole", [150, 9, 70], [260, 30, 140], {"causal": True, "q_offset": [110, 21, 70]}, margins=(2, 3))
    arguments = case.build(backend.device, backend.dtype)
    dout, _ = upstream(arguments)
    out, lse = attend(**arguments, return_lse=True)
    middle = indices([131, 0, 140], backend.device)
    shares = [
        headlong.attention_backward(dout, out=out, lse=lse, grad_dtype=torch.float32, **arguments | {name: middle})
        for name in ("key_end", "key_start")
    ]
    assert_gradients_match(list(map(sum, zip(*shares, strict=True))), dout, **arguments, grad_dtype=torch.float32)


def merge_gradients(function, outs, lses, dout, dlse):
    leaves = [tensor.detach().requires_grad_() for tensor in (*outs, *lses)]
    out, lse = function(leaves[: len(outs)], leaves[len(outs) :])
    return torch.autograd.grad((out, lse), leaves, (dout.to(out), dlse.to(lse)))


@pytest.mark.parametrize("shape", [(2, 37, 3, 64), (75, 2, 64)], ids=["dense", "packed"])
def test_a_merge_s_gradients(backend, shape):
    outs, lses = parts(backend, 3, shape)
    outs[1] = outs[1].float()
    lses = [lse + 1000 for lse in lses]  # which would overflow an exponential
    upstreams = randn(*shape, seed=7), randn(*lses[0].shape, seed=8)
    gradients = merge_gradients(headlong.merge_states, outs, lses, *upstreams)
    # The oracle works in fp64, and autograd rounds its gradients once, to their inputs' dtypes.
    for gradient, exact in zip(gradients, merge_gradients(merge_states, outs, lses, *upstreams), strict=True):
        torch.testing.assert_close(gradient, exact)


def test_empty_parts_of_a_merge_get_no_gradient_whatever_they_hold(backend):
    (out, ignored), (lse, _) = parts(backend, 2, (2, 5, 3, 64))
    dout, dlse = (randn(*like.shape, seed=7).to(like) for like in (out, lse))
    nothing = torch.full_like(lse, -math.inf)
    # In the first sequence both parts are empty, and even the incoming gradients are NaN.
    lse[0] = -math.inf
    out[0] = dout[0] = dlse[0] = math.nan
    expected = dout.nan_to_num(0), torch.zeros_like(out), dlse.nan_to_num(0), torch.zeros_like(lse)
    for filler in (0, math.nan, math.inf):
        outs = [out, ignored.fill_(filler)]
        assert_same_bits(merge_gradients(headlong.merge_states, outs, [lse, nothing], dout, dlse), expected)
