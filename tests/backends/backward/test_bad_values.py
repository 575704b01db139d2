"""Indices out of range poison their own sequence's gradients and no others, or raise where they are read back."""

import pytest
import torch

import headlong
from tests.gradients import check_backward, directly, upstream
from tests.inputs import Case, attend, indices
from tests.oracle import assert_same_bits


def assert_only_these_are_poisoned(bad_queries, bad_keys, gradients, clean):
    """The first two pick among the leading dimension: sequences, or packed rows."""
    assert gradients["q"][bad_queries].isnan().all()
    for name, bad in (("q", bad_queries), ("k", bad_keys), ("v", bad_keys)):
        assert not gradients[name][bad].nan_to_num(0).any()
        torch.testing.assert_close(gradients[name][~bad], clean[name][~bad])


@pytest.mark.slow_to_interpret
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("width", ["int32", "int64"])
def test_a_bad_range_or_offset_poisons_its_own_sequence(backend, packed, width):
    faults = [("key_end", 141), ("key_start", -1), ("q_offset", 2**29 + 1)]
    if width == "int32":
        faults += [("key_end", -1), ("key_start", -(2**31)), ("q_offset", 2**31 - 1)]
    else:  # the low 32 bits of these would pass
        faults += [("key_end", 2**32 + 5), ("key_start", 5 - 2**32), ("q_offset", 2**32)]
    options = {"causal": True, "key_start": [0] * 8, "key_end": [140] * 8, "q_offset": [130] * 8}
    lengths = ([3] * 8, [140] * 8) if packed else (3, 140)
    case = Case("ranges", *lengths, options, batch=8, heads=(2, 1), indices=width)
    arguments = case.build(backend.device, backend.dtype)
    clean = check_backward(arguments)

    bad = torch.zeros(8, dtype=torch.bool, device=backend.device)
    for sequence, (name, value) in zip([1, 2, 3, 5, 6, 7], faults, strict=True):
        arguments[name][sequence], bad[sequence] = value, True
    gradients = directly(arguments, *upstream(arguments), poisoned=True)
    rows = (bad.repeat_interleave(count if packed else 1) for count in (3, 140))
    assert_only_these_are_poisoned(*rows, gradients, clean)


@pytest.mark.slow_to_interpret
@pytest.mark.usefixtures("unchecked")
def test_an_offset_outside_the_tensor_poisons_its_own_sequence(backend):
    arguments = Case("offsets", [50, 8, 70], [20, 90, 30], heads=(2, 1)).build(backend.device, backend.dtype)
    clean = check_backward(arguments)
    dout, _ = upstream(arguments)
    row, key = (torch.arange(count, device=backend.device) for count in (128, 140))
    for name, tokens in (("cu_seqlens_q", 128), ("cu_seqlens_k", 140)):
        for first, last in ((-1, tokens + 1), (-(2**31), 2**31 - 1)):
            offsets = arguments[name].clone()
            offsets[0], offsets[-1] = first, last
            gradients = directly(arguments | {name: offsets}, dout, poisoned=True)
            assert_only_these_are_poisoned((row < 50) | (row >= 58), (key < 20) | (key >= 110), gradients, clean)


@pytest.mark.slow_to_interpret
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("deterministic", [False, True])
def test_falling_offsets_end_and_leave_nothing_behind(backend, deterministic):
    """Overlapping sequences share the rows of sums, where a kernel that waits for its turn could wait for ever."""
    heads = (48, 8) if backend.device == "cuda" else (2, 1)
    arguments = Case("falling", [150, 8, 242], [260, 90, 50], heads=heads).build(backend.device, backend.dtype)
    clean = check_backward(arguments, deterministic=True)
    dout, _ = upstream(arguments)
    for offsets in ([0, 300, 30, 400], [400, 290, 5, 0], [0, 400, 0, 400], [7, 2**31 - 1, -(2**31), 264]):
        for names in (["cu_seqlens_q"], ["cu_seqlens_k"], ["cu_seqlens_q", "cu_seqlens_k"]):
            falling = dict.fromkeys(names, indices(offsets, backend.device))
            directly(arguments | falling, dout, deterministic=deterministic)
    assert_same_bits(directly(arguments, dout, poisoned=True, deterministic=True), clean)


def test_checked_values_raise_before_anything_runs(backend, monkeypatch):
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    arguments = Case("checked", [3, 5], [4, 6]).build(backend.device, backend.dtype)
    out, lse = attend(**arguments, return_lse=True)
    for name, values in (("cu_seqlens_q", [0, 3, 9]), ("cu_seqlens_k", [5, 4, 10]), ("key_end", [5, 6])):
        with pytest.raises(ValueError, match=rf"{name}\[\d\] is"):
            headlong.attention_backward(out, out=out, lse=lse, **arguments | {name: indices(values, backend.device)})
    assert backend.runs == ["forward"]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_bad_index_poisons_its_sequence_with_no_keys_at_all(backend, packed):
    lengths = ([3] * 4, [0] * 4) if packed else (3, 0)
    options = {"key_start": [0, -1, 0, 0], "key_end": [0, 0, 1, 0], "q_offset": [0, 0, 0, 2**29 + 1]}
    arguments = Case("no_keys", *lengths, batch=4, heads=(2, 1)).build(backend.device, backend.dtype)
    arguments |= {name: indices(values, backend.device) for name, values in options.items()}
    dq = directly(arguments, *upstream(arguments))["q"].view(4, -1)
    assert not dq[0].any()
    assert dq[1:].isnan().all()
