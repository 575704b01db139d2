"""Calls on a cache in CUDA graphs and on streams."""

import math

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import assert_graphs_run_at_once, capture
from tests.backends.forward.test_sizes import draw
from tests.inputs import indices
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_inputs import E4M3, PagedCase, check_paged, check_store

pytestmark = pytest.mark.only_on("gpu")

# Its sequences are split, so the splits meet through counters and scratch memory.
SPLIT = PagedCase("split", [9000, 300, 0, 4000], large=True)


def assert_replays(backend, q, steps, format=None, **options):
    """Capture with the first step's index tensors, then replay with each step's, and new tables, queries and scales."""
    batch, width = len(steps[0]["seq_lens"]), 512
    caches = draw(backend, 2, batch * width, 16, q.shape[-2] // 4, 64)
    scale = torch.ones(batch, 1, q.shape[-2] // 4, 1, device=backend.device)
    if format is not None:
        caches = [headlong.Quantized(pool.to(format), scale) for pool in caches]
    table = torch.zeros(batch, width, dtype=torch.int32, device=backend.device)
    tensors = {name: indices(values, backend.device) for name, values in steps[0].items()}
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "block_table": table, **tensors, **options}
    graph, result = capture(lambda: headlong.paged_attention(**arguments, return_lse=True))
    generator = torch.Generator().manual_seed(0)
    for step in (*steps[1:], steps[0]):
        for name, values in step.items():
            tensors[name].copy_(torch.tensor(values))
        table.copy_(torch.randperm(table.numel(), generator=generator).view_as(table))
        scale.copy_(0.5 + torch.rand(scale.shape, generator=generator))
        q.neg_()
        for tensor in result:
            tensor.fill_(math.nan)
        check_paged(**PagedCase("in_between", [700, 3, 2000]).build(backend.device, backend.dtype))
        graph.replay()
        assert_paged_matches(result, **arguments)


@pytest.mark.parametrize(("format", "invariant"), [(None, False), (E4M3, False), (None, True)], ids=str)
def test_decode_with_new_lengths_and_tables(backend, format, invariant):
    steps = [{"seq_lens": lengths} for lengths in ([1, 1], [17, 8192], [300, 2], [0, 129])]
    assert_replays(backend, *draw(backend, 1, 2, 1, 8, 64), steps, format, batch_invariant=invariant)


def test_a_mixed_batch_with_new_offsets(backend):
    steps = [
        {"seq_lens": [1, 1, 1], "cu_seqlens_q": [0, 1, 2, 3], "key_start": [0, 0, 0]},
        {"seq_lens": [8192, 700, 9], "cu_seqlens_q": [0, 1, 291, 300], "key_start": [5, 0, 0]},
        {"seq_lens": [150, 0, 5000], "cu_seqlens_q": [9, 159, 159, 163], "key_start": [0, 0, 4100]},
    ]
    assert_replays(backend, *draw(backend, 1, 300, 4, 64), steps)


def test_checking_values_does_not_break_a_capture(backend, monkeypatch):
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    assert_replays(backend, *draw(backend, 1, 2, 1, 8, 64), [{"seq_lens": [1, 1]}, {"seq_lens": [300, 2]}])


def test_a_store_with_new_slots(backend):
    (k, v), caches = draw(backend, 2, 4, 2, 64), draw(backend, 2, 3, 16, 2, 64)
    slots = indices([-1] * 4, backend.device)
    graph, _ = capture(lambda: headlong.store_kv(k, v, *caches, slots))
    for values in ([3, -1, -1, 20], [47, 0, 3, 16]):
        k.neg_()
        check_store(k, v, *caches, slots.copy_(torch.tensor(values)), store=lambda *_: graph.replay())


@pytest.mark.not_on("torch")  # PyTorch gives both graphs the capturing stream's one cuBLAS workspace
def test_two_graphs_and_eager_calls_at_once(backend):
    arguments = SPLIT.build(backend.device, backend.dtype)
    assert_graphs_run_at_once(lambda: headlong.paged_attention(**arguments, return_lse=True), check_paged(**arguments))


def test_each_call_on_a_stream_sees_what_the_one_before_wrote(backend):
    """A kernel may start before the one ahead of it has ended, and must then wait before it reads or writes."""

    def chain(between):
        arguments = SPLIT.build(backend.device, backend.dtype)
        q, k_cache, v_cache, table, lengths = arguments.values()
        slots = torch.where(lengths > 0, table[:, 0].long() * 16, -1)[:, None]  # of each sequence's first key
        torch.cuda._sleep(10**7)  # so that the calls are queued back to back
        for _ in range(8):
            headlong.store_kv(q[:, :, :2], q[:, :, 2:4], k_cache, v_cache, slots)
            between()
            q = headlong.paged_attention(q, k_cache, v_cache, lengths, table)
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = chain(lambda: None)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)
