"""With `batch_invariant`, a sequence has the same bits alone, among eight others, and in a longer k and v."""

from itertools import accumulate

import pytest
import torch

from tests.inputs import attend, check, indices, randn
from tests.oracle import assert_same_bits

# fp32 shows a changed order of summation in nearly every element.
INVARIANT = {"batch_invariant": True, "causal": True, "out_dtype": torch.float32, "return_lse": True}

each_kind = pytest.mark.parametrize(
    "kind",
    ["decode", *(pytest.param(kind, marks=pytest.mark.slow_to_interpret) for kind in ("few_queries", "prefill"))],
)


def sizes(backend, kind):
    """The queries and keys of the sequence that is compared."""
    if backend.device == "cuda":
        return {"decode": (1, 9001), "few_queries": (12, 9001), "prefill": (700, 700)}[kind]
    return {"decode": (1, 1101), "few_queries": (12, 1101), "prefill": (70, 70)}[kind]


def draw(backend, queries, keys):
    """q, k and v, each with these leading sizes."""
    heads, dim = ((8, 2), 128) if backend.device == "cuda" else ((2, 1), 16)
    shapes = (*queries, heads[0], dim), (*keys, heads[1], dim), (*keys, heads[1], dim)
    return [randn(*shape, dtype=backend.dtype, device=backend.device, seed=seed) for seed, shape in enumerate(shapes)]


@each_kind
def test_dense(backend, kind):
    queries, keys = sizes(backend, kind)
    capacity = 2 * keys + 7
    q, k, v = draw(backend, (9, queries), (9, capacity))
    alone = check(q[5:6].clone(), k[5:6, :keys].clone(), v[5:6, :keys].clone(), **INVARIANT)

    others = [capacity, keys // 2, keys + 1] if backend.device == "cuda" else [3, 70, 1]
    key_end = indices([*others, 1, 0, keys, *others], backend.device)
    out, lse = attend(q, k, v, key_end=key_end, **INVARIANT)
    assert_same_bits((out[5:6], lse[5:6]), alone)
    if backend.id != "triton-interpreter":
        out, lse = attend(q, k[:, :keys], v[:, :keys], **INVARIANT)
        assert_same_bits((out[5:6], lse[5:6]), alone)


@each_kind
@pytest.mark.slow_to_interpret
def test_packed(backend, kind):
    queries, keys = sizes(backend, kind)
    longest = 3000 if backend.device == "cuda" else 70
    lengths = [1, longest, 0, 2, 1, queries, 9, 1, 1], [33, longest, 5, 2, 0, keys, 50, 3 * longest, 1]
    q, k, v = draw(backend, *((sum(own),) for own in lengths))
    offsets = [list(accumulate(own, initial=0)) for own in lengths]
    rows, own_keys = (slice(*own[5:7]) for own in offsets)
    own_offsets = indices([0, queries], backend.device), indices([0, keys], backend.device)
    alone = check(q[rows].clone(), k[own_keys].clone(), v[own_keys].clone(), *own_offsets, **INVARIANT)

    out, lse = attend(q, k, v, *(indices(own, backend.device) for own in offsets), **INVARIANT)
    assert_same_bits((out[rows], lse[:, rows]), alone)


def test_a_mask_whose_rows_are_aligned_only_when_padded(backend):
    q, k, v = draw(backend, (2, 20), (2, 160))
    mask = randn(2, 1, 20, 160, device=backend.device) > -1
    alone = check(q[1:], k[1:, :131], v[1:, :131], mask=mask[1:, ..., :131].clone(), **INVARIANT)
    out, lse = attend(q, k, v, mask=mask, key_end=indices([160, 131], backend.device), **INVARIANT)
    assert_same_bits((out[1:], lse[1:]), alone)
