"""Indices out of range: NaN for their own sequence where nothing reads them back, and `ValueError` where it does."""

import pytest
import torch

from tests.inputs import Case, attend, check, indices, poison
from tests.oracle import assert_same_bits


def assert_only_these_are_nan(bad, result, clean):
    """`bad` picks among the output's leading dimension: sequences, or packed rows."""
    for actual, expected in ((result[0], clean[0]), (result[1].mT, clean[1].mT)):
        assert actual[bad].isnan().all()
        torch.testing.assert_close(actual[~bad], expected[~bad])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("width", ["int32", "int64"])
def test_a_bad_range_or_offset_poisons_its_own_sequence(backend, packed, width):
    faults = [("key_end", 71), ("key_end", -1), ("key_start", -1), ("q_offset", 2**29 + 1), ("q_offset", -(2**29) - 1)]
    if width == "int32":
        faults += [("key_end", 2**31 - 1), ("key_start", -(2**31)), ("q_offset", 2**31 - 1), ("q_offset", -(2**31))]
    else:  # the low 32 bits of these would pass
        faults += [("key_end", 2**32 + 5), ("key_start", 5 - 2**32), ("q_offset", 2**32), ("q_offset", -(2**63))]
    batch = len(faults) + 2
    options = {"causal": True, "key_start": [0] * batch, "key_end": [70] * batch, "q_offset": [60] * batch}
    lengths = ([3] * batch, [70] * batch) if packed else (3, 70)
    case = Case("ranges", *lengths, options, batch=batch, heads=(2, 1), indices=width)
    arguments = case.build(backend.device, backend.dtype)
    clean = check(**arguments)

    bad = torch.zeros(batch, dtype=torch.bool, device=backend.device)
    for sequence, (name, value) in zip([1, 2, 3, 4, 6, 7, 8, 9, 10], faults, strict=True):
        arguments[name][sequence], bad[sequence] = value, True
    result = attend(**arguments, return_lse=True)
    assert_only_these_are_nan(bad.repeat_interleave(3) if packed else bad, result, clean)


@pytest.mark.usefixtures("unchecked")
def test_an_offset_outside_the_tensor_poisons_its_own_sequence(backend):
    arguments = Case("offsets", [50, 8, 70], [20, 90, 30], heads=(2, 1)).build(backend.device, backend.dtype)
    clean = check(**arguments)
    row = torch.arange(128, device=backend.device)
    for name, tokens in (("cu_seqlens_q", 128), ("cu_seqlens_k", 140)):
        for first, last in ((-1, tokens + 1), (-(2**31), 2**31 - 1)):
            offsets = arguments[name].clone()
            offsets[0], offsets[-1] = first, last
            result = attend(**arguments | {name: offsets}, return_lse=True)
            assert_only_these_are_nan((row < 50) | (row >= 58), result, clean)


@pytest.mark.usefixtures("unchecked")
def test_falling_offsets_end_and_leave_nothing_behind(backend):
    # On a GPU, enough tiles that a persistent kernel shares them out through its counter.
    heads = (96, 96) if backend.device == "cuda" else (2, 1)
    arguments = Case("falling", [50, 8, 70], [20, 90, 18], heads=heads).build(backend.device, backend.dtype)
    clean = check(**arguments)
    for offsets in ([0, 100, 30, 128], [128, 90, 5, 0], [0, 128, 0, 128], [7, 2**31 - 1, -(2**31), 64]):
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            attend(**arguments | {name: indices(offsets, backend.device)}, return_lse=True)
    poison(backend.device)
    assert_same_bits(attend(**arguments, return_lse=True), clean)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cu_seqlens_q", [0, 3, 9], r"cu_seqlens_q\[2\] is 9; it must be from 0 to 8"),
        ("cu_seqlens_q", [-1, 3, 8], r"cu_seqlens_q\[0\] is -1"),
        ("cu_seqlens_q", [0, 5, 4], r"cu_seqlens_q\[2\] is 4; it must be at least the offset before it"),
        ("cu_seqlens_k", [0, 4, 11], r"cu_seqlens_k\[2\] is 11; it must be from 0 to 10"),
        ("cu_seqlens_k", [5, 4, 10], r"cu_seqlens_k\[1\] is 4"),
        ("key_start", [0, -1], r"key_start\[1\] is -1; it must be at least 0"),
        ("key_end", [5, 6], r"key_end\[0\] is 5; it must be from 0 to the number of keys"),
        ("key_end", [4, -1], r"key_end\[1\] is -1"),
        ("q_offset", [0, 2**29 + 1], r"q_offset\[1\] is 536870913"),
    ],
)
def test_checked_values_raise_before_anything_runs(backend, monkeypatch, name, values, message):
    if backend.device == "cuda":
        monkeypatch.setenv("HEADLONG_CHECK", "1")
    arguments = Case("checked", [3, 5], [4, 6]).build(backend.device, backend.dtype)
    with pytest.raises(ValueError, match=message):
        attend(**arguments | {name: indices(values, backend.device)})
    backend.must_run = False
    assert not backend.runs
