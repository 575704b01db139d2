"""A small dense call leaves some of each CTA's warpgroups idle, so that more SMs have a tile."""

import pytest
import torch

import headlong
from tests import oracle
from tests.backends.backward import test_huge_bias
from tests.backends.forward import test_cases, test_fp8_cases, test_max_score
from tests.cases import CASES, CAUSAL
from tests.fp8_cases import FP8_CASES
from tests.gradients import through_autograd, upstream
from tests.inputs import Case, randn

pytestmark = pytest.mark.only_on("cuda")
HEIGHTS = [1, 2, "all"]


def small_and_dense(cases):
    """With one warpgroup, with two, and with tiles of every height, in turn."""
    chosen = [case for case in cases if not (case.packed or case.large)]
    return [pytest.param(case, HEIGHTS[number % 3], id=case.name) for number, case in enumerate(chosen)]


@pytest.mark.parametrize(("case", "warpgroups"), small_and_dense(CASES))
def test_case(backend, case):
    test_cases.test_case(backend, case)


@pytest.mark.parametrize(("case", "warpgroups"), small_and_dense(FP8_CASES))
def test_fp8_case(backend, case):
    test_fp8_cases.test_fp8_case(backend, case)


@pytest.mark.parametrize("warpgroups", HEIGHTS)
@pytest.mark.parametrize("group", [1, 7, 80])
def test_the_max_score(backend, group):
    test_max_score.test_every_row_of_a_tile_reaches_its_head(backend, group)


@pytest.mark.parametrize("warpgroups", HEIGHTS)
@pytest.mark.parametrize("heads", [(2, 2), (7, 1)], ids=str)
def test_a_backward_pass_renormalises_on_them(backend, heads):
    case = Case("low", 150, 140, {"bias": (heads[0], 150, 140), **CAUSAL}, batch=1, heads=heads)
    arguments = case.build(backend.device, backend.dtype)
    arguments["bias"][:, 20:130:3] = test_huge_bias.LOWEST
    dout, _ = upstream(arguments)
    _, gradients = through_autograd(arguments, dout)
    test_huge_bias.assert_close(gradients, oracle.gradients(dout, **arguments), backend.dtype)


@pytest.mark.parametrize("warpgroups", [None])
@pytest.mark.parametrize(
    "case",
    [
        Case("one_wave", 509, 530, CAUSAL, batch=1, heads=(32, 8), dims=(128, 128), large=True),
        Case("seven_heads", 500, 500, CAUSAL, batch=1, heads=(28, 4), dims=(128, 128), large=True),
        Case("two_warpgroups", 1000, 1000, CAUSAL, batch=1, heads=(16, 8), dims=(256, 256), large=True),
        Case("two_waves", 700, 700, CAUSAL, batch=1, heads=(32, 32), large=True),
        Case("three_waves", 500, 500, CAUSAL, batch=8, heads=(12, 12), large=True),
        Case("three_full_waves", 380, 300, batch=12, heads=(12, 12), large=True),
    ],
    ids=lambda case: case.name,
)
def test_the_heights_and_order_that_a_small_call_gets(backend, case):
    test_cases.test_case(backend, case)


@pytest.mark.parametrize("warpgroups", [None])
def test_a_call_that_starts_early_reads_what_the_one_before_it_wrote(backend):
    def chain(between):
        x = first
        for _ in range(6):
            x = headlong.attention(x, x, x, causal=True, scale=0.01)
            between()
        return x

    first = randn(1, 1500, 2, 128, dtype=backend.dtype, device=backend.device)  # two launches fit the SMs
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = chain(lambda: None)
    graph.replay()
    oracle.assert_same_bits(found, expected)


@pytest.mark.parametrize("warpgroups", [None])
@pytest.mark.parametrize(
    ("batch", "length", "group", "options", "tokens"),
    [
        (1, 256, 4, {}, 16),  # each tile has an SM
        (2, 256, 4, {}, 32),
        (1, 1024, 4, {}, 32),  # two waves, and the second as full as the first
        (1, 784, 4, {}, 48),  # the second wave has only the short last tiles
        (1, 512, 4, CAUSAL, "16 to 48"),  # one wave, whose tiles all end at about the same time
        (1, 768, 4, CAUSAL, 32),  # two waves, in which a short tile follows a long one
        (4, 4096, 4, CAUSAL, 48),
        (1, 16, 80, {}, 1),
        (1, 256, 4, {"batch_invariant": True}, 48),
    ],
)
def test_the_height_follows_the_waves_of_tiles(batch, length, group, options, tokens):
    q, k = (torch.empty(batch, length, heads, 128, dtype=torch.bfloat16) for heads in (8 * group, 8))
    assert f"({tokens} tokens ×" in str(headlong.explain(headlong.attention, q, k, k, **options, target="sm_90"))
