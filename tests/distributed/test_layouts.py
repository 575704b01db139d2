"""Without `layout`, a call follows the one that `shard` has used for its group, or asks for it."""

import pytest
import torch
import torch.distributed as dist

from headlong.distributed import ring_attention, shard, ulysses_attention, unshard
from tests.distributed.ranks import GROUPS, PATIENCE, problem
from tests.oracle import assert_matches

both = pytest.mark.parametrize("function", [ring_attention, ulysses_attention], ids=["ring", "ulysses"])


def chunks():
    return [x.chunk(dist.get_world_size(), 1)[dist.get_rank()] for x in problem()[:3]]


def follow(function, given):
    whole = problem()[:3]
    shard(whole[0], group=GROUPS[2], layout="zigzag" if given else "contiguous")  # another group's has no say
    out = function(*(shard(x, **given) for x in whole), causal=True)
    assert_matches(unshard(out), *whole, causal=True)


@both
@pytest.mark.parametrize("given", [{}, {"layout": "contiguous"}], ids=["default", "contiguous"])
def test_the_layout_of_shard_is_followed(four_ranks, function, given):
    four_ranks(follow, function, given)


def ask(function, layouts, reason):
    for layout in layouts:
        shard(torch.zeros(1, 4), layout=layout)
    for options in ({"causal": True}, {"window": (None, 2)}):
        with pytest.raises(ValueError, match=f"layout is needed.* shard {reason}"):
            function(*chunks(), **options)
    with pytest.raises(ValueError, match=f"layout is needed.* shard {reason}"):
        unshard(chunks()[0])
    for options, given in (({"causal": True}, {"layout": "contiguous"}), ({}, {})):  # with no mask, any order will do
        out = function(*chunks(), **options, **given)
        assert_matches(unshard(out, layout="contiguous"), *problem()[:3], **options)


@both
@pytest.mark.parametrize(
    ("layouts", "reason"), [((), "has not been called"), (("zigzag", "contiguous"), "has used both")], ids=["0", "2"]
)
def test_an_unknown_layout_is_asked_for(two_ranks, function, layouts, reason):
    two_ranks(ask, function, layouts, reason)


def alone(function):
    whole = problem()[:3]
    assert_matches(unshard(function(*whole, causal=True, group=GROUPS[1]), group=GROUPS[1]), *whole, causal=True)


@both
def test_one_rank_needs_no_layout(four_ranks, function):
    four_ranks(alone, function)


def disagree(check):
    for layout, message in ((None, "shard has not been called"), ("contiguous", "'contiguous' on rank 1")):
        group = dist.new_group(timeout=PATIENCE)
        if own := layout if dist.get_rank() else "zigzag":
            shard(torch.zeros(1, 4), group=group, layout=own)
        for function in (ring_attention, ulysses_attention):
            with pytest.raises(ValueError, match=message):
                function(*chunks(), causal=True, group=group, check=check)
        with pytest.raises(ValueError, match=message):
            unshard(chunks()[0], group=group, check=check)


@pytest.mark.parametrize("check", [True, False])
def test_ranks_that_sharded_differently_all_raise(two_ranks, check):
    two_ranks(disagree, check)


def compiled():
    split = torch.compile(lambda x: shard(x, layout="contiguous"), fullgraph=True, backend="eager")
    return unshard(split(torch.arange(4)[None])).tolist()


def test_a_compiled_shard_is_followed(two_ranks):
    assert two_ranks(compiled) == [[[0, 1, 2, 3]]] * 2
