"""Positions, lengths and pages out of range: NaN for their own sequence, or `ValueError` where they are read back."""

import pytest
import torch

import headlong
from tests.inputs import indices, poison
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3
from tests.rotary_oracle import assert_step_matches, placed_tokens
from tests.step_inputs import Memory, RotateCase, StepCase, check_rotate, check_step, rotation_gradients

MIXED = StepCase("mixed", [60, 90, 70], [50, 2, 9], heads=(4, 1))


def assert_poisons(bad, good, changes):
    """With `changes` to the `good` arguments, the sequences in `bad` are NaN. The others' results and slots are right,
    and nothing else is written but the slots that the good call would write."""
    before, tokens = Memory(good | changes), placed_tokens(**good)
    poison(good["q"].device)
    out, lse = headlong.attention_step(**good | changes, return_lse=True)
    before.assert_unchanged(tokens)

    offsets = good.get("cu_seqlens_q")
    for rows in bad if offsets is None else [slice(*offsets[b : b + 2].tolist()) for b in bad]:
        assert out[rows].isnan().all()
        assert lse.mT[rows].isnan().all()
        out[rows], lse.mT[rows] = 0, -torch.inf
    lengths = good["seq_lens"].clone()
    lengths[bad] = 0
    assert_step_matches((out, lse), **good | {"seq_lens": lengths})
    check_step(**good)  # nothing is left behind


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "case",
    [
        StepCase("int64", [33] * 9, 2, positions="token", indices="int64"),
        pytest.param(StepCase("decode", [33] * 9, positions="token"), marks=pytest.mark.slow_to_interpret),
        pytest.param(
            StepCase("mixed", [33] * 9, [9, 1, 2] * 3, heads=(4, 1), positions="token"),
            marks=pytest.mark.slow_to_interpret,
        ),
        StepCase("split", [6001] * 9, 2, positions="token", large=True),
    ],
    ids=lambda case: case.name,
)
def test_a_bad_position_length_or_page_poisons_its_own_sequence(backend, case):
    good = case.build(backend.device, backend.dtype)
    changes = {name: good[name].clone() for name in ("positions", "seq_lens", "block_table")}
    wide = case.indices == "int64"  # the low 32 bits of its values would pass
    offsets = good["cu_seqlens_q"].tolist() if case.packed else range(0, 10 * case.queries, case.queries)
    positions, last = changes["positions"].view(-1), (case.lengths[0] - 1) // case.page_size
    positions[offsets[0]] = len(good["rope"].cos)
    positions[offsets[2] - 1] = -1
    positions[offsets[3]] = 2**32 + 1 if wide else 2**31 - 1
    changes["seq_lens"][4:6] = torch.tensor([-1, 2**32 + case.lengths[0] if wide else 2**31 - 1])
    changes["block_table"][6, last] = len(good["k_cache"])
    changes["block_table"][7, last] = 1 - 2**32 if wide else -1
    assert_poisons([0, 1, 3, 4, 5, 6, 7], good, changes)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("case", [StepCase("decode", [40, 41, 7], 2), MIXED], ids=lambda case: case.name)
@pytest.mark.slow_to_interpret
def test_a_length_past_the_tables_poisons_its_own_sequence(backend, case):
    good = case.build(backend.device, backend.dtype)
    assert_poisons([1], good, {"rope": headlong.Rope(good["rope"].cos[:-1], good["rope"].sin[:-1])})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("page_size", [16, None], ids=["paged", "contiguous"])
@pytest.mark.slow_to_interpret
def test_a_token_past_the_capacity_does_not_reach_the_next_sequence(backend, page_size):
    case = StepCase("full", [32, 32], 2, page_size=page_size, spare=0, positions="token")
    assert_poisons([0], case.build(backend.device, backend.dtype), {"seq_lens": indices([33, 32], backend.device)})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow_to_interpret
def test_tokens_for_an_empty_pool_or_table_are_bad(backend):
    for emptied in (lambda good: {name: good[name][:0] for name in ("k_cache", "v_cache")},
                    lambda good: {"block_table": good["block_table"][:, :0]}):  # fmt: skip
        good = StepCase("empty", [0, 7]).build(backend.device, backend.dtype)
        out = headlong.attention_step(**good | emptied(good))
        assert not out[0].any()
        assert out[1].isnan().all()


@pytest.mark.slow_to_interpret
def test_a_token_that_no_query_sees_needs_no_page(backend):
    arguments = StepCase("unseen", [17, 17], 2, {"key_start": [16, 0]}).build(backend.device, backend.dtype)
    page = arguments["block_table"][0, 0].item()
    before = Memory(arguments | {"block_table": None})
    skipping = arguments["block_table"].clone()
    skipping[0, 0] = -1
    result = headlong.attention_step(**arguments | {"block_table": skipping}, return_lse=True)
    tokens = placed_tokens(**arguments)
    before.assert_unchanged(tokens._make(field[tokens.page != page] for field in tokens))
    assert_same_bits(result, check_step(**arguments))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow_to_interpret
def test_an_offset_outside_q_poisons_its_own_sequence(backend):
    good = MIXED.build(backend.device, backend.dtype)
    out = headlong.attention_step(**good | {"cu_seqlens_q": indices([-1, 50, 52, 2**31 - 1], backend.device)})
    assert out[:50].isnan().all()
    assert out[52:].isnan().all()
    out[:50] = out[52:] = 0
    assert_step_matches(out, **good | {"seq_lens": indices([0, 90, 0], backend.device)})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow_to_interpret
def test_bad_offsets_write_only_inside_the_caches(backend):
    good = StepCase("offsets", [60, 90, 70], [50, 2, 9], heads=(4, 1), pool="padded").build(
        backend.device, backend.dtype
    )
    pages, page_size = good["k_cache"].shape[:2]
    slot = torch.arange(pages * page_size, device=backend.device)
    every_slot = placed_tokens(**good)._replace(page=slot // page_size, offset=slot % page_size)
    before = Memory(good)
    for offsets in ([-1, 50, 52, 62], [0, 50, 3, 61], [61, 40, 5, 0], [7, 2**31 - 1, -(2**31), 9]):
        headlong.attention_step(**good | {"cu_seqlens_q": indices(offsets, backend.device)})
    before.assert_unchanged(every_slot)
    check_step(**MIXED.build(backend.device, backend.dtype))  # nothing is left behind


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_a_bad_position_poisons_its_own_token(backend, kind):
    good = RotateCase("bad", (6,), positions="token", indices=kind, rotary_dim=16).build(backend.device, backend.dtype)
    positions = good["positions"].clone()
    positions[1:5] = torch.tensor([-1, 50, *([2**32, -(2**32)] if kind == "int64" else [2**31 - 1, -(2**31)])])
    douts = check_rotate(**good)
    clean, poisoned = (rotation_gradients(good | {"positions": one}, douts) for one in (good["positions"], positions))
    assert all(out[1:5].isnan().all() for out in poisoned[0])
    assert_same_bits(
        *([tensor[::5] for tensor in (*result, *gradients[:2])] for result, gradients in (poisoned, clean))
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [0, 1, 2, 20, 4]}, r"positions\[3\] is 20; it must be from 0 to 19"),
        ({"positions": [-1]}, r"positions\[0\] is -1"),
        ({"seq_lens": [21, 5]}, r"seq_lens\[0\] is 21; it must be at most 20, the positions in rope"),
        ({"seq_lens": [20, 33]}, r"seq_lens\[1\] is 33; it must be from 0 to 32"),
        ({"block_table": [[1, 2], [5, -1]]}, r"block_table\[1, 0\] is 5"),
        ({"cu_seqlens_q": [0, 3, 2]}, r"cu_seqlens_q\[2\] is 2; it must be at least the offset before it"),
        ({}, r"v_cache.scale\[1, 0\] is 0; it must be other than 0"),
    ],
)
def test_a_step_s_checked_values_raise_before_anything_runs(backend, monkeypatch, changes, message):
    if backend.device == "cuda":
        monkeypatch.setenv("HEADLONG_CHECK", "1")
    case = StepCase("checked", [20, 5], [3, 2], spare=0, cache_dtype=E4M3, scales="head")
    good = case.build(backend.device, backend.dtype)
    if not changes:
        good["v_cache"].scale[1] = 0
    with pytest.raises(ValueError, match=message):
        headlong.attention_step(**good | {name: indices(values, backend.device) for name, values in changes.items()})
    backend.must_run = False
    assert not backend.runs


def test_a_rotation_s_checked_positions_raise_before_anything_runs(backend, monkeypatch):
    if backend.device == "cuda":
        monkeypatch.setenv("HEADLONG_CHECK", "1")
    arguments = RotateCase("checked", positions="token").build(backend.device, backend.dtype)
    arguments["positions"][1, 3] = 50
    with pytest.raises(ValueError, match=r"positions\[1, 3\] is 50; it must be from 0 to 49"):
        headlong.qk_norm_rope(**arguments)
    backend.must_run = False
    assert not backend.runs
