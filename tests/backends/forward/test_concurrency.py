"""The same answer on every run, thread and stream."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import headlong
from tests.inputs import Case, attend, check
from tests.oracle import assert_matches, assert_same_bits

SMALL = Case("small", 70, None, {"causal": True}, batch=1, heads=(2, 1))
# More tiles than a GPU has SMs, so the order in which they run changes from call to call.
BUSY = Case("busy", 700, None, {"causal": True}, heads=(24, 8), large=True)


@pytest.mark.parametrize(
    "case",
    [
        SMALL,
        Case("8_kv_heads", 2048, None, {"causal": True}, heads=(8, 8), dims=(128, 128), large=True),
        Case("2_kv_heads", 2048, heads=(8, 2), dims=(128, 128), scores="peaked", large=True),
        replace(BUSY, name="packed", queries=[700, 1, 130, 0, 333, 64]),
    ],
    ids=lambda case: case.name,
)
def test_repeated_runs_give_the_same_bits(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    first = check(**arguments)
    for _ in range(30 if case.large else 2):
        assert_same_bits(attend(**arguments, return_lse=True), first)


def test_threads_at_once(backend):
    on_gpu = backend.device == "cuda"
    cases = [replace(BUSY if on_gpu else SMALL, name=f"thread_{number}") for number in range(4)]
    calls = [case.build(backend.device, backend.dtype) for case in cases]
    if on_gpu:
        torch.cuda.synchronize()

    def work(number):
        # Two threads share the default stream. A new thread has no current CUDA context, and this sets none for them.
        stream = torch.cuda.stream(torch.cuda.Stream()) if on_gpu and number >= 2 else nullcontext()
        with headlong.use_backend(backend.name), stream:
            return [attend(**calls[number], return_lse=True) for _ in range(8 if on_gpu else 1)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, range(len(calls))))
    if on_gpu:
        torch.cuda.synchronize()
    assert len(backend.runs) == sum(map(len, results))
    for arguments, (first, *others) in zip(calls, results, strict=True):
        assert_matches(first, **arguments)
        for other in others:
            assert_same_bits(other, first)


@pytest.mark.only_on("gpu")
def test_work_queues_on_the_current_stream(backend):
    arguments = BUSY.build(backend.device, backend.dtype)

    def attend_and_merge(q):
        out, lse = attend(**arguments | {"q": q}, return_lse=True)
        return headlong.merge_states([out], [lse])

    late = torch.zeros_like(arguments["q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        attend_and_merge(late)  # loads the kernels, which may wait for the device
        torch.cuda._sleep(10**8)  # work on any other stream would overtake the copy
        result = attend_and_merge(late.copy_(arguments["q"]))
    torch.cuda.synchronize()
    assert_matches(result, **arguments)


@pytest.mark.only_on("gpu")
def test_each_call_sees_what_the_one_before_wrote(backend):
    """A kernel may start before the one ahead of it has ended, and must then wait before it reads or writes."""
    arguments = BUSY.build(backend.device, backend.dtype)

    def chain(between):
        q = arguments["q"]
        for _ in range(8):
            q, _ = attend(q, q[:, :, :8], arguments["v"], causal=True, return_lse=True)
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10**7)  # so that the calls are queued back to back
    assert_same_bits(chain(lambda: None), expected)


@pytest.mark.only_on("gpu")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(backend):
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        check(**BUSY.build(device, backend.dtype))
        assert torch.cuda.current_device() == 0
