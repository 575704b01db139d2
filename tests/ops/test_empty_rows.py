"""An LSE of +inf, FlashAttention-2's mark of a query that saw no key, means what -inf does."""

import math

import pytest
import torch

import headlong
from tests.inputs import randn
from tests.oracle import assert_same_bits


def test_a_merge_and_its_gradients(backend):
    """Row 0 has no part, row 1 only the first, row 2 only the second, and row 3 both."""
    empty = torch.tensor([[True, False, True, False], [True, True, False, False]], device=backend.device)
    outs = randn(2, 4, 2, 64, dtype=backend.dtype, device=backend.device).masked_fill(empty[..., None, None], math.nan)
    lses = randn(2, 2, 4, device=backend.device, seed=1)
    results = []
    for mark in (math.inf, -math.inf):
        leaves = outs.clone().requires_grad_(), lses.masked_fill(empty[:, None], mark).requires_grad_()
        merged = headlong.merge_states(*(leaf.unbind() for leaf in leaves))
        results.append([*merged, *torch.autograd.grad(merged, leaves, [torch.ones_like(x) for x in merged])])
    assert_same_bits(*results)
    out, lse, douts, dlses = results[0]
    assert (out[0].any(), lse[:, 0].tolist()) == (False, [-math.inf] * 2)
    assert_same_bits((out[1], out[2]), (outs[0, 1], outs[1, 2]))
    assert not douts[empty].any()
    assert not dlses.mT[empty].any()
    assert dlses[..., 3].isfinite().all()


@pytest.mark.parametrize("with_dlse", [False, True])
def test_attention_backward(backend, with_dlse):
    q, dout = (randn(1, 9, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed in (0, 1))
    k, v = (randn(1, 5, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed in (2, 3))
    out, lse = headlong.attention(q, k, v, causal=True, return_lse=True)  # the first 4 queries see no key
    options = {"causal": True, "deterministic": True, "dlse": torch.ones_like(lse) if with_dlse else None}
    marked = lse.masked_fill(lse == -math.inf, math.inf)
    gradients = headlong.attention_backward(dout, q, k, v, out, marked, **options)
    assert_same_bits(gradients, headlong.attention_backward(dout, q, k, v, out, lse, **options))
    assert not gradients[0][:, :4].any()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
