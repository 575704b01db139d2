"""The memory that the back end takes from the driver: graphs give it back, and PyTorch's cache does not starve it."""

import os

import pytest
import torch

import headlong
from headlong._backends.cuda.jit import counters
from tests.backends.cuda.jit.test_cache import run_python
from tests.oracle import assert_same_bits
from tests.paged_inputs import PagedCase, check_paged

pytestmark = pytest.mark.only_on("cuda")


def test_destroyed_graphs_leave_their_counters_to_new_ones(backend, monkeypatch):
    arguments = PagedCase("split", [5000, 300], 1, {"return_lse": True}).build("cuda")
    expected, slabs, new_slab = check_paged(**arguments), [], counters._new_slab
    monkeypatch.setattr(counters, "_new_slab", lambda device: slabs.append(device) or new_slab(device))
    kept, pool, stream = [], torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for number in range(500):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool)
            result = headlong.paged_attention(**arguments)
            graph.capture_end()
            if number % 100 == 0:
                kept.append((graph, result))
        for graph, result in kept:
            graph.replay()
            assert_same_bits(result, expected)
    assert len(slabs) <= 3  # the driver destroys graphs on a thread of its own, which may lag
    assert len(counters._graphs) >= len(kept)


FULL = """
import torch, headlong

def fill():
    blocks, size = [], 2**34
    while size >= 2**20:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    return blocks

q = torch.ones(2, 1, 8, 64, dtype=torch.bfloat16, device="cuda")
cache, lengths = q.new_ones(2, 5000, 2, 64), torch.tensor([5000, 300], device="cuda")
assert q.equal(q) and not torch.zeros(8192, dtype=torch.int32, device="cuda").any()  # loads PyTorch's own kernels
stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
torch.cuda.synchronize()
with headlong.use_backend("cuda"), torch.cuda.stream(stream):
    fill()
    assert headlong.paged_attention(q, cache, cache, lengths).equal(q)
    for number in range(100):
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        graph.capture_begin(pool=pool)
        graphs.append((graph, headlong.paged_attention(q, cache, cache, lengths)))
        graph.capture_end()
        if number == 0:
            fill()
    torch.cuda.empty_cache()
    for graph, out in graphs:
        graph.replay()
        assert out.equal(q)
    held = fill()
    try:
        headlong.attention(*[cache[:1, :1].expand(4, 2**16, 2, 64)] * 3)
    except torch.OutOfMemoryError:
        print("right")
"""


@pytest.mark.whole_gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="would starve the other workers")
def test_calls_and_captures_when_pytorch_caches_all_memory(backend):
    backend.must_run = False  # it runs in the other process
    assert run_python(FULL) == "right"
