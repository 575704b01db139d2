"""Repeats while training, with a CPU that poses as a GPU and a back end that notes the addresses of each."""

import weakref

import pytest
import torch

import headlong
from headlong._backends.torch import backward, forward
from headlong._core.calls import Repeat
from headlong._ops import attention, launch_cache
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


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.5}, {"sinks": randn(2)}], ids=lambda options: str([*options]))
def test_a_recorded_call_is_soon_surveyed_only_once(repeats, monkeypatch, options):
    def attend(q, k, v):
        repeats.clear()
        out, lse = headlong.attention(q, k, v, return_lse=True, **options)
        return repeats == [addresses(q, k, v, out, lse)]

    def draw():
        return [randn(2, 5, 2, 8).requires_grad_() for _ in range(3)]

    assert [attend(*draw()), attend(*draw())] == [False, True]
    q, k, _ = draw()
    assert not attend(q, k, k)
    assert not attend(q, k, randn(161)[1:].view(k.shape).requires_grad_())
    monkeypatch.setattr("headlong._ops.forward._template_in_full", None)
    assert attend(*draw())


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


def test_each_part_of_a_recorded_backward_pass_s_signature_counts(repeats):
    q, k, v, dout = (randn(2, 5, 2, 8).requires_grad_() for _ in range(4))

    def is_repeated(dout=dout, v=v, dlse=None, change=lambda: None, **options):
        outputs = headlong.attention(q, k, v, return_lse=True, **options)[: 1 + (dlse is not None)]
        repeats.clear()
        change()
        torch.autograd.grad(outputs, q, (dout, dlse)[: len(outputs)])
        return bool(repeats)

    def relay(tensor):
        return tensor.mT.contiguous().mT

    def relay_v():
        v.data = relay(v.data)

    assert [is_repeated(), is_repeated()] == [False, True]
    others = {"causal": True}, {"scale": 0.5}, {"deterministic": True}, {"dlse": randn(2, 2, 5)}, {"dout": relay(dout)}
    for other in (*others, {"v": k.detach().requires_grad_()}):
        assert [is_repeated(**other), is_repeated(**other)] == [False, True], other
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, relay):
        assert not is_repeated()
    try:
        assert not is_repeated(change=lambda: torch.use_deterministic_algorithms(True))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not is_repeated(change=relay_v)


def test_a_backward_pass_with_indices_is_not_repeated_while_values_are_checked(repeats, monkeypatch):
    x = randn(2, 5, 2, 8).requires_grad_()
    plain, indexed = (headlong.attention(x, x, x, key_end=end).sum() for end in (None, torch.tensor([5, 3])))
    for loss in (plain, indexed):
        loss.backward(retain_graph=True)
    monkeypatch.setattr(launch_cache, "checks_wanted", lambda tensor: True)
    for loss, count in ((indexed, 0), (plain, 1)):
        loss.backward()
        assert len(repeats) == count


@pytest.fixture
def checked(monkeypatch):
    """Counts the calls that are checked, on a CPU that poses as a GPU."""
    calls, describe = [], attention.describe_attention
    monkeypatch.setattr(attention, "describe_attention", lambda arguments: calls.append(1) or describe(arguments))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    launch_cache.clear()
    yield calls
    launch_cache.clear()


def results(*inputs, **options):
    torch.manual_seed(0)
    out = headlong.attention(*inputs, **options)
    return out, *torch.autograd.grad(out.square().sum(), [x for x in (*inputs, options.get("bias")) if x is not None])


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.5}, {"out_dtype": torch.float16}], ids=str)
def test_a_recorded_call_is_checked_once_and_follows_its_own_tensors(checked, options):
    def draw():
        return [torch.randn(2, 5, 2, 8, requires_grad=True) for _ in range(3)], torch.randn(5, 5, requires_grad=True)

    (first, first_bias), (inputs, bias) = draw(), draw()
    results(*first, bias=first_bias, **options)
    repeated = results(*inputs, bias=bias, **options)
    assert len(checked) == 1
    launch_cache.clear()
    torch.testing.assert_close(repeated, results(*inputs, bias=bias, **options), rtol=0, atol=0)


def test_each_recorded_call_draws_its_own_dropout(checked):
    x = randn(2, 5, 2, 8).requires_grad_()
    first, second = (headlong.attention(x, x, x, dropout_p=0.5) for _ in range(2))
    assert len(checked) == 1
    assert not torch.equal(first, second)


def test_two_leaves_in_one_memory_each_get_their_gradient(checked):
    x = randn(2, 5, 2, 8).requires_grad_()
    results(x, x, x)
    apart = [x.detach().requires_grad_() for _ in range(3)]
    expected = results(*(x.detach().clone().requires_grad_() for _ in range(3)))
    launch_cache.clear()
    results(x, x, x)
    torch.testing.assert_close(results(*apart), expected, rtol=0, atol=0)


def test_the_cache_keeps_no_tensor_of_a_recorded_call(checked):
    x = randn(2, 5, 2, 8).requires_grad_()
    results(x, x, x)
    reference = weakref.ref(x)
    del x
    assert reference() is None
