"""The backward pass drops the weights that the forward pass dropped, whatever is recomputed."""

from functools import partial

import pytest
import torch
from torch._functorch import config
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import headlong

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

KEYS = 16


def weights(v):
    """With equal scores and the identity for V, the output is the weights after dropout."""
    q = torch.zeros_like(v)
    return headlong.attention(q, q, v, dropout_p=0.5)


def check_gradient(function, device="cpu"):
    """`function` gives a sum of `weights`, whose column sums are dv. Returns that sum."""
    v = torch.eye(KEYS, device=device).view(1, KEYS, 1, KEYS).requires_grad_()
    out = function(v)
    out.sum().backward()
    torch.testing.assert_close(v.grad[0, :, 0], out[0, :, 0].sum(0)[:, None].expand(KEYS, KEYS))
    assert (out == 0).any()
    return out.detach().clone()


def keeping(*operators):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator in operators else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(create_selective_checkpoint_contexts, policy)


@pytest.mark.parametrize(
    ("device", "compiler", "settings"),
    [
        ("cpu", "aot_eager", {"activation_memory_budget": 0.3}),
        ("cpu", "aot_eager", {"activation_memory_budget": 0.0}),
        ("cpu", "inductor", {"activation_memory_budget": 0.0}),
        ("cpu", "aot_eager", {"aggressive_recomputation": True}),
        pytest.param("cuda", "inductor", {"activation_memory_budget": 0.3}, marks=pytest.mark.gpu),
        pytest.param("cuda", "inductor", {"activation_memory_budget": 0.0}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_compiler_that_saves_memory(device, compiler, settings):
    compiled = torch.compile(lambda v: weights(v) + 2 * weights(v), fullgraph=True, backend=compiler)
    with config.patch(settings):
        first, second = (check_gradient(compiled, device) for _ in range(2))
    assert not first.equal(second)
    assert (first * KEYS / 2).round().unique().tolist() == [0, 1, 2, 3]  # each call has its own seed


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="this PyTorch has one budget"
)
def test_a_region_with_no_budget():
    def layer(v):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return weights(v)

    check_gradient(torch.compile(layer, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_a_compiled_selective_checkpoint(budget):
    context_fn = keeping(torch.ops.headlong.attention.default)
    layer = partial(checkpoint, weights, use_reentrant=False, context_fn=context_fn)
    with config.patch(activation_memory_budget=budget):
        check_gradient(torch.compile(lambda v: layer(v), fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("preserve_rng_state", [True, False])
def test_a_selective_checkpoint_that_skips_an_earlier_draw(preserve_rng_state):
    def layer(v):
        return weights(v + 0 * torch.rand_like(v))

    context_fn = keeping(torch.ops.headlong.attention.default, torch.ops.aten.rand_like.default)
    check_gradient(
        partial(checkpoint, layer, use_reentrant=False, context_fn=context_fn, preserve_rng_state=preserve_rng_state)
    )


@pytest.mark.only_on("interpreter")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_whose_recomputation_reaches_another_back_end(backend, reentrant):
    def layer(v):
        with headlong.use_backend(backend.name):
            return checkpoint(weights, v, use_reentrant=reentrant)

    with headlong.use_backend("torch"):
        check_gradient(layer)
    assert backend.runs.count("forward") == 1


def test_keeping_attention_does_not_shift_a_later_draw():
    x = torch.ones(64, requires_grad=True)

    def layer(x):
        weights(x.view(1, 8, 1, 8))
        return x * torch.rand_like(x)

    out = checkpoint(layer, x, use_reentrant=False, context_fn=keeping(torch.ops.headlong.attention.default))
    out.sum().backward()
    assert x.grad.equal(out)


def test_an_exported_layer_draws_at_each_call():
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, v: weights(v)})()
    exported = torch.export.export(module, (torch.zeros(1, KEYS, 1, KEYS),)).module()
    assert not check_gradient(exported).equal(check_gradient(exported))
