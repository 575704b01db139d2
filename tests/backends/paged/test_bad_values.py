"""Lengths and pages out of range: NaN for their own sequence, or `ValueError` where they are read back."""

import pytest
import torch

import headlong
from tests.inputs import indices, poison
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_inputs import PagedCase, check_paged

MIXED = PagedCase("mixed", [60, 90, 70], [50, 2, 9], heads=(4, 1))


def assert_poisons(bad, good, changes, may_be_right=False):
    """With `changes` to the `good` arguments, the sequences or packed rows that `bad` picks are NaN, and no others."""
    clean = check_paged(**good)
    poison(good["q"].device)
    out, lse = headlong.paged_attention(**good | changes, return_lse=True)
    if not may_be_right or out[bad].isnan().any():
        assert out[bad].isnan().all()
        assert lse.mT[bad].isnan().all()
        out[bad], lse.mT[bad] = clean[0][bad], clean[1].mT[bad]
    # Their bits may differ from the clean call's, since the work is shared out differently.
    assert_paged_matches((out, lse), **good)
    assert_same_bits(headlong.paged_attention(**good, return_lse=True), clean)  # nothing is left behind


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(PagedCase("decode", [40] * 12, 2), marks=pytest.mark.slow_to_interpret),
        PagedCase("int64", [40] * 12, 2, indices="int64"),
        pytest.param(PagedCase("contiguous", [40] * 12, page_size=None), marks=pytest.mark.slow_to_interpret),
        pytest.param(PagedCase("mixed", [40] * 12, [9, 1, 9] * 4, heads=(4, 1)), marks=pytest.mark.slow_to_interpret),
        PagedCase("chunks", [700] * 12, 300, page_size=3, large=True),
        PagedCase("split", [6000] * 12, large=True),
    ],
    ids=lambda case: case.name,
)
def test_a_bad_length_or_page_poisons_its_own_sequence(backend, case):
    good = case.build(backend.device, backend.dtype)
    good["key_start"] = torch.zeros_like(good["seq_lens"])
    pages, capacity = good["k_cache"].shape[:2]
    changes = {name: good[name].clone() for name in ("seq_lens", "key_start", "block_table") if name in good}
    wide = case.indices == "int64"  # the low 32 bits of its values would pass
    poisoned = [1, 2, 3, 4, 6]
    if (table := changes.get("block_table")) is not None:
        capacity *= table.shape[1]
        last = (case.lengths[0] - 1) // case.page_size
        table[7, 0], table[8, last], table[9, last // 2] = -1, pages, 2**32 + 1 if wide else 2**31 - 1
        table[11, 1] = 1 - 2**32 if wide else -(2**31)
        poisoned += [7, 8, 9, 11]
    extremes = [2**32 + 5, 5 - 2**32] if wide else [2**31 - 1, -(2**31)]
    changes["seq_lens"][1:5] = torch.tensor([capacity + 1, -1, *extremes])
    changes["key_start"][6] = 5 - 2**32 if wide else -1

    bad = torch.tensor([sequence in poisoned for sequence in range(12)])
    bad = bad.repeat_interleave(torch.tensor(case.queries)) if case.packed else bad
    assert_poisons(bad.to(backend.device), good, changes)


@pytest.mark.usefixtures("unchecked")
def test_keys_in_an_empty_pool_or_table_are_bad(backend):
    good = PagedCase("empty", [0, 7]).build(backend.device, backend.dtype)
    bad = torch.tensor([False, True], device=backend.device)
    assert_poisons(bad, good, {name: good[name][:0] for name in ("k_cache", "v_cache")})
    assert_poisons(bad, good, {"block_table": good["block_table"][:, :0]})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("first", "last"), [(-1, 62), (-(2**31), 2**31 - 1)])
@pytest.mark.slow_to_interpret
def test_an_offset_outside_q_poisons_its_own_sequence(backend, first, last):
    row = torch.arange(61, device=backend.device)
    changes = {"cu_seqlens_q": indices([first, 50, 52, last], backend.device)}
    assert_poisons((row < 50) | (row >= 52), MIXED.build(backend.device, backend.dtype), changes)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("bound", [2, 9])
@pytest.mark.slow_to_interpret
def test_a_sequence_past_max_seqlen_q_is_right_or_nan(backend, bound):
    good = PagedCase("bound", [60, 200, 70], [1, 140, 2], heads=(4, 1)).build(backend.device, backend.dtype)
    row = torch.arange(143, device=backend.device)
    assert_poisons((row >= 1) & (row < 141), good, {"max_seqlen_q": bound}, may_be_right=True)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow_to_interpret
def test_falling_offsets_end_and_leave_nothing_behind(backend):
    good = MIXED.build(backend.device, backend.dtype)
    clean = check_paged(**good)
    for offsets in ([0, 50, 3, 61], [61, 40, 5, 0], [0, 61, 0, 61], [7, 2**31 - 1, -(2**31), 9]):
        headlong.paged_attention(**good | {"cu_seqlens_q": indices(offsets, backend.device)}, return_lse=True)
    poison(backend.device)
    assert_same_bits(headlong.paged_attention(**good, return_lse=True), clean)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("seq_lens", [20, 33], r"seq_lens\[1\] is 33; it must be from 0 to 32"),
        ("seq_lens", [-1, 5], r"seq_lens\[0\] is -1"),
        ("block_table", [[1, -1], [3, -1]], r"block_table\[0, 1\] is -1; it must be one of the cache's 5 pages"),
        ("block_table", [[1, 2], [5, -1]], r"block_table\[1, 0\] is 5"),
        ("key_start", [0, -1], r"key_start\[1\] is -1; it must be at least 0"),
        ("cu_seqlens_q", [0, 3, 6], r"cu_seqlens_q\[2\] is 6; it must be from 0 to 5"),
        ("cu_seqlens_q", [0, 3, 2], r"cu_seqlens_q\[2\] is 2; it must be at least the offset before it"),
        ("cu_seqlens_q", [0, 1, 5], r"cu_seqlens_q\[2\] is 5; it must be at most max_seqlen_q, here 3"),
    ],
)
def test_checked_values_raise_before_anything_runs(backend, monkeypatch, name, values, message):
    if backend.device == "cuda":
        monkeypatch.setenv("HEADLONG_CHECK", "1")
    good = PagedCase("checked", [20, 5], [3, 2], {"max_seqlen_q": 3}, spare=0).build(backend.device, backend.dtype)
    with pytest.raises(ValueError, match=message):
        headlong.paged_attention(**good | {name: indices(values, backend.device)})
    backend.must_run = False
    assert not backend.runs
