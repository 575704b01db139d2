"""A bias in every layout and format, and scores whose terms need no gradient, which kernels treat apart."""

import pytest
import torch

import headlong
from tests import oracle
from tests.gradients import check_autograd, check_backward, upstream
from tests.inputs import Case, attend, check, randn, relayout
from tests.patterns import ScoreMod

pytestmark = pytest.mark.slow_to_interpret

LAYOUTS = {
    **{name: lambda x, name=name: relayout(x, name) for name in ("contiguous", "padded", "odd_rows", "unaligned")},
    "heads_last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),  # as T5 makes it
    "expanded": lambda x: x.mT.contiguous().mT[:1].expand(x.shape),
    "of_keys": lambda x: x[:, :1, :1],
    "of_queries": lambda x: x[..., :1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "fp32"])
@pytest.mark.slow_to_compile
def test_a_bias_in_any_layout(backend, layout, wide):
    case = Case("layouts", 211, 296, {"key_start": [0, 43], "key_end": [296, 281]})
    arguments = case.build(backend.device, backend.dtype)
    bias = randn(2, 4, 211, 296, dtype=torch.float32 if wide else backend.dtype, device=backend.device)
    arguments["bias"] = LAYOUTS[layout](2 * bias)
    check(**arguments)
    check_backward(arguments)


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (8, 1), (32, 1)], ids=str)
@pytest.mark.slow_to_compile
def test_an_aligned_bias_with_any_group_of_heads(backend, heads):
    arguments = Case("groups", 77, 400, {"window": (200, 30)}, heads=heads).build(backend.device, backend.dtype)
    check(**arguments, bias=2 * randn(heads[0], 77, 400, dtype=backend.dtype, device=backend.device))


@pytest.mark.parametrize("dims", [(32, 32), (128, 128), (256, 256)], ids=str)
@pytest.mark.slow_to_compile
def test_a_bias_beside_a_mask_that_skips_tiles(backend, dims):
    case = Case("skipped", 300, 400, {"key_ranges": "first_and_window"}, batch=1, heads=(2, 1), dims=dims)
    arguments = case.build(backend.device, backend.dtype)
    check_autograd(arguments | {"bias": randn(2, 300, 400, dtype=backend.dtype, device=backend.device)})


FUNCTIONS = {
    "distance": lambda table, s, b, h, i, j: s - table[h] * (j - i).abs() / 16 + (i.long() - j) * 0.01,
    "products": lambda table, s, b, h, i, j: 3 * torch.tanh(s * 0.5 / 2) * table[h] * -2,
    "nan_where_hidden": lambda table, s, b, h, i, j: s * torch.sqrt((i - j + 90.5) / 99),
    "nan_added_where_hidden": lambda table, s, b, h, i, j: s + torch.sqrt(i - j + 90.5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow_to_compile
def test_a_score_mod_that_learns_nothing(backend, name):
    arguments = Case("frozen", 200, 290, {"causal": True}, heads=(2, 1)).build(backend.device, backend.dtype)
    table, (dout, _) = randn(2, device=backend.device).abs(), upstream(arguments)
    leaves = [arguments[each].requires_grad_() for each in "qkv"]
    out = attend(**arguments, score_mod=ScoreMod(FUNCTIONS[name], table))
    gradients = dict(zip("qkv", torch.autograd.grad(out, leaves, dout), strict=True))
    arguments |= {each: arguments[each].detach() for each in "qkv"}
    visible = ScoreMod(lambda _, s, b, h, i, j: FUNCTIONS[name](table, s, b, h, i, torch.minimum(j, i + 90)), None)
    oracle.assert_matches(out.detach(), **arguments, score_mod=visible)
    oracle.assert_gradients_match(gradients, dout, **arguments, score_mod=visible)


SINGULAR = {
    "log": lambda _, s, b, h, i, j: s + torch.log(1 - (i - j) / 10),
    "sqrt": lambda _, s, b, h, i, j: s * torch.sqrt(1 - (i - j).abs() / 10),
    "quotients": lambda _, s, b, h, i, j: s + torch.tanh(4 / (j - i)) + torch.tanh(1 / (1 - (i - j) / 10)),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_zero_keeps_its_value_and_sign_at_a_singularity(backend, name):
    """A reciprocal of 10 that is fused with the subtraction would leave -1.5e-8 at the window's edge."""
    arguments = Case("edge", 40, None, {"causal": True, "window": 11}, batch=1).build(backend.device, backend.dtype)
    check(**arguments, score_mod=ScoreMod(SINGULAR[name], None))


def test_explain_names_the_copy_of_a_bias_whose_keys_lie_apart():
    arguments = Case("copied", 70, 90).build()
    for layout, copied in (("heads_last", True), ("odd_rows", False)):
        bias = LAYOUTS[layout](randn(2, 4, 70, 90))
        assert ("bias" in str(headlong.explain(headlong.attention, **arguments, bias=bias, target="sm_90"))) == copied
