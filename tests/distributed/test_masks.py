"""Documents, `key_ranges` and ALiBi against the oracle, whether or not the hosts know the indices."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import headlong as hl
from headlong._ops import internal
from headlong.distributed import _ring, ring_attention, shard, ulysses_attention, unshard
from headlong.distributed._peers import Peers
from tests.distributed.ranks import GROUPS, both_forms, compare, problem, unread

paths = pytest.mark.parametrize(
    ("function", "indices"),
    [(ring_attention, nullcontext), (ring_attention, unread), (ulysses_attention, nullcontext)],
    ids=["ring", "ring-unread", "ulysses"],
)
SIZES = {"batch": 1, "lengths": (36, 36), "heads": (12, 2), "dims": (8, 36)}  # shards of 18, 12 or 9 tokens
DOCUMENTS = [0, 1, 1, 5, 27, 28, 28, 36]
EVERYTHING = {"cu_seqlens": DOCUMENTS, "key_ranges": (1, 4), "alibi_slopes": (1, 12), "dropout_p": 0.25}
EVERYTHING |= {"causal": True, "window": 14, "sinks": True, "softcap": 3.0}

# The ranks, the sizes and the options.
CASES = {
    "documents": (4, {}, {"cu_seqlens": DOCUMENTS, "causal": True}),
    "documents-both-ways": (3, {}, {"cu_seqlens": [0, 0, 7, 12, 31, 36, 36], "sinks": True}),
    "documents-and-padding": (4, {}, {"cu_seqlens": [5, 6, 20], "window": (9, 2), "sinks": True}),
    "no-documents": (2, {}, {"cu_seqlens": [3], "causal": True}),
    "one-token-a-rank": (3, {"lengths": (3, 3)}, {"cu_seqlens": [0, 1, 3], "key_ranges": (1, 2)}),
    "ranges": (2, {"batch": 2, "lengths": (10, 36)}, {"key_ranges": (2, 2), "causal": True}),
    "alibi": (3, {"batch": 2, "lengths": (15, 27)}, {"alibi_slopes": (2, 12)}),
    "everything-on-two": (2, {}, EVERYTHING),
    "everything-on-three": (3, {"dtype": torch.bfloat16}, EVERYTHING),
    "everything-on-four": (4, {}, EVERYTHING),
}


def in_both_layouts(function, indices, ranks, sizes, options):
    if ranks != 3 or dist.get_rank():
        for layout in ("zigzag", "contiguous"):
            with indices():
                compare(function, SIZES | sizes, options, layout, GROUPS[ranks])


@paths
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match(four_ranks, function, indices, name):
    four_ranks(in_both_layouts, function, indices, *CASES[name])


def with_garbage(function, indices):
    *tensors, dout = problem(**SIZES)

    def results(tensors):
        leaves = [shard(x).requires_grad_() for x in tensors]
        with indices():
            out = function(*leaves, cu_seqlens=torch.tensor([2, 11, 20, 33]), causal=True)
        return [unshard(x) for x in (out.detach(), *torch.autograd.grad(out, leaves, shard(dout)))]

    expected, garbage = results(tensors), torch.tensor([0, 1, *range(11, 20), 33, 34, 35])
    for found, right in zip(results([x.index_fill(1, garbage, math.nan) for x in tensors]), expected, strict=True):
        found[:, 11:20] = right[:, 11:20]
        torch.testing.assert_close(found, right)


@paths
def test_padding_and_other_documents_may_hold_anything(four_ranks, function, indices):
    four_ranks(with_garbage, function, indices)


def with_garbage_in_dout(function):
    *tensors, dout = problem(**SIZES)
    sinks = torch.zeros(12, dtype=dout.dtype, requires_grad=True)
    leaves = [shard(x).requires_grad_() for x in tensors]
    out = function(*leaves, cu_seqlens=torch.tensor([2, 11, 33]), sinks=sinks)
    found, right = (
        torch.autograd.grad(out, [*leaves, sinks], shard(each), retain_graph=True)
        for each in (dout.index_fill(1, torch.tensor([0, 1, 33, 35]), math.nan), dout)
    )
    torch.testing.assert_close(found, right)


@pytest.mark.parametrize("function", [ring_attention, ulysses_attention])
def test_so_may_the_gradient_of_padding(four_ranks, function):
    four_ranks(with_garbage_in_dout, function)


def with_offsets_that_no_host_reads(function):
    q, k, v, _ = (shard(x) for x in problem(**SIZES))
    cases = [0, 9, 36], [0, 9, 37], [-1, 9, 36], [0, 20, 9], [0, 9, 2**32 + 36], [0, 9 + (dist.get_rank() == 2), 36]
    with (
        unread(),
        mock.patch.object(internal, "checks_wanted", return_value=False),
        mock.patch.object(Peers, "waits_for", return_value=False),
    ):
        outs = [function(q, k, v, cu_seqlens=torch.tensor(offsets)) for offsets in cases]
    return [out.isnan().unique().tolist() for out in outs]


@pytest.mark.parametrize("function", [ring_attention, ulysses_attention], ids=["ring", "ulysses"])
def test_bad_or_differing_offsets_on_the_device_give_nan(four_ranks, function):
    assert four_ranks(with_offsets_that_no_host_reads, function) == [[[False]] + [[True]] * 5] * 4


def calls_on_hopper(function, indices):
    *tensors, dout = problem(**SIZES | {"dims": (64, 64), "dtype": torch.bfloat16})
    options, _ = both_forms(EVERYTHING, *tensors[:2], {})
    with indices(), hl.record(target="sm_90") as calls:
        function(*(shard(x).requires_grad_() for x in tensors), **options).backward(shard(dout))
    return {(call.function, call.backend) for call in calls}


@paths
def test_every_step_runs_on_the_tuned_kernels(four_ranks, function, indices):
    for calls in four_ranks(calls_on_hopper, function, indices):
        assert {("varlen_attention", "cuda"), ("attention_backward", "cuda")} <= calls
        assert {backend for _, backend in calls} == {"cuda"}


def sequences_of_each_call(indices):
    q, k, v, _ = (shard(x) for x in problem(1, (64, 64)))
    with indices(), mock.patch.object(_ring, "attend", wraps=_ring.attend) as spy:
        ring_attention(q, k, v, cu_seqlens=torch.arange(0, 65, 2), causal=True)
    return [len(call.kwargs["cu_seqlens_q"]) - 1 for call in spy.call_args_list]


def test_a_step_is_not_handed_every_document(four_ranks):
    """A kernel's scratch grows with its sequences. Each rank has 8 of the 32."""
    assert four_ranks(sequences_of_each_call, nullcontext) == [[9], [9], [9], [8]]
    assert four_ranks(sequences_of_each_call, unread) == [[32, 7, 7, 7]] * 4
