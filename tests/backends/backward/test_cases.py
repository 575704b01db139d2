"""The gradients of the case tables, on every back end."""

import pytest
import torch

from tests.backward_cases import LARGE_SUMS, SUMS
from tests.cases import CASES
from tests.gradients import check_autograd, check_backward, directly, upstream
from tests.oracle import assert_same_bits

# Triton's interpreter takes seconds a case, so by default it runs only these.
INTERPRETED = {
    "one_key", "no_keys_but_sinks", "offset_negative", "sinks_narrow", "alibi_per_sequence", "packed_no_sequences",
    "packed_key_ranges", "dim_1", "bias_of_keys", "tiles_window_leaves_keys", "ranges_packed_cross", "blocks_decode",
    "score_decode", "score_packed_indices",
}  # fmt: skip


def parameters(cases):
    slow = [pytest.mark.slow_to_interpret]
    return [pytest.param(case, id=case.name, marks=[] if case.name in INTERPRETED else slow) for case in cases]


@pytest.mark.parametrize("case", parameters(CASES))
def test_autograd(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    # Each kind of case has rows with and without a gradient from the LSE.
    check_autograd(arguments, with_dlse="sinks" in case.options or CASES.index(case) % 3 == 1)
    backend.must_run = arguments["q"].numel() > 0
    if arguments["q"].numel() and arguments["k"].numel() and case.queries != []:
        assert backend.runs == ["forward", "backward"]


@pytest.mark.parametrize("case", parameters(SUMS + LARGE_SUMS))
@pytest.mark.parametrize(
    "deterministic",
    [pytest.param(False, id="any_order"), pytest.param(True, id="in_order", marks=pytest.mark.only_on("gpu"))],
)
def test_sums(backend, case, deterministic):
    arguments = case.build(backend.device, backend.dtype)
    gradients = check_backward(arguments, deterministic=deterministic)
    assert backend.runs == ["forward", "backward"]
    if deterministic:
        assert_same_bits(directly(arguments, *upstream(arguments), deterministic=True), gradients)


@pytest.mark.parametrize(
    "case", parameters(case for case in SUMS + LARGE_SUMS if case.name.endswith(("one_kv_head", "whole", "packed")))
)
def test_sums_kept_in_float32(backend, case):
    gradients = check_backward(case.build(backend.device, backend.dtype), with_dlse=True, grad_dtype=torch.float32)
    assert backend.runs == ["forward", "backward"]
    for gradient in gradients.values():
        assert not torch.equal(gradient, gradient.to(backend.dtype).float())
