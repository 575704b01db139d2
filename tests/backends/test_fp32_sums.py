"""Where the order of a sum decides the error in fp32, the torch back end is about as accurate as plain attention."""

import statistics

import pytest
import torch

from tests import oracle
from tests.gradients import through_autograd, upstream
from tests.inputs import Case


@pytest.mark.only_on("torch-cpu")
@pytest.mark.parametrize(
    ("queries", "keys", "group", "size"),
    [(1, 200, 8, 6), (64, 100, 1, 40), (116, 2, 32, 1)],
    ids=["few_rows_of_many_heads", "a_coarse_lse", "many_rows_over_few_keys"],
)
def test_the_usual_error_is_that_of_plain_attention(backend, queries, keys, group, size):
    ratios = []
    for draw in range(15):
        arguments = Case(str(draw), queries, keys, batch=1, heads=(group, 1), dims=(128, 128)).build(
            dtype=torch.float32
        )
        arguments["q"] *= size
        dout, _ = upstream(arguments)
        exact = oracle.gradients(dout, **arguments)["v"]
        ours, plain = (through_autograd(arguments, dout, **how)[1]["v"] for how in ({}, {"function": plain_attention}))
        ratios.append(float((ours - exact).abs().max() / (plain - exact).abs().max()))
    assert statistics.median(ratios) < 1.5


def plain_attention(q, k, v):
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    return ((q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v).transpose(1, 2)
