"""What the ranks send and when, judged by NCCL's rules, and the memory that they need."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headlong.distributed import _ring, ring_attention, shard, ulysses_attention
from headlong.distributed._peers import Peers
from tests.distributed.ranks import GROUPS, problem


def events_of_ring(layout, options, lengths=(32, 32)):
    """In order: ("post", its transfers), ("wait", the post's index) and ("kernel", None)."""
    events, post = [], dist.batch_isend_irecv

    def batch(operations):
        assert all(operation.tensor.is_contiguous() for operation in operations)
        transfers = [(each.op is dist.isend, each.peer, each.tensor.dtype, each.tensor.nbytes) for each in operations]
        index, buffers = len(events), [weakref.ref(operation.tensor) for operation in operations]
        events.append(("post", transfers))
        works = post([dist.P2POp(each.op, each.tensor.detach(), each.peer) for each in operations])

        def wait():
            assert all(buffer() is not None for buffer in buffers), "a buffer was dropped in flight"
            events.append(("wait", index))
            for work in works:
                work.wait()

        return [mock.Mock(wait=wait)]

    def noting(kernel):
        return lambda *arguments, **keywords: (events.append(("kernel", None)), kernel(*arguments, **keywords))[1]

    q, k, v, dout = (shard(x, layout=layout) for x in problem(lengths=lengths, dtype=torch.bfloat16))
    kernels = {name: noting(getattr(_ring, name)) for name in ("attention", "attention_backward")}
    with mock.patch.object(dist, "batch_isend_irecv", batch), mock.patch.multiple(_ring, **kernels):
        ring_attention(q.requires_grad_(), k, v, layout=layout, **options).backward(dout)
    return events


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize("lengths", [(32, 32), (8, 32), (32, 8)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 11}, {"window": (2, 13)}])
def test_transfers_match_up_on_one_stream_without_tags(four_ranks, layout, lengths, options):
    """As under NCCL: a rank's batch starts when its last has ended, and a send pairs with the peer's next receive."""
    logs = four_ranks(events_of_ring, layout, options, lengths)
    queues = [[transfers for kind, transfers in events if kind == "post"] for events in logs]
    assert any(queues)
    assert [len(queue) for queue in queues] == [sum(kind == "wait" for kind, _ in events) for events in logs]
    while any(queues):
        matches = [
            (queue[0], send, queues[send[1]][0], receive)
            for rank, queue in enumerate(queues)
            for send in (queue[0] if queue else [])
            if send[0] and queues[send[1]]
            for receive in queues[send[1]][0]
            if receive[:2] == (False, rank)
        ]
        assert matches, "deadlock"
        sends, send, receives, receive = matches[0]
        assert send[2:] == receive[2:]
        sends.remove(send)
        receives.remove(receive)
        queues = [[batch for batch in queue if batch] for queue in queues]


@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_a_kernel_runs_under_every_transfer(four_ranks, options):
    for events in four_ranks(events_of_ring, "zigzag", options):
        flights = [events[posted:waited] for waited, (kind, posted) in enumerate(events) if kind == "wait"]
        assert len(flights) == 3 * 3  # keys in both passes, and their gradients
        assert all(("kernel", None) in flight for flight in flights)


def first_exchanges():
    peers = Peers(dist.new_group())
    peers.libraries["meta"] = "nccl"  # a second type of device, with a library of its own
    with mock.patch.object(dist, "all_reduce") as spy:
        for device in ("cpu", "cpu", "meta", "meta"):
            peers.exchange([], 0, [], 0, torch.float32, torch.device(device))
    return [call.args[0].device.type for call in spy.call_args_list]


def test_all_ranks_join_each_librarys_first_operation(two_ranks):
    assert two_ranks(first_exchanges) == [["cpu", "meta"]] * 2


def bytes_sent(events, dtype):
    transfers = [transfer for kind, batch in events if kind == "post" for transfer in batch]
    return sum(count for sends, _, kind, count in transfers if sends and kind == dtype)


def test_only_the_keys_that_a_window_reaches_travel(four_ranks):
    logs = four_ranks(events_of_ring, "contiguous", {"causal": True, "window": 4})
    elements = 3 * (2 * 2 * 16 * 2)  # three tokens of k and v
    assert [bytes_sent(events, torch.bfloat16) for events in logs] == [2 * 2 * elements] * 3 + [0]
    assert [bytes_sent(events, torch.float32) for events in logs] == [0] + [4 * elements] * 3


class PeakMemory(TorchDispatchMode):
    """Of the tensors that operations return. It cannot see a kernel's own scratch."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.live.update(leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_memory(function, ranks):
    shards = [shard(x, group=GROUPS[ranks]) for x in problem(1, (128, 128), (16, 4), dtype=torch.bfloat16)]
    with PeakMemory() as memory:
        q, k, v, dout = (x.clone() for x in shards)
        leaves = [x.requires_grad_() for x in (q, k, v)]
        function(*leaves, group=GROUPS[ranks], causal=True).backward(dout)
    return memory.peak


@pytest.mark.parametrize("function", [ring_attention, ulysses_attention], ids=["ring", "ulysses"])
def test_memory_a_rank_falls_as_ranks_are_added(four_ranks, function):
    one, two, four = (max(four_ranks(peak_memory, function, ranks)) for ranks in (1, 2, 4))
    assert two <= 0.65 * one
    assert four <= 0.35 * one
    assert four <= 0.6 * two
