"""Every back end's gradients under autocast, checkpointing and `torch.compile`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import headlong
from tests.gradients import check_autograd, through_autograd, trainable, upstream
from tests.inputs import Case, attend, randn
from tests.oracle import assert_gradients_match, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SMALL = Case("small", 20, 40, {"causal": True, "sinks": (2,), "deterministic": True}, batch=1, heads=(2, 1))


def test_autocast_gives_each_input_a_gradient_in_its_own_dtype(backend):
    narrow = SMALL.build(backend.device, backend.dtype)
    expected = check_autograd(narrow)
    mixed = narrow | {"q": narrow["q"].float(), "k": narrow["k"].float()}
    with torch.autocast(backend.device, backend.dtype):
        out, gradients = through_autograd(mixed, upstream(narrow)[0])
    assert out.dtype == backend.dtype
    assert_same_bits(gradients, {name: gradient.to(mixed[name].dtype) for name, gradient in expected.items()})


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    arguments = SMALL.build(backend.device, backend.dtype)
    expected = check_autograd(arguments, with_dlse=True)
    leaves = trainable(arguments)

    def layer(*tensors):
        return attend(**arguments | dict(zip(leaves, tensors, strict=True)), return_lse=True)

    results = checkpoint(layer, *leaves.values(), use_reentrant=reentrant)
    torch.autograd.backward(results, upstream(arguments, with_dlse=True))
    assert_same_bits({name: leaf.grad for name, leaf in leaves.items()}, expected)
    assert backend.runs[2:] == ["forward", "forward", "backward"]  # on a GPU, the last two from autograd's thread


@pytest.mark.slow_to_interpret
def test_one_graph_trains_at_every_length(backend):
    def layer(q, k, v, key_end):  # [B, H, S, D], as models hold them
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return headlong.attention(q, k, v, causal=True, key_end=key_end)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (batch, queries, keys) in enumerate([(3, 5, 40), (2, 7, 70)]):
        case = Case("layer", queries, keys, {"key_end": [keys - 9] * batch}, batch, (8, 4), layout="transposed")
        arguments = case.build(backend.device, backend.dtype)
        dout, _ = upstream(arguments)
        inputs = arguments | {name: arguments[name].transpose(1, 2) for name in "qkv"}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            _, gradients = through_autograd(inputs, dout, function=compiled)
        assert backend.runs[2 * step :] == ["forward", "backward"]
        assert_gradients_match([one.transpose(1, 2) for one in gradients.values()], dout, **arguments, causal=True)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_reduce_overhead_replays_both_passes(backend):
    def step(fused):
        return headlong.attention(*fused.unbind(2), causal=True)

    # What mode="reduce-overhead" sets, without a pool of compiling processes.
    compiled = torch.compile(step, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    dout = randn(2, 300, 2, 64, dtype=backend.dtype, device=backend.device, seed=9)
    for seed in range(5):
        fused = randn(2, 300, 3, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed).requires_grad_()
        torch.compiler.cudagraph_mark_step_begin()
        (gradient,) = torch.autograd.grad(compiled(fused), fused, dout)
        assert_gradients_match(gradient.unbind(2), dout, *fused.detach().unbind(2), causal=True)
        del gradient
    assert 0 < backend.runs.count("backward") < 5
