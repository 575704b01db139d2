"""Sums of 2^20 terms that share a sign keep the promise, though tensor cores round their accumulators toward zero.

The long inputs repeat short ones, so the oracle needs only those. On a GPU the other length is large too, so that
there are enough tiles to fill it, and no sum is split for that reason.
"""

import math

import pytest
import torch

import headlong
from tests.gradients import through_autograd
from tests.inputs import indices, randn
from tests.oracle import assert_gradients_match, assert_matches

pytestmark = [pytest.mark.not_on("interpreter"), pytest.mark.usefixtures("gigabytes")]

LONG = 2**20


def sizes(backend):
    """The length that repeats, the other side's length, and the head dim."""
    return (4, 4, 8) if backend.device == "cpu" else (256, 256 if backend.name == "torch" else 2**16, 64)


def draw(backend, mean, seed):
    period, _, dim = sizes(backend)
    return (mean + randn(1, period, 1, dim, device=backend.device, seed=seed) / 2).half()


def repeated(tensor, length):
    return tensor.repeat(1, length // tensor.shape[1], 1, 1)


@pytest.mark.parametrize("how", ["many_queries", "16_queries", "batch_invariant"])
def test_attention(backend, how):
    q, k, v = draw(backend, 0, 0)[:, :16], draw(backend, 0, 1), draw(backend, 3, 2)
    queries = repeated(q, sizes(backend)[1]) if how == "many_queries" else q
    out, lse = headlong.attention(
        queries, repeated(k, LONG), repeated(v, LONG), batch_invariant=how == "batch_invariant", return_lse=True
    )
    assert_matches((out[:, -16:], lse[..., -16:] - math.log(LONG // k.shape[1])), q, k, v)


@pytest.mark.parametrize("queries", [1, 16], ids=["decode", "prefill"])
@pytest.mark.parametrize("batch_invariant", [False, pytest.param(True, marks=pytest.mark.only_on("gpu"))])
def test_a_cache(backend, queries, batch_invariant):
    """Every entry of the table names the one page."""
    q, k, v = draw(backend, 0, 0)[:, :queries], draw(backend, 0, 1), draw(backend, 3, 2)
    batch = 1 if backend.name == "torch" else 600
    table = torch.zeros(batch, LONG // k.shape[1], dtype=torch.int32, device=backend.device)
    lengths = indices([LONG] * batch, backend.device)
    out = headlong.paged_attention(
        q.repeat(batch, 1, 1, 1), k, v, lengths, table, causal=False, batch_invariant=batch_invariant
    )
    for sequence in (out[:1], out[-1:]):
        assert_matches(sequence, q, k, v)


def test_dq(backend):
    """With v for k, dq is the covariance of the keys times dout, so its terms mostly share a sign."""
    q, k, dout = draw(backend, 0, 0), 2 * draw(backend, 0, 1), 256 * draw(backend, 1, 2)
    keys, other = repeated(k, LONG), sizes(backend)[1]
    _, gradients = through_autograd({"q": repeated(q, other), "k": keys, "v": keys}, repeated(dout, other))
    assert_gradients_match({"q": gradients["q"][:, -q.shape[1] :]}, dout, q, k, k)


@pytest.mark.only_on("gpu")
def test_dk_and_dv(backend):
    q, k, v, dout = draw(backend, 1, 0), draw(backend, 0, 1), draw(backend, 0, 2), draw(backend, 1, 3)
    other = sizes(backend)[1]
    # Each key has LONG / other times the gradient that it has in the short call, and the scale keeps that in range.
    scale = 16 if other > 256 else 1 / 64
    arguments = {"q": repeated(q, LONG), "k": repeated(k, other), "v": repeated(v, other)}
    _, gradients = through_autograd(arguments, repeated(dout * scale, LONG))
    last = {name: (gradients[name][:, -k.shape[1] :].float() * other / LONG).half() for name in "kv"}
    assert_gradients_match(last, dout * scale, q, k, v)
