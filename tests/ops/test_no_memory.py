"""Tensors with no memory never reach a kernel: a ZeroTensor counts as zeros, and a freed tensor is refused."""

import importlib

import pytest
import torch

import headlong
from headlong._backends.selection import OPERATIONS
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from tests.inputs import indices, randn

pytestmark = pytest.mark.usefixtures("one_thread")


def rotate(q, k, weight, cos):
    return headlong.qk_norm_rope(q, k, norm=headlong.QKNorm(weight, weight), rope=headlong.Rope(cos, cos))


def store(k, v, slots):
    caches = torch.ones(2, 1, 3, 2, 8).unbind()
    headlong.store_kv(k[:, :1], v[:, :1], *caches, slots)
    return caches


def step(q, k, v, lengths):
    return headlong.attention_step(q, k, v, *torch.ones(2, 1, 3, 2, 8), lengths)


X, LSE = randn(1, 3, 2, 8), randn(1, 2, 3)
CALLS = {
    "attention": (lambda q, k, v, bias: headlong.attention(q, k, v, bias=bias), X, X, X, randn(3, 3)),
    "varlen_attention": (headlong.varlen_attention, X[0], X[0], X[0], indices([0, 3])),
    "attention_backward": (lambda *x: headlong.attention_backward(*x[1:], dlse=x[0]), LSE, X, X, X, X, X, LSE),
    "merge_states": (lambda *parts: headlong.merge_states(parts[:2], parts[2:]), X, X, LSE, LSE),
    "paged_attention": (headlong.paged_attention, X, X, X, indices([3])),
    "store_kv": (store, X, X, indices([[1]])),
    "qk_norm_rope": (rotate, X, X, randn(8), randn(3, 4)),
    "attention_step": (step, X, X, X, indices([3])),
    "quantize": (lambda x: headlong.quantize(x).dequantize(), X),
}
each_call = pytest.mark.parametrize("name", CALLS)


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def with_offset(like):
    """A copy that is a view, as FSDP's parameters are, so that its address is not 0 even when it is freed."""
    return torch.cat([like.new_zeros(16), like.flatten()])[16:].view(like.shape)


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def tensors_in(value):
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """The torch back end, made to need addresses as a kernel does, on a CPU that poses as a GPU."""
    if {"backend", "fresh_compiler"} & set(request.fixturenames):
        yield
        return

    def launch(addresses):
        assert min(addresses) > 4096

    for operation in OPERATIONS:
        module = importlib.import_module(f"headlong._backends.torch.{operation}")

        def run(*arguments, original=module.run):
            tensors = tensors_in(arguments)
            launch([tensor.data_ptr() for tensor in tensors])
            original(*arguments)
            return Repeat(tensors, launch)

        monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    launch_cache.clear()
    yield
    launch_cache.clear()


@each_call
def test_a_zero_tensor_counts_as_zeros(name):
    function, *tensors = CALLS[name]
    for place, tensor in enumerate(tensors):
        results = []
        for zeros in (torch.zeros_like(tensor), zero_tensor(tensor)):
            launch_cache.clear()
            results.append(tensors_in(function(*(zeros if i == place else x.clone() for i, x in enumerate(tensors)))))
        torch.testing.assert_close(*results)


@each_call
def test_a_repeat_launches_nothing_on_a_tensor_with_no_memory(name):
    function, *tensors = CALLS[name]
    for place, tensor in enumerate(tensors):
        arguments = [with_offset(x) for x in tensors]
        function(*arguments)
        function(*arguments[:place], zero_tensor(tensor), *arguments[place + 1 :])
        if name != "store_kv" or place == 2:  # the others are sliced on the way, which PyTorch refuses
            free(arguments[place])
            with pytest.raises(ValueError, match="but no memory; its storage was freed"):
                function(*arguments)


@pytest.mark.parametrize("name", ["attention", "varlen_attention", "merge_states", "qk_norm_rope"])
def test_a_tensor_that_is_freed_before_the_backward_pass_is_refused(name):
    function, *tensors = CALLS[name]
    arguments = [with_offset(x) for x in tensors]
    loss = tensors_in(function(arguments[0].requires_grad_(), *arguments[1:]))[0].sum()
    loss.backward(retain_graph=True)  # fills the launch cache
    free(arguments[2])
    with pytest.raises(ValueError, match="but no memory"):
        loss.backward()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["attention", "merge_states", "qk_norm_rope"])
def test_a_compiled_call_refuses_a_freed_tensor(name):
    function, *tensors = CALLS[name]
    compiled, arguments = torch.compile(function, fullgraph=True, backend="aot_eager"), [x.clone() for x in tensors]
    compiled(*arguments)
    free(arguments[1])
    with pytest.raises(ValueError, match="but no memory"):
        compiled(*arguments)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("k_cache", zero_tensor, "k_cache is a ZeroTensor"),
        ("out", zero_tensor, "out is a ZeroTensor"),
        ("k_cache", lambda x: torch._neg_view(x.clone()), "k_cache is a negated view"),
        ("out", lambda x: free(x.clone()), "out has shape .* but no memory"),
    ],
)
def test_a_tensor_that_cannot_be_written_is_refused_before_any_is(name, make, message):
    written = {each: torch.zeros_like(X) for each in ("k_cache", "v_cache", "out")} | {name: make(X)}
    with pytest.raises(ValueError, match=message):
        headlong.attention_step(X, X, X, seq_lens=indices([3]), **written)
    assert not written["v_cache"].any()


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("through", ["out", "lse", "merge", "rope"])
def test_the_zero_gradient_that_autograd_makes(backend, through):
    """That of `sgn` is a ZeroTensor."""
    q, k, v = (randn(1, 20, 2, 64, seed=seed, dtype=backend.dtype, device=backend.device) for seed in range(3))
    rope, inputs = headlong.Rope.build(64, 20, device=backend.device), (q.requires_grad_(), k.requires_grad_())
    for last in (torch.square, torch.sgn):  # the first fills the launch cache
        if through == "rope":
            results = headlong.qk_norm_rope(q, k, rope=rope)
        else:
            out, lse = headlong.attention(q, k, v, return_lse=True)
            results = headlong.merge_states([out], [lse]) if through == "merge" else [out if through == "out" else lse]
        gradients = torch.autograd.grad(sum(last(result).sum() for result in results), inputs)
    assert not any(gradient.any() for gradient in gradients)
