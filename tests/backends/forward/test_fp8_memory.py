"""With FP8 too, what lies outside a sequence never matters, and a bad index poisons only its own sequence."""

import math

import pytest
import torch

from tests.backends.forward import test_unused_memory
from tests.backends.forward.test_bad_values import assert_only_these_are_nan
from tests.fp8_inputs import E4M3, E5M2, FP8Case, assert_same_results, check_fp8, with_data
from tests.inputs import attend, indices, poison

pytestmark = pytest.mark.slow_to_interpret

NAN, E5M2_INFINITY, E4M3_LOWEST = 0x7F, 0x7C, 0xFE

CASES = [
    FP8Case.of(case, name=f"{case.name}-{name}", formats=(own, own))
    for name, own in (("e4m3", E4M3), ("e5m2", E5M2))
    for case in test_unused_memory.CASES
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow_to_compile
def test_unused_keys_give_the_same_bits_whatever_they_hold(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    unused = {name: arguments[name].data.float().isnan() for name in "qkv"}
    assert unused["k"].any()
    expected = check_fp8(backend, **arguments)
    for filler in (0, E5M2_INFINITY, E4M3_LOWEST):
        filled = {
            name: with_data(arguments[name], lambda data, at=at, byte=filler: data.masked_fill_(at, byte))
            for name, at in unused.items()
        }
        assert_same_results(attend(**arguments | filled, return_lse=True), expected)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.slow_to_compile
def test_empty_sequences_whatever_their_scales(backend, dim):
    case = FP8Case("empty", [0, 70, 5, 0], [33, 67, 0, 40], heads=(4, 1), dims=(dim, dim), scales="sequence")
    arguments = case.build(backend.device, backend.dtype)
    expected = check_fp8(backend, **arguments)
    assert (expected[0][70:] == 0).all()
    for name in "qkv":
        arguments[name].scale[::3] = math.nan  # those of the sequences with no queries
    assert_same_results(attend(**arguments, return_lse=True), expected)


@pytest.mark.slow_to_compile
def test_a_poisoned_output_scale_leaves_rows_without_keys_at_zero(backend):
    options, out_scale = {"out_dtype": E4M3}, ("sequence", 0.01)
    case = FP8Case("out_scale", [5, 9, 7], [0, 11, 6], options, heads=(2, 1), margins=(3, 4), out_scale=out_scale)
    arguments = case.build(backend.device, backend.dtype)
    expected = check_fp8(backend, **arguments)[0].data.float()
    arguments["out_scale"][::2] = math.nan  # of the sequences beside the rows outside the offsets
    expected[17:24] = math.nan
    torch.testing.assert_close(attend(**arguments).data.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_neighbours(backend, causal):
    case = FP8Case("neighbours", [50, 70], None, {"causal": causal}, heads=(2, 2), scales="sequence", margins=(0, 8))
    clean_out, clean_lse = check_fp8(backend, **case.build(backend.device, backend.dtype))
    sequences = slice(0, 50), slice(50, 120)
    for poisoned, rows in enumerate(sequences):
        arguments = case.build(backend.device, backend.dtype)
        for name in "qkv":
            arguments[name] = with_data(arguments[name], lambda data, rows=rows: data[rows].fill_(NAN))
            arguments[name].scale[poisoned] = math.nan
        poison(backend.device)
        out, lse = attend(**arguments, return_lse=True)
        for kept in (sequences[1 - poisoned], slice(120, 128)):
            assert_same_results((out[kept], lse[:, kept]), (clean_out[kept], clean_lse[:, kept]))


def test_dense_neighbours(backend):
    """A tile that runs past one sequence's or head's end reaches into the next one's memory."""
    arguments = FP8Case("neighbours", 37, 41, batch=3, heads=(2, 2)).build(backend.device, backend.dtype)
    clean_out, clean_lse = check_fp8(backend, **arguments)

    def poison(data):
        data[0] = data[2] = data[1, :, 1] = NAN

    out, lse = attend(**{name: with_data(value, poison) for name, value in arguments.items()}, return_lse=True)
    assert_same_results((out[1, :, 0], lse[1, 0]), (clean_out[1, :, 0], clean_lse[1, 0]))


@pytest.mark.parametrize("out_dtype", [None, E4M3], ids=str)
def test_nan_in_a_visible_key_or_value_shows(backend, out_dtype):
    arguments = FP8Case("visible", 70, 70, {"causal": True}, heads=(2, 1)).build(backend.device, backend.dtype)
    arguments["k"] = with_data(arguments["k"], lambda data: data[0, 33, 0, 5].fill_(NAN))
    arguments["v"] = with_data(arguments["v"], lambda data: data[1, 33, 0, 5].fill_(NAN))
    out = attend(**arguments, out_dtype=out_dtype)
    assert out.data.float()[:, 33:, :, 5].isnan().all()


def widened(result):
    return result[0].data.float(), result[1]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("out_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.slow_to_compile
def test_a_bad_range_poisons_its_own_sequence(backend, packed, out_dtype):
    faults = {1: ("key_end", 71), 2: ("key_end", -1), 4: ("key_start", -(2**31)), 5: ("q_offset", 2**29 + 1)}
    options = {"causal": True, "key_start": [0] * 6, "key_end": [70] * 6, "q_offset": [0] * 6, "out_dtype": out_dtype}
    case = FP8Case("ranges", [70] * 6 if packed else 70, None, options, batch=6, heads=(2, 1), scales="sequence")
    arguments = case.build(backend.device, backend.dtype)
    clean = check_fp8(backend, **arguments)

    bad = torch.zeros(6, dtype=torch.bool, device=backend.device)
    for sequence, (name, value) in faults.items():
        arguments[name][sequence], bad[sequence] = value, True
    result = attend(**arguments, return_lse=True)
    assert_only_these_are_nan(bad.repeat_interleave(70) if packed else bad, widened(result), widened(clean))


@pytest.mark.usefixtures("unchecked")
def test_offsets_that_fall_or_lie_outside_the_tensor(backend):
    heads = (96, 96) if backend.device == "cuda" else (2, 1)  # on a GPU, more tiles than SMs
    case = FP8Case("offsets", [50, 8, 70], [20, 90, 18], heads=heads, scales="sequence")
    arguments = case.build(backend.device, backend.dtype)
    clean = check_fp8(backend, **arguments)
    row = torch.arange(128, device=backend.device)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        for first, last in ((-1, 129), (-(2**31), 2**31 - 1)):
            offsets = arguments[name].clone()
            offsets[0], offsets[-1] = first, last
            result = attend(**arguments | {name: offsets}, return_lse=True)
            assert_only_these_are_nan((row < 50) | (row >= 58), result, clean)
        for offsets in ([0, 100, 30, 128], [128, 90, 5, 0], [0, 128, 0, 128], [7, 2**31 - 1, -(2**31), 64]):
            attend(**arguments | {name: indices(offsets, backend.device)}, return_lse=True)
    poison(backend.device)
    assert_same_results(attend(**arguments, return_lse=True), clean)
