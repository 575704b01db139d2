"""Rows whose every key has a huge bias, as left padding gives in an additive mask. Their LSE has too few digits."""

import math

import pytest
import torch

import headlong
from tests import oracle
from tests.backends.backward.test_dropout import kept
from tests.gradients import directly, through_autograd, trainable, upstream
from tests.inputs import Case, randn

LOWEST = torch.finfo(torch.float32).min
PADDING = 20


def padded(backend, options, penalty=LOWEST, keys=80):
    """The first queries see only padding. `LOWEST` swallows q·k in fp64 too, so the oracle agrees with fp32."""
    case = Case("padded", 32, keys, {"bias": (1, 1, 32, keys), **options}, batch=1, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype)
    arguments["bias"][..., :PADDING, :] = arguments["bias"][..., :PADDING] = penalty
    return arguments


def assert_close(gradients, expected, dtype):
    """Tighter than the promise, which says little here: plain attention in 16 bits loses these rows' scores."""
    for name, gradient in gradients.items():
        error = (gradient.cpu() - expected[name].cpu()).abs().max()
        assert error <= 4 * torch.finfo(dtype).eps * expected[name].abs().max().item(), name
        # The oracle's floors give up on so coarse an LSE. A row that cancels counts as the median one.
        found, right = (torch.atleast_2d(x.cpu().double()) for x in (gradient, expected[name]))
        sizes = right.norm(dim=-1)
        oracle.assert_rows(f"d{name}", found, right, 4 * torch.finfo(dtype).eps * sizes.clamp(min=sizes.median()))


@pytest.mark.parametrize("keys", [80, pytest.param(4400, marks=pytest.mark.not_on("interpreter"))])
def test_keys_with_the_lowest_bias_share_their_row(backend, keys):
    arguments = padded(backend, {"causal": True}, keys=keys)
    dout, _ = upstream(arguments)
    expected = oracle.gradients(dout, **arguments)
    assert_close(through_autograd(arguments, dout)[1], expected, backend.dtype)
    assert_close(directly(arguments, dout), expected, backend.dtype)


@pytest.mark.parametrize("penalty", [LOWEST, -1e9, -1e7, -1e6, 1e7])
def test_the_gradients_are_those_of_plain_attention_in_fp32(backend, penalty):
    """With a sink as large as the bias, and a dlse. The scores are exact, so all round their sums with it alike."""
    arguments = padded(backend, {"sinks": (2,)}, penalty)
    arguments |= {name: (2 * arguments[name]).round() for name in "qk"}
    arguments["sinks"][0] = penalty
    dout, dlse = upstream(arguments, with_dlse=True)
    _, gradients = through_autograd(arguments, dout, dlse)

    leaves = trainable({name: tensor.cpu().float() for name, tensor in arguments.items()})
    q, k, v = (leaves[name].transpose(1, 2) for name in "qkv")
    scores = torch.cat([q @ k.mT / 8 + leaves["bias"], leaves["sinks"].view(1, 2, 1, 1).expand(1, 2, 32, 1)], 3)
    weights = scores.softmax(3)
    # The weights are the LSE's derivative. That of `logsumexp` has the very fault that is tested here.
    torch.autograd.backward(
        [(weights[..., :-1] @ v).transpose(1, 2), scores],
        [dout.cpu().float(), dlse.cpu()[..., None] * weights.detach()],
    )
    assert_close(gradients, {name: leaf.grad for name, leaf in leaves.items()}, backend.dtype)


@pytest.mark.slow_to_compile
def test_dropped_and_masked_keys(backend):
    arguments = padded(backend, {"mask": (32, 80), "dropout_p": 0.5, "softcap": 9.0})
    plain = Case("plain", 32, 80, {"dropout_p": 0.5}, batch=1, heads=(2, 1))
    keep = kept(plain.build(backend.device, backend.dtype), seed=1)
    dout, _ = upstream(arguments)
    torch.manual_seed(1)
    assert_close(through_autograd(arguments, dout)[1], oracle.gradients(dout, **arguments, keep=keep), backend.dtype)


def test_a_part_of_the_keys_keeps_its_share_of_the_weights(backend):
    arguments = padded(backend, {}, penalty=-100.0)
    q, k, v, bias = arguments.values()
    dout, _ = upstream(arguments)
    out, lse = headlong.attention(**arguments, return_lse=True)
    parts = [
        headlong.attention_backward(dout, q, k[:, keys], v[:, keys], out, lse, bias=bias[..., keys])
        for keys in (slice(32), slice(32, None))
    ]
    gradients = {name: torch.cat([part[place] for part in parts], 1) for place, name in ((1, "k"), (2, "v"))}
    assert_close(gradients, oracle.gradients(dout, **arguments), backend.dtype)


def test_a_huge_product_beside_a_bias_gets_the_weight_one(backend):
    arguments = padded(backend, {}, penalty=-math.inf)
    q = torch.full_like(arguments["q"], 33280)
    k = torch.full_like(arguments["k"], 16640)
    k[:, -1] = 33280
    dout = randn(*q.shape, device=q.device).round().to(q.dtype)
    _, gradients = through_autograd(arguments | {"q": q, "k": k}, dout)
    assert torch.equal(gradients["v"][0, -1, 0], dout[0, PADDING:].sum((0, 1)))
    assert not gradients["v"][:, :-1].any()
