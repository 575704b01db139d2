"""`merge_states` on every back end."""

import math

import pytest
import torch

import headlong
from tests.inputs import Case, attend, check, poison, randn, relayout
from tests.oracle import assert_matches, assert_merged, assert_same_bits


def merge(outs, lses):
    """Call with poisoned memory, compare with the oracle, and return the result."""
    poison(outs[0].device)
    result = headlong.merge_states(outs, lses)
    assert_merged(result, outs, lses)
    return result


def parts(backend, count, shape, dtype=None):
    *batch, length, heads, _ = shape
    outs = [randn(*shape, dtype=dtype or backend.dtype, device=backend.device, seed=seed) for seed in range(count)]
    return outs, [3 * randn(*batch, heads, length, device=backend.device, seed=99 + seed) for seed in range(count)]


@pytest.mark.parametrize("shape", [(2, 37, 3, 64), (75, 2, 64), (2, 5, 3, 1), (9, 2, 100), (1, 3, 2, 512)], ids=str)
def test_shapes(backend, shape):
    merge(*parts(backend, 3, shape))


def test_numbers_of_parts(backend):
    outs, lses = parts(backend, 32, (2, 5, 3, 64))
    assert_same_bits(merge(outs[:1], lses[:1])[0], outs[0])
    merge(outs, lses)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_mixed_dtypes_and_strides(backend, dtype):
    outs, lses = parts(backend, 3, (2, 5, 3, 64))
    outs = [relayout(outs[0], "transposed"), relayout(outs[1].to(dtype), "unaligned"), outs[2][:1].expand_as(outs[2])]
    lses[1] = lses[1].mT.contiguous().mT
    out, _ = merge(outs, lses)
    assert out.dtype == torch.promote_types(backend.dtype, dtype)


def test_lses_that_would_overflow_an_exponential(backend):
    outs, lses = parts(backend, 2, (2, 5, 3, 64))
    for shift in (1000, -1000):
        merge(outs, [lse + shift for lse in lses])
    assert_same_bits(merge(outs, [lses[0] + 500, lses[1] - 500])[0], outs[0])


def test_split_keys_merge_into_the_whole(backend):
    case = Case("split", 70, 200, {"causal": True, "window": 120, "sinks": (2,)}, batch=1, heads=(2, 1))
    whole = case.build(backend.device, backend.dtype)
    results = []
    for start, end in ((0, 40), (40, 170), (170, 200)):
        part = {name: whole[name][:, start:end] for name in "kv"} | {"sinks": whole["sinks"] if start == 0 else None}
        results.append(attend(**whole | part, q_offset=130 - start, out_dtype=torch.float32, return_lse=True))
    assert_matches(merge(*zip(*results, strict=True)), **whole, out_dtype=torch.float32)


def test_the_log_is_natural(backend):
    results = []
    for keys, value in ((3072, 0), (64, 1)):
        v = torch.full((1, keys, 1, 64), value, dtype=backend.dtype, device=backend.device)
        results.append(attend(v.new_zeros(1, 70, 1, 64), v, v, out_dtype=torch.float32, return_lse=True))
    out, lse = merge(*zip(*results, strict=True))
    assert (out - 0.020408).abs().max() < 1e-6
    assert (lse - 8.0507).abs().max() < 1e-4


def test_empty_parts(backend):
    longest = 8192 if backend.device == "cuda" else 300
    case = Case("empty", 1, longest, {"key_end": [0, 1, 17, longest]}, batch=4, heads=(4, 1))
    out, lse = check(**case.build(backend.device, backend.dtype))
    zeros, nothing = torch.zeros_like(out), torch.full_like(lse, -math.inf)
    for ignored in (zeros, zeros + math.nan, zeros + math.inf):
        assert_same_bits(merge([ignored, ignored], [nothing, nothing]), (zeros, nothing))
        assert_same_bits(merge([ignored, out], [nothing, lse])[0], out)
        assert_same_bits(merge([out, ignored], [lse, nothing])[0], out)


def test_a_poisoned_sequence_stays_nan(backend):
    outs, lses = parts(backend, 2, (2, 5, 3, 64))
    clean_out, clean_lse = merge(outs, lses)
    outs[1][0] = lses[1][0] = math.nan
    lses[0][0, 0] = -math.inf
    out, lse = headlong.merge_states(outs, lses)
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    assert_same_bits((out[1], lse[1]), (clean_out[1], clean_lse[1]))


@pytest.mark.only_on("gpu")
def test_many_rows(backend):
    merge(*parts(backend, 2, (70000, 1, 1, 64)))
