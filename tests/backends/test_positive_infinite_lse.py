"""FlashAttention-2 gives a row that sees no key the LSE +inf. It counts as -inf does."""

import math

import pytest
import torch

import headlong
from tests.inputs import Case, attend, randn
from tests.oracle import assert_same_bits


@pytest.mark.parametrize("held", [0, math.nan, math.inf])
def test_such_a_part_of_a_merge_is_ignored(backend, held):
    out = randn(2, 5, 3, 64, dtype=backend.dtype, device=backend.device)
    lse = randn(2, 3, 5, device=backend.device, seed=1)
    ignored, empty = torch.full_like(out, held), torch.full_like(lse, math.inf)
    assert_same_bits(headlong.merge_states([ignored, out], [empty, lse]), (out, lse))
    assert_same_bits(headlong.merge_states([out, ignored, ignored], [lse, -empty, empty]), (out, lse))
    for other in (empty, -empty):
        assert_same_bits(headlong.merge_states([ignored, ignored], [empty, other]), (torch.zeros_like(out), -empty))


@pytest.mark.parametrize("held", [0, math.nan])
def test_such_a_row_has_no_gradient(backend, held):
    """The first 10 queries see no key. Query 20 sees some, but is declared empty too."""
    arguments = Case("empty_rows", 40, 30, {"causal": True}, batch=1, heads=(2, 1)).build(backend.device, backend.dtype)
    out, lse = attend(**arguments, return_lse=True)
    dout = randn(*out.shape, dtype=out.dtype, device=backend.device)
    rows = [*range(10), 20]

    without = dout.clone()
    without[:, rows] = 0
    expected = headlong.attention_backward(without, out=out, lse=lse, deterministic=True, **arguments)
    out[:, rows], lse[..., rows] = held, math.inf
    gradients = headlong.attention_backward(dout, out=out, lse=lse, deterministic=True, **arguments)
    assert_same_bits(gradients, expected)
    assert not gradients[0][:, rows].any()
    assert all(gradient.any() for gradient in gradients)
