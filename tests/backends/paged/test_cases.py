"""The table of calls on a cache, on every back end."""

import pytest

from tests.paged_cases import PAGED_CASES
from tests.paged_inputs import check_paged

# A spread of the table, which takes seconds in all.
ALWAYS_INTERPRETED = {
    "page_3", "contiguous_and_full", "strided_indices", "no_table_entries", "drafts_past_the_keys", "group_71",
    "chunk_not_causal", "packed_drafts", "packed_no_sequences", "key_start_and_window", "every_option",
    "float32_over_float16", "e4m3_negative_scales", "e5m2", "dim_35_21", "dim_576_512", "tree_past_the_keys",
    "tree_key_start", "tree_alibi_64_tokens", "tree_window_flat", "tree_packed_drafts", "dynamic_contiguous",
    "dynamic_far_apart_float16", "dynamic_key_start_and_window", "ranges_decode", "ranges_tree",
}  # fmt: skip
assert {case.name for case in PAGED_CASES}.issuperset(ALWAYS_INTERPRETED)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in ALWAYS_INTERPRETED else pytest.mark.slow_to_interpret)
        for case in PAGED_CASES
    ],
)
def test_paged_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check_paged(**arguments)
    assert backend.runs == ["paged"] * backend.must_run
