"""A `score_mod` or `mask_mod` in each back end's kernels, against eager PyTorch."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import headlong
from tests import oracle
from tests.expressions import HEADS, LEARNED, ROOTS, Expression, indices
from tests.gradients import through_autograd, upstream
from tests.inputs import Case, attend, randn
from tests.patterns import ScoreMod

KEYS = 32
SHAPE = 2, HEADS, 20, KEYS
PARTS = 8  # Each test joins several functions into one, since a compilation takes seconds.


def quick_first(count):
    marks = pytest.mark.slow_to_interpret, pytest.mark.slow_to_compile
    return [pytest.param(part, marks=marks if part else ()) for part in range(count)]


def joined(kind, part, device):
    """Draw the part's functions over the same tensors. A call's query picks one of them."""
    drawn = [Expression(seed, kind, device, corners=False) for seed in range(part, ROOTS[kind], PARTS)]
    functions = [each.over(drawn[0].tensors) for each in drawn]

    def function(*inputs):
        result = functions[0](*inputs)
        for number, other in enumerate(functions[1:], 1):
            result = torch.where(inputs[-2] % len(functions) == number, other(*inputs), result)
        return result

    return function, drawn[0].tensors


@pytest.mark.parametrize("part", quick_first(PARTS))
def test_random_masks(backend, part):
    """With the identity for values, the output shows which keys each query saw."""
    function, _ = joined("mask_mod", part, backend.device)
    q = torch.zeros(2, 20, HEADS, KEYS, dtype=backend.dtype, device=backend.device)
    v = torch.eye(KEYS).to(q)[None, :, None].expand(2, -1, HEADS, -1)
    one = torch.ones(1, 1, 1, dtype=torch.int32, device=backend.device)
    mask = BlockMask.from_kv_blocks(one, 0 * one[None], mask_mod=function, seq_lengths=SHAPE[2:])
    seen = headlong.attention(q, v, v, mask=mask).transpose(1, 2) != 0
    assert torch.equal(seen, function(*indices(*SHAPE, backend.device)).expand(SHAPE))


@pytest.mark.parametrize("part", quick_first(PARTS))
def test_random_scores_and_their_gradients(backend, part):
    function, tensors = joined("score_mod", part, backend.device)
    q, k, v, dout = (
        randn(2, length, HEADS, 16, dtype=torch.float16, device=backend.device, seed=seed)
        for seed, length in enumerate((20, KEYS, KEYS, 20))
    )
    leaves = [x.requires_grad_() for x in (q, k, v, *(tensors[name] for name in LEARNED))]
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) / 4
    places = (index.expand(SHAPE) for index in indices(*SHAPE, backend.device))
    expected = torch.einsum("bhij,bjhd->bihd", function(scores, *places).softmax(3), v.float())
    found = headlong.attention(q, k, v, score_mod=function)
    results = [
        (x, *torch.autograd.grad(x, leaves, dout.to(x.dtype), materialize_grads=True)) for x in (found, expected)
    ]
    for ours, right in zip(*results, strict=True):
        assert (ours - right).abs().max() <= 2**-8 * right.abs().max().clamp(min=1)


@pytest.mark.slow_to_interpret
def test_softcap_as_a_score_mod_keeps_the_promise_of_the_built_in(backend):
    arguments = Case("capped", 130, 200, {"causal": True}, batch=1, scores="peaked").build(
        backend.device, backend.dtype
    )
    dout, _ = upstream(arguments)
    out, gradients = through_autograd(arguments | {"score_mod": lambda s, *_: 5 * torch.tanh(s / 5)}, dout)
    oracle.assert_matches(out, **arguments, softcap=5.0)
    oracle.assert_gradients_match(gradients, dout, **arguments, softcap=5.0)


def test_what_a_function_gives_for_hidden_keys_does_not_matter(backend):
    """Here NaN, with a derivative of NaN, and past the end of the table."""
    arguments = Case("hidden", 70, None, {"causal": True}, batch=1, heads=(2, 1)).build(backend.device, backend.dtype)
    table, (dout, _) = randn(70, device=backend.device) / 4 + 1, upstream(arguments)
    raw = ScoreMod(lambda table, s, b, h, i, j: s * table[i - j] * torch.sqrt((i - j + 0.5) / 35), table)
    safe = ScoreMod(lambda table, s, b, h, i, j: s * table[i - j] * torch.sqrt((i - j + 0.5).abs() / 35), table)
    out, gradients = through_autograd(arguments | {"score_mod": raw}, dout)
    oracle.assert_matches(out, **arguments, score_mod=safe)
    oracle.assert_gradients_match(gradients, dout, **arguments, score_mod=safe)


def test_an_index_out_of_range_reads_the_last_element(backend):
    arguments = Case("stray", 20, 70, batch=1, heads=(2, 1)).build(backend.device, backend.dtype)
    table = torch.full((3, 8), math.nan, device=backend.device)[1, 2:5].copy_(torch.tensor([1.0, 2.0, 3.0]))
    index = torch.tensor([0, -2, 3, -4, 2**31 - 1, -(2**31), 2**40, -(2**63)], device=backend.device)
    out = attend(**arguments, score_mod=lambda s, b, h, i, j: s + table[index[j % 8]] - table[(j << 29) + 2**30 | 9])
    bias = torch.tensor([-2.0, -1, 0, 0, 0, 0, 0, 0], device=backend.device).repeat(9)[:70]
    oracle.assert_matches(out, **arguments, bias=bias)


@pytest.mark.parametrize("penalty", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.slow_to_interpret
def test_a_row_of_huge_penalties_shares_its_weight(backend, penalty):
    """Packed, which a bias never is."""
    arguments = Case("huge", [9, 40], [20, 150], heads=(2, 1)).build(backend.device, backend.dtype)
    dout, _ = upstream(arguments)
    out, gradients = through_autograd(arguments | {"score_mod": lambda s, b, h, i, j: s.where(i > 4, penalty)}, dout)
    equal = ScoreMod(lambda table, s, b, h, i, j: s.where(i > 4, 0), None)
    oracle.assert_matches(out, **arguments, score_mod=equal)
    oracle.assert_gradients_match(gradients, dout, **arguments, score_mod=equal)
