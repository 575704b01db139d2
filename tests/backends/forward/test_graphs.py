"""CUDA graphs: captured once, right whatever the index tensors hold later, and whatever runs beside them."""

import math

import pytest
import torch

import headlong
from tests.inputs import Case, attend, check, indices, randn
from tests.oracle import assert_matches, assert_merged, assert_same_bits

pytestmark = pytest.mark.only_on("gpu")

# More tiles than a GPU has SMs, so a persistent kernel shares them out through its counter.
BUSY = Case("busy", 1024, None, {"causal": True}, heads=(16, 4))


def capture(function, stream=None):
    """The graph, and the tensors in which each replay leaves `function`'s result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


def assert_replays(backend, tensors, steps):
    """Capture with the first step's index tensors, then replay with each step's."""
    tables = {name: indices(values, backend.device) for name, values in steps[0].items()}
    graph, result = capture(lambda: attend(*tensors, **tables, causal=True, return_lse=True))
    for step in (*steps[1:], steps[0]):
        for name, values in step.items():
            tables[name].copy_(torch.tensor(values))
        for tensor in tensors:
            tensor.neg_()
        for tensor in result:
            tensor.fill_(math.nan)
        check(**Case("in_between", 70, 135).build(backend.device, backend.dtype))
        graph.replay()
        assert_matches(result, *tensors, **tables, causal=True)


def qkv(backend, query_shape, key_shape):
    shapes = enumerate((query_shape, key_shape, key_shape))
    return [randn(*shape, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed, shape in shapes]


def test_decode_with_new_lengths(backend):
    steps = [{"key_end": lengths} for lengths in ([1, 1], [17, 8192], [300, 2], [0, 129])]
    assert_replays(backend, qkv(backend, (2, 1, 8), (2, 8192, 2)), steps)


def test_prefill_with_new_ranges_and_offsets(backend):
    steps = [
        {"key_start": [0, 0], "key_end": [1, 1], "q_offset": [0, 0]},
        {"key_start": [5, 300], "key_end": [17, 900], "q_offset": [-100, 300]},
        {"key_start": [129, 2], "key_end": [800, 2], "q_offset": [700, 0]},
    ]
    assert_replays(backend, qkv(backend, (2, 600, 32), (2, 900, 8)), steps)


def test_packed_with_new_offsets(backend):
    steps = [
        {"cu_seqlens_q": [0, 1, 2, 2], "cu_seqlens_k": [0, 1, 2, 2]},
        {"cu_seqlens_q": [0, 17, 1000, 1024], "cu_seqlens_k": [0, 17, 2040, 2048]},
        {"cu_seqlens_q": [9, 309, 309, 311], "cu_seqlens_k": [100, 400, 700, 702]},
    ]
    assert_replays(backend, qkv(backend, (1024, 32), (2048, 8)), steps)


def test_merge_with_new_values(backend):
    outs = [randn(2, 37, 3, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed in range(2)]
    lses = [randn(2, 3, 37, device=backend.device, seed=seed) for seed in range(2)]
    graph, result = capture(lambda: headlong.merge_states(outs, lses))
    outs[0].neg_()
    lses[1][0] = -math.inf
    graph.replay()
    assert_merged(result, outs, lses)


def test_checking_values_does_not_break_a_capture(backend, monkeypatch):
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    assert_replays(backend, qkv(backend, (2, 1, 8), (2, 300, 2)), [{"key_end": [1, 1]}, {"key_end": [300, 2]}])


@pytest.mark.not_on("torch")  # PyTorch gives both graphs the capturing stream's one cuBLAS workspace
def test_two_graphs_and_eager_calls_at_once(backend):
    arguments = BUSY.build(backend.device, backend.dtype)
    assert_graphs_run_at_once(lambda: attend(**arguments, return_lse=True), check(**arguments))


def assert_graphs_run_at_once(function, expected):
    """Two graphs captured on one stream, and eager calls on it, all give the `(out, lse)` that is `expected`."""

    def calls():
        return [function() for _ in range(6)]

    capturing = torch.cuda.Stream()
    graphs = [capture(calls, capturing) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(5):
        for _, results in graphs:
            for out, _ in results:
                out.fill_(math.nan)
        torch.cuda._sleep(10**7)  # holds all three streams back until their work is queued
        for stream in (*streams, capturing):
            stream.wait_stream(torch.cuda.current_stream())
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(capturing):
            eager = calls()
        torch.cuda.synchronize()
        for result in (*graphs[0][1], *graphs[1][1], *eager):
            assert_same_bits(result, expected)
