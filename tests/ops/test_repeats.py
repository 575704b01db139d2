"""Repeats while training, with a CPU that poses as a GPU and a back end that notes the addresses of each."""

import pytest
import torch

import headlong
from headlong._backends.torch import backward, forward
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from tests.inputs import randn


@pytest.fixture
def repeats(monkeypatch):
    seen = []

    def run_forward(call, out, lse):
        return Repeat([tensor for tensor in (call.q, call.k, call.v, out, lse) if tensor is not None], seen.append)

    def run_backward(call, gradients):
        return Repeat([call.forward.q, call.forward.v, call.out, call.lse, call.dout, *gradients[:3]], seen.append)

    monkeypatch.setattr(forward, "run", run_forward)
    monkeypatch.setattr(backward, "run", run_backward)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    yield seen
    launch_cache.clear()


def addresses(*tensors):
    return tuple(tensor.data_ptr() for tensor in tensors)


def test_both_passes_repeat_with_their_own_tensors(repeats):
    for _ in range(2):
        q, k, v = (randn(2, 5, heads, 8).requires_grad_() for heads in (4, 2, 2))
        out, lse = headlong.attention(q, k, v, causal=True, return_lse=True)
        dout = torch.ones_like(out)
        gradients = torch.autograd.grad(out, (q, k, v), dout)
    assert repeats == [addresses(q, k, v, out, lse), addresses(q, v, out, lse, dout, *gradients)]
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


def test_inference_repeats_without_an_lse(repeats):
    for _ in range(2):
        q, k, v = (randn(2, 5, 2, 8) for _ in range(3))
        out = headlong.attention(q, k, v, out_dtype=torch.float16)
    assert repeats == [addresses(q, k, v, out)]
    assert (out.shape, out.dtype) == (q.shape, torch.float16)


def test_each_part_of_a_backward_pass_s_form_counts(repeats):
    q, k, v, out, dout = (randn(2, 5, 2, 8).half() for _ in range(5))
    lse = randn(2, 2, 5)
    for options in ({}, {"causal": True}, {"deterministic": True}, {"dlse": -lse}, {"grad_dtype": torch.float32}):
        headlong.attention_backward(dout, q, k, v, out, lse, **options)
    headlong.attention_backward(dout.mT.contiguous().mT, q, k, v, out, lse)
    torch.use_deterministic_algorithms(True)
    try:
        headlong.attention_backward(dout, q, k, v, out, lse, causal=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not repeats
    headlong.attention_backward(dout, q, k, v, out, lse, causal=True)
    assert len(repeats) == 1
