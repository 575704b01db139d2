"""Ring and Ulysses attention against the oracle, in real processes."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import headlong
from headlong._backends.selection import BACKENDS, _load
from headlong._ops import launch_cache
from headlong.distributed import _ring, ring_attention, shard, ulysses_attention, unshard
from tests.distributed.ranks import GROUPS, compare, problem

both = pytest.mark.parametrize("function", [ring_attention, ulysses_attention], ids=["ring", "ulysses"])
EVERYTHING = {"causal": True, "window": 9, "sinks": True, "softcap": 3.0, "scale": 0.4}

CASES = {
    "plain": ({}, {}),
    "causal": ({}, {"causal": True}),
    "everything": ({"dims": (24, 8)}, EVERYTHING),
    "causal-sinks": ({"heads": (8, 4)}, {"causal": True, "sinks": True, "deterministic": True}),
    "two-sided-window": ({}, {"window": (2, 1)}),
    "window-of-one": ({}, {"window": 1, "sinks": True}),
    "right-window": ({"batch": 1}, {"window": (None, 7)}),
    "one-kv-head": ({"heads": (4, 1)}, {"causal": True}),
    "kv-heads-that-straddle-ranks": ({"heads": (12, 3)}, {"causal": True, "sinks": True}),
    "odd-shards": ({"lengths": (20, 20)}, {"causal": True, "window": 7}),
    "one-token-a-rank": ({"lengths": (4, 4)}, {"causal": True}),
    "fewer-queries": ({"lengths": (8, 28)}, {"causal": True}),
    "rows-that-see-nothing": ({"lengths": (28, 8)}, {"causal": True}),
    "rows-that-see-a-sink": ({"lengths": (28, 8)}, {"causal": True, "sinks": True}),
    "no-batch": ({"batch": 0}, {"causal": True}),
    "no-tokens": ({"lengths": (0, 0)}, {"causal": True}),
    "no-keys": ({"lengths": (8, 0)}, {"sinks": True}),
    "fp32": ({"dtype": torch.float32}, EVERYTHING),
    "bf16": ({"dtype": torch.bfloat16, "lengths": (96, 96)}, {"causal": True}),
    "fp16": ({"dtype": torch.float16, "heads": (4, 1)}, EVERYTHING),
}


@both
@pytest.mark.parametrize("ranks", ["two_ranks", "four_ranks"])
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match(request, ranks, function, name):
    for layout in ("zigzag", "contiguous"):
        request.getfixturevalue(ranks)(compare, function, *CASES[name], layout)


def in_groups(function, size):
    if size == 3 and dist.get_rank() == 0:
        with pytest.raises(ValueError, match="group does not hold this process, rank 0"):
            function(*problem()[:3], group=GROUPS[3])
        return
    seed = 10 * dist.get_process_group_ranks(GROUPS[size])[0]  # each group has its own sequence
    for options in ({"causal": True}, EVERYTHING):
        compare(function, {"heads": (6, 2), "seed": seed}, options, group=GROUPS[size])


@both
@pytest.mark.parametrize("size", [1, 2, 3])
def test_groups_work_side_by_side(four_ranks, function, size):
    four_ranks(in_groups, function, size)


def one_gradient_at_a_time(function):
    *tensors, dout = (shard(x) for x in problem())
    tensors.append(torch.arange(4, dtype=torch.float64))

    def gradients(*places):
        q, k, v, sinks = leaves = [x.clone().requires_grad_(place in places) for place, x in enumerate(tensors)]
        out = function(q, k, v, sinks=sinks, window=(7, 2))
        return torch.autograd.grad(out, [leaves[place] for place in places], dout)

    torch.testing.assert_close([gradients(place)[0] for place in range(4)], list(gradients(0, 1, 2, 3)), rtol=0, atol=0)


@both
def test_only_some_inputs_need_a_gradient(four_ranks, function):
    four_ranks(one_gradient_at_a_time, function)


def with_lazy_tensors(function):
    """The gradient of `sgn` is a ZeroTensor, which has no memory. A negated view's memory holds its negatives."""
    q, k, v, _ = (shard(x).requires_grad_() for x in problem())
    out = function(q, k, v, causal=True)
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sgn().sum(), (q, k, v)))
    assert torch.equal(function(q, torch._neg_view(-k), v, causal=True), out)
    assert not function(q, k, torch._efficientzerotensor(v.shape, dtype=v.dtype)).any()
    assert not unshard(torch._efficientzerotensor(v.shape)).any()


@both
def test_a_tensor_travels_by_its_values_and_not_its_memory(four_ranks, function):
    four_ranks(with_lazy_tensors, function)


def positions(length, layout):
    return shard(torch.arange(length), 0, layout=layout).tolist()


def test_the_layouts_are_as_documented(four_ranks):
    assert four_ranks(positions, 8, "contiguous") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert four_ranks(positions, 16, "zigzag") == [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    assert four_ranks(positions, 12, "zigzag") == [[0, 10, 11], [1, 8, 9], [2, 6, 7], [3, 4, 5]]


def round_trips():
    for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64):
        whole = (torch.arange(4 * 8 * 12).view(4, 8, 12) % 7).to(dtype)
        for dim in (0, 1, -1):
            for layout in ("zigzag", "contiguous"):
                part = shard(whole, dim, layout=layout)
                assert part.untyped_storage().nbytes() == whole.nbytes // 4  # so the whole can be freed
                assert torch.equal(unshard(part, dim, layout=layout), whole)
    assert unshard(torch.tensor(dist.get_rank()).expand(1), 0, layout="contiguous").tolist() == [0, 1, 2, 3]

    whole = torch.zeros(1, 8, requires_grad=True)
    shard(whole).sum().backward()
    assert whole.grad[0].nonzero().flatten().tolist() == [dist.get_rank(), 7 - dist.get_rank()]


def test_unshard_undoes_shard(four_ranks):
    four_ranks(round_trips)


def cancelling_shares(function):
    """Each rank's partial dv is near ±32 and their sum is 1/64, which 16-bit partials or sums would lose."""
    q, k, v, _ = (torch.zeros_like(x) for x in problem(1, (8, 8), (4, 1), dtype=torch.bfloat16))
    dout = torch.zeros_like(q)
    dout[0, 0, 0], dout[0, 1, 0], dout[0, 7, 3] = 256, 0.125, -256
    q, k, v, dout = (shard(x, layout="contiguous") for x in (q, k, v, dout))
    function(q, k, v.requires_grad_(), layout="contiguous").backward(dout)
    return v.grad.unique().tolist()


@both
def test_gradients_are_summed_in_fp32(four_ranks, function):
    assert four_ranks(cancelling_shares, function) == [[1 / 64]] * 4


def cancelling_outputs():
    q, k, v, _ = (torch.zeros_like(x) for x in problem(1, (8, 8), dtype=torch.bfloat16))
    v[0, 0], v[0, 1], v[0, 7] = 256, 0.125, -256
    out = ring_attention(*(shard(x, layout="contiguous") for x in (q, k, v)), layout="contiguous")
    return out.unique().tolist()


def test_outputs_are_merged_in_fp32(four_ranks):
    assert four_ranks(cancelling_outputs) == [[1 / 64]] * 4


def with_the_rest_of_pytorch(function):
    def attend(q, k, v):
        return function(q, k, v, causal=True)

    def results(run, dtype=torch.float32):
        leaves = [shard(x).to(dtype).requires_grad_() for x in problem(dtype=torch.bfloat16)[:3]]
        out = run(*leaves)
        return out, *torch.autograd.grad(out.sum(), leaves)

    expected = results(attend)
    for run in (lambda *x: checkpoint(attend, *x, use_reentrant=False), torch.compile(attend, backend="eager")):
        torch.testing.assert_close(results(run), expected, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(attend(*(shard(x).float() for x in problem(dtype=torch.bfloat16)[:3])), expected[0])

    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = results(attend)
        # A forward pass in fp32 keeps fp32 in a backward pass that starts under autocast.
        torch.testing.assert_close(results(torch.autocast("cpu", enabled=False)(attend)), expected, rtol=0, atol=0)
    narrow, *narrow_gradients = results(attend, torch.bfloat16)
    torch.testing.assert_close([out, *gradients], [narrow, *(x.float() for x in narrow_gradients)], rtol=0, atol=0)


@both
def test_autocast_checkpoints_and_compiled_callers(two_ranks, function):
    two_ranks(with_the_rest_of_pytorch, function)


POLICIES = {
    "attention": lambda op: op is torch.ops.headlong.attention.default,
    "headlong": lambda op: op.namespace == "headlong",
    "everything": lambda op: True,
}


def with_selective_checkpoints(function, layout, options, name):
    """How many outputs of attention the policy saved."""
    *tensors, dout = (shard(x, layout=layout) for x in problem())
    leaves = [x.requires_grad_() for x in (*tensors, torch.arange(4, dtype=torch.float64))]
    saved = []

    def policy(context, op, *arguments, **keywords):
        saved.append(POLICIES["attention"](op))
        return POLICIES[name](op)

    def attend(q, k, v, sinks):
        return function(q, k, v, sinks=sinks, **options).sin()

    out = checkpoint(
        attend, *leaves, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
    )
    gradients = [torch.autograd.grad(result, leaves, dout) for result in (out, attend(*leaves))]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    return sum(saved)


@both
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpoints_give_the_same_gradients(four_ranks, function, policy):
    for layout, options in (("zigzag", {"causal": True}), ("zigzag", {"window": 3}), ("contiguous", {"window": 3})):
        assert all(four_ranks(with_selective_checkpoints, function, layout, options, policy))


def copies_of_the_output():
    q, k, v, _ = (shard(x) for x in problem())
    with mock.patch.object(_ring, "_replace_rows", wraps=_ring._replace_rows) as copy:
        ring_attention(q, k, v, causal=True)
        plain = copy.call_count
        with FlopCounterMode(display=False):
            ring_attention(q, k, v, causal=True)
    return plain, copy.call_count


def test_the_ring_copies_its_output_only_under_a_dispatch_mode(four_ranks):
    plain, under_a_mode = zip(*four_ranks(copies_of_the_output), strict=True)
    assert not any(plain)
    assert any(under_a_mode)


def served(function, *arguments):
    """The back ends that ran each operation."""
    launch_cache.clear()
    with ExitStack() as stack:
        spies = {
            (backend, operation): stack.enter_context(mock.patch.object(module, "run", wraps=module.run))
            for backend in BACKENDS
            for operation in ("forward", "backward", "merge")
            if not isinstance(module := _load(backend, operation), str)
        }
        function(*arguments)
    return {key for key, spy in spies.items() if spy.called}


def forced_in_the_forward_alone(function):
    q, k, v, _ = (shard(x) for x in problem(dtype=torch.float32))
    with headlong.use_backend("torch"):
        out = function(q.requires_grad_(), k, v)
    with headlong.use_backend("cuda"):  # which would refuse these tensors
        out.sum().backward()


@both
def test_the_backward_pass_keeps_the_forced_back_end(two_ranks, function):
    for ran in two_ranks(served, forced_in_the_forward_alone, function):
        assert {("torch", "forward"), ("torch", "backward")} <= ran
