"""`torch.func`'s reverse-mode transforms give what autograd gives."""

import pytest
import torch

from tests.gradients import through_autograd, trainable, upstream
from tests.inputs import Case, attend
from tests.oracle import assert_same_bits

DENSE = Case("dense", 5, 7, {"causal": True, "bias": (5, 7), "sinks": (4,), "return_lse": True}, dims=(8, 8))
PACKED = Case("packed", [2, 5], None, {"return_lse": True}, dims=(8, 8))


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=lambda case: case.name)
def test_vjp(case):
    arguments = case.build()
    seeds = upstream(arguments, with_dlse=True)
    inputs = {name: arguments[name] for name in trainable(arguments)}
    result, pull_back = torch.func.vjp(lambda inputs: attend(**arguments | inputs), inputs)
    assert_same_bits((result, *pull_back(seeds)), through_autograd(arguments, *seeds))


def test_grad_and_jacrev_alone_and_with_vmap():
    arguments = DENSE.build(dtype=torch.float32) | {"return_lse": False}
    q = arguments["q"]

    def loss(q):
        return attend(**arguments | {"q": q}).sum()

    batch = torch.stack([q, -q])
    expected = torch.stack([through_autograd(arguments | {"q": one}, torch.ones_like(q))[1]["q"] for one in batch])
    assert_same_bits(torch.func.grad(loss)(q), expected[0])
    assert_same_bits(torch.func.jacrev(loss)(q), expected[0])
    assert_same_bits(torch.vmap(torch.func.grad(loss))(batch), expected)
    assert_same_bits(torch.func.grad(lambda batch: torch.vmap(loss)(batch).sum())(batch), expected)


def test_a_second_derivative_is_refused():
    q, k, v = Case("plain", 5, dims=(8, 8)).build().values()
    first = torch.func.grad(lambda q: attend(q, k, v).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda q: first(q).sum())(q)
