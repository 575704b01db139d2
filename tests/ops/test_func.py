"""`torch.func`'s reverse-mode transforms give what autograd gives."""

import math

import pytest
import torch

import headlong
from tests.gradients import through_autograd, trainable, upstream
from tests.inputs import Case, attend, randn
from tests.oracle import assert_same_bits
from tests.step_inputs import RotateCase

DENSE = Case("dense", 5, 7, {"causal": True, "bias": (5, 7), "sinks": (4,), "return_lse": True}, dims=(8, 8))
PACKED = Case("packed", [2, 5], None, {"return_lse": True}, dims=(8, 8))
ROTATIONS = [
    RotateCase("norm_and_rope", (2, 3), dim=16, positions="column"),
    RotateCase("norm", (3,), dim=16, rotary_dim=0),
    RotateCase("rope", (2, 3), dim=16, norm=False, positions="column"),
]


def merging(device="cpu", dtype=torch.float32):
    """A function of tensors, and the tensors: three parts of mixed dtypes, the last with an empty head."""
    dtypes = dtype, torch.float32, dtype
    outs = [randn(2, 3, 2, 8, dtype=one, device=device, seed=seed) for seed, one in enumerate(dtypes)]
    lses = [randn(2, 2, 3, device=device, seed=seed) for seed in (3, 4, 5)]
    outs[2][:, :, 1], lses[2][:, 1] = math.nan, -math.inf
    return lambda *parts: headlong.merge_states(parts[:3], parts[3:]), (*outs, *lses)


def rotating(case, device="cpu", dtype=torch.float32):
    """Likewise, of q, k and any weights."""
    arguments = case.build(device, dtype)

    def rotate(q, k, *weights):
        norm = headlong.QKNorm(*weights) if weights else None
        return headlong.qk_norm_rope(**arguments | {"q": q, "k": k, "norm": norm})

    weights = (arguments["norm"].q_weight, arguments["norm"].k_weight) if case.norm else ()
    return rotate, (arguments["q"], arguments["k"], *weights)


def check_vjp(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    expected = function(*leaves)
    seeds = tuple(randn(*one.shape, dtype=one.dtype, device=one.device, seed=9) for one in expected)
    gradients = torch.autograd.grad(expected, leaves, seeds)
    result, pull_back = torch.func.vjp(function, *inputs)
    assert_same_bits(result, expected)
    assert_same_bits(pull_back(seeds), gradients)
    with torch.no_grad():
        assert_same_bits(pull_back(seeds), gradients)


def loss_of_first(function, inputs):
    """A number that depends on the first input through the first output alone, and that input."""
    return lambda first: function(first, *inputs[1:])[0].square().sum(), inputs[0]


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


def test_vjp_of_attention_on_each_backend(backend):
    inputs = Case("plain", 5, dims=(16, 16)).build(backend.device, backend.dtype).values()
    check_vjp(lambda q, k, v: attend(q, k, v, return_lse=True, deterministic=True), inputs)


def test_vjp_of_merge_states(backend):
    check_vjp(*merging(backend.device, backend.dtype))


@pytest.mark.parametrize("case", ROTATIONS, ids=lambda case: case.name)
def test_vjp_of_qk_norm_rope(backend, case):
    check_vjp(*rotating(case, backend.device, backend.dtype))


def test_grad_jacrev_and_a_second_derivative_of_merge_states():
    loss, out = loss_of_first(*merging())
    (first,) = torch.autograd.grad(loss(leaf := out.detach().requires_grad_()), leaf, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), leaf)
    assert_same_bits(torch.func.grad(loss)(out), first)
    assert_same_bits(torch.func.jacrev(loss)(out), first)
    assert_same_bits(torch.func.grad(lambda out: torch.func.grad(loss)(out).sum())(out), second)


@pytest.mark.parametrize("case", ROTATIONS, ids=lambda case: case.name)
def test_grad_and_jacrev_of_qk_norm_rope_alone_and_with_vmap(case):
    loss, q = loss_of_first(*rotating(case))
    batch = torch.stack([q, -q]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(loss, batch)), batch)
    batch = batch.detach()
    assert_same_bits(torch.func.grad(loss)(q), expected[0])
    assert_same_bits(torch.func.jacrev(loss)(q), expected[0])
    assert_same_bits(torch.vmap(torch.func.grad(loss))(batch), expected)
    assert_same_bits(torch.func.grad(lambda batch: torch.vmap(loss)(batch).sum())(batch), expected)


def test_a_second_derivative_of_qk_norm_rope_is_refused():
    loss, q = loss_of_first(*rotating(ROTATIONS[0]))
    with pytest.raises(NotImplementedError, match="qk_norm_rope has no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).sum())(q)
