"""What `draft_mask` means, apart from the oracle's model of it, and masks that are not trees."""

import pytest
import torch

import headlong
from tests.backends.paged.test_bad_values import assert_poisons
from tests.backends.step import test_bad_values as test_step_bad_values
from tests.inputs import indices, randn
from tests.oracle import assert_matches
from tests.paged_inputs import PagedCase, check_paged
from tests.step_inputs import StepCase, check_step

BRANCHES = [[0], [0, 1], [0, 2], [3], [0, 1, 4], [0, 2, 5], [0, 1, 4, 6]]  # each token's ancestors, and itself


def test_each_query_gets_what_it_would_if_its_branch_were_the_only_new_tokens(backend):
    q, k, v = (
        randn(1, length, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed)
        for seed, length in enumerate((7, 12, 12))
    )
    mask = torch.tensor([[[token in branch for token in range(7)] for branch in BRANCHES]], device=backend.device)
    options = {"window": 3, "alibi_slopes": torch.tensor([0.5, 1], device=backend.device)}
    out, lse = headlong.paged_attention(
        q, k, v, indices([12], backend.device), draft_mask=mask, return_lse=True, **options
    )
    for token, branch in enumerate(BRANCHES):
        keys, row = [*range(5), *(5 + each for each in branch)], slice(token, token + 1)
        assert_matches((out[:, row], lse[..., row]), q[:, row], k[:, keys], v[:, keys], causal=True, **options)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("queries", [6, pytest.param(64, marks=pytest.mark.slow_to_interpret)])
def test_only_what_lies_below_the_diagonal_is_read_and_it_need_not_be_a_tree(backend, queries):
    case = StepCase("any", [90], queries, {"window": 4, "alibi_slopes": (4,)}, heads=(4, 1))
    mask = (randn(1, queries, queries) > 0).to(backend.device)
    check_step(**case.build(backend.device, backend.dtype), draft_mask=mask)


def test_one_tree_may_be_expanded_over_the_batch(backend):
    arguments = PagedCase("shared", [20, 9], 5, tree="random").build(backend.device, backend.dtype)
    check_paged(**arguments | {"draft_mask": arguments["draft_mask"][0].expand(2, 5, 5)})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("counts", "width"), [([3, 5, 4], 4), ([3, 12, 2], 8), ([10, 13, 1], 12)], ids=str)
def test_a_sequence_with_more_queries_than_the_mask_has_columns_is_bad(backend, counts, width):
    fields = {"lengths": [20, 30, 25], "queries": counts, "heads": (4, 1), "tree": "deep"}
    good = PagedCase("narrow", **fields).build(backend.device, backend.dtype)
    assert_poisons(slice(counts[0], sum(counts[:2])), good, {"draft_mask": good["draft_mask"][:, :width].clone()})
    if backend.id != "triton-interpreter" or width == 4:
        good = StepCase("narrow", **fields).build(backend.device, backend.dtype)
        test_step_bad_values.assert_poisons([1], good, {"draft_mask": good["draft_mask"][:, :width].clone()})


@pytest.mark.usefixtures("unchecked")
def test_the_rope_tables_need_only_reach_the_deepest_draft(backend):
    good = StepCase("flat", [20, 21], 4, heads=(4, 1), tree="flat").build(backend.device, backend.dtype)
    cos, sin = good["rope"].cos, good["rope"].sin
    good["rope"] = headlong.Rope(cos[:18], sin[:18])
    test_step_bad_values.assert_poisons([1], good, {"rope": headlong.Rope(cos[:17], sin[:17])})
