"""`varlen_attention(..., out=)` on every back end."""

import math

import pytest
import torch

import headlong
from tests.inputs import Case, check, relayout
from tests.oracle import assert_matches, assert_same_bits

CASE = Case("out", [37, 0, 20], None, {"causal": True}, heads=(2, 2), margins=(1, 2))


@pytest.mark.parametrize("layout", ["contiguous", "padded", "unaligned", "q", "k", "v"])
def test_out_receives_the_result(backend, layout):
    arguments = CASE.build(backend.device, backend.dtype)
    expected = check(**arguments)
    out = arguments[layout] if layout in arguments else relayout(torch.full_like(expected[0], math.nan), layout)
    explanation = headlong.explain(headlong.varlen_attention, **arguments, out=out)
    assert ("out, through a temporary" in str(explanation)) == (layout != "contiguous")
    version = out._version
    result = headlong.varlen_attention(**arguments, out=out, return_lse=True)
    assert result[0] is out
    assert out._version > version
    assert_same_bits(result, expected)


def test_out_sets_the_dtype_and_each_call_fills_its_own_and_no_more(backend):
    arguments = CASE.build(backend.device, backend.dtype)
    whole = torch.full((5, *arguments["q"].shape), math.nan, device=backend.device)
    for out in whole[1::2]:
        assert_matches(headlong.varlen_attention(**arguments, out=out), **arguments, out_dtype=torch.float32)
    assert whole[::2].isnan().all()


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.5}, pytest.param({"out_scale": 0.25}, marks=pytest.mark.not_on("cuda"))],
    ids=["dropout", "fp8"],
)
def test_out_with_dropout_or_in_fp8(backend, options):
    arguments = CASE.build(backend.device, backend.dtype) | options
    dtype = torch.float8_e4m3fn if "out_scale" in options else backend.dtype
    torch.manual_seed(0)
    expected = headlong.varlen_attention(**arguments, out_dtype=dtype)
    torch.manual_seed(0)
    result = headlong.varlen_attention(**arguments, out=(out := torch.zeros_like(arguments["q"]).to(dtype)))
    if "out_scale" in options:
        assert result.scale == 0.25
        result, expected = result.data, expected.data
    assert result is out
    assert_same_bits(result, expected)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow_to_interpret
def test_a_compiled_call_fills_an_out_that_may_be_its_keys(backend):
    arguments = CASE.build(backend.device, backend.dtype)
    expected = headlong.varlen_attention(**arguments)
    compiled = torch.compile(headlong.varlen_attention, fullgraph=True, backend="aot_eager")
    for out in (torch.full_like(expected, math.nan), arguments["k"]):
        assert compiled(**arguments, out=out) is out
        assert_same_bits(out, expected)
