"""Gradients on every run, thread, stream and replay of a CUDA graph."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import assert_graphs_run_at_once, capture, qkv
from tests.gradients import check_autograd, check_backward, directly, through_autograd, trainable, upstream
from tests.inputs import Case, attend, indices
from tests.oracle import assert_gradients_match, assert_same_bits

IN_ORDER = {"causal": True, "deterministic": True}
LONG = {"dims": (128, 128), "large": True}
SMALL = Case("small", 40, None, IN_ORDER, batch=1, heads=(2, 1))
# More tiles than a GPU has SMs, so the order in which they run changes from call to call.
BUSY = Case("busy", 700, None, IN_ORDER, heads=(24, 8), large=True)


@pytest.mark.parametrize(
    "case",
    [
        SMALL,
        Case("8_kv_heads", 2048, None, IN_ORDER, heads=(8, 8), **LONG),
        Case("2_kv_heads", 2048, None, {"deterministic": True}, heads=(8, 2), **LONG),
        Case("1_kv_head", 2048, None, IN_ORDER | {"window": 700, "sinks": (16,)}, batch=1, heads=(16, 1), **LONG),
        replace(BUSY, name="packed", queries=[700, 1, 130, 0, 333, 64]),
        # The cuda back end leaves the ordered sum of a broadcast bias's gradient to triton.
        pytest.param(
            replace(BUSY, name="bias", options=IN_ORDER | {"bias": (1, 24, 1, 700)}), marks=pytest.mark.not_on("cuda")
        ),
        pytest.param(
            replace(BUSY, name="whole_bias", options=IN_ORDER | {"bias": (2, 24, 700, 700)}),
            marks=pytest.mark.only_on("cuda"),
        ),
    ],
    ids=lambda case: case.name,
)
def test_deterministic_runs_give_the_same_bits(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    first = check_autograd(arguments)
    dout, _ = upstream(arguments)
    for _ in range(30 if case.large else 1):
        assert_same_bits(through_autograd(arguments, dout)[1], first)


def test_the_backward_pass_keeps_its_back_end_on_another_thread(backend):
    arguments = SMALL.build(backend.device, backend.dtype)
    leaves, (dout, _) = trainable(arguments), upstream(arguments)
    out = attend(**arguments | leaves)

    def backward():
        with headlong.use_backend("triton" if backend.name == "torch" else "torch"):
            return torch.autograd.grad(out, list(leaves.values()), dout)

    with ThreadPoolExecutor(1) as pool:
        assert_gradients_match(pool.submit(backward).result(), dout, **arguments)
    assert backend.runs == ["forward", "backward"]


@pytest.mark.only_on("gpu")
def test_threads_and_streams_at_once(backend):
    """Kernels that add in a fixed order must end even when they share the GPU."""
    calls = [replace(BUSY, name=f"thread_{number}").build(backend.device, backend.dtype) for number in range(4)]
    expected = [check_backward(arguments) for arguments in calls]
    dout, _ = upstream(calls[0])
    torch.cuda.synchronize()

    def work(number):
        # Two threads share the default stream, and two take autograd's thread.
        with headlong.use_backend(backend.name), torch.cuda.stream(torch.cuda.Stream() if number >= 2 else None):
            torch.cuda._sleep(10**7)  # so that the streams' work is queued before any starts
            arguments = calls[number]
            return [through_autograd(arguments, dout)[1] if number % 2 else directly(arguments, dout) for _ in range(6)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, range(len(calls))))
    torch.cuda.synchronize()
    for first, others in zip(expected, results, strict=True):
        for other in others:
            assert_same_bits(other, first)


@pytest.mark.only_on("gpu")
def test_each_pass_sees_what_the_one_before_wrote(backend):
    """A kernel may start before the one ahead of it has ended, and must then wait before it reads or writes."""
    arguments = BUSY.build(backend.device, backend.dtype)
    out, lse = attend(**arguments, return_lse=True)

    def chain(between):
        dout = out
        for _ in range(6):
            dout, dk, dv = headlong.attention_backward(dout, out=out, lse=lse, **arguments)
            between()
        return dout, dk, dv

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)  # so that the calls are queued back to back
        result = chain(lambda: None)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


DENSE_STEPS = [
    {"key_start": [0, 0], "key_end": [9, 9], "q_offset": [0, 0]},
    {"key_start": [5, 300], "key_end": [17, 900], "q_offset": [-100, 300]},
    {"key_start": [129, 2], "key_end": [800, 2], "q_offset": [700, 0]},
]
PACKED_STEPS = [
    {"cu_seqlens_q": [0, 1, 9, 9], "cu_seqlens_k": [0, 1, 9, 9]},
    {"cu_seqlens_q": [0, 17, 1000, 1024], "cu_seqlens_k": [0, 17, 2040, 2048]},
    {"cu_seqlens_q": [9, 309, 309, 311], "cu_seqlens_k": [100, 400, 700, 702]},
]


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("shapes", "steps"),
    [(((2, 600, 16), (2, 900, 4)), DENSE_STEPS), (((1024, 16), (2048, 4)), PACKED_STEPS)],
    ids=["dense", "packed"],
)
def test_a_graph_of_both_passes_follows_its_tensors(backend, shapes, steps, deterministic):
    arguments = dict(zip("qkv", qkv(backend, *shapes), strict=True)) | {"causal": True, "deterministic": deterministic}
    dout, dlse = upstream(arguments, with_dlse=True)
    arguments |= {name: indices(values, backend.device) for name, values in steps[0].items()}
    graph, (_, gradients) = capture(lambda: through_autograd(arguments, dout, dlse))
    for step in (*steps[1:], steps[0]):
        for name, values in step.items():
            arguments[name].copy_(torch.tensor(values))
        for tensor in (arguments["q"], arguments["v"], dout):
            tensor.neg_()
        for gradient in gradients.values():
            gradient.fill_(math.nan)
        check_backward(SMALL.build(backend.device, backend.dtype))
        graph.replay()
        assert_gradients_match(gradients, dout, **arguments, dlse=dlse)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")  # PyTorch gives both graphs the capturing stream's one cuBLAS workspace
def test_two_graphs_and_eager_passes_at_once(backend):
    arguments = BUSY.build(backend.device, backend.dtype)
    dq, dk, dv = check_backward(arguments).values()
    dout, _ = upstream(arguments)

    def both_passes():
        first, *others = directly(arguments, dout).values()
        return first, others

    assert_graphs_run_at_once(both_passes, (dq, [dk, dv]))
