"""Every case of `sparse_cases.py` against the oracle, forward and backward."""

import pytest
import torch

import headlong
from tests.sparse_cases import FP8, PLAIN, QUICK, QUICK_FP8, with_gradients
from tests.sparse_inputs import SparseCase, check_sparse, check_sparse_gradients, sparse_gradients
from tests.sparse_oracle import assert_gradients_match, assert_matches

# A CPU runs the quick cases and these. Triton compiles a kernel for most cases, so it runs those and a few more.
ON_A_CPU = {"mla", "k_is_v", "no_entries", "no_rows", "invariant", "fp64", "dims_20_100", "v32_fp16"}
ALWAYS_COMPILED = {
    "mla",
    "k_is_v",
    "heads_128",
    "entries_1100",
    "v32_128_heads",
    "v4_16_heads",
    "e4m3_dynamic",
    "prefill_128",
}


def cases(quick, others):
    def marks(case):
        slow = [pytest.mark.slow_to_compile] * (case.name not in ALWAYS_COMPILED)
        return [pytest.mark.slow_to_interpret, *slow, *[pytest.mark.not_on("torch-cpu")] * (case.name not in ON_A_CPU)]

    given = [pytest.param(case, id=case.name, marks=marks(case) * (case in others)) for case in (*quick, *others)]
    return pytest.mark.parametrize("case", given)


@cases(QUICK + QUICK_FP8, PLAIN + FP8)
def test_forward(backend, case):
    check_sparse(**case.build(backend.device, backend.dtype))
    assert backend.runs == ["sparse"]


@cases(with_gradients(QUICK), with_gradients(PLAIN))
def test_backward(backend, case):
    """Every other case is deterministic, and every third has a gradient through the LSE."""
    number = sum(case.name.encode())
    arguments = case.build(backend.device, backend.dtype) | {"deterministic": number % 2 == 0}
    check_sparse_gradients(arguments, with_dlse=number % 3 == 0)
    assert backend.runs == ["sparse", "sparse_backward"][: 2 if case.entries and case.rows else 1]


def test_the_checks_notice_one_missing_entry():
    arguments = SparseCase("checked", 3, 30, heads=(2, 1), dims=(16, 8)).build()
    fewer = arguments | {"counts": torch.tensor([30, 29, 30])}
    with pytest.raises(AssertionError, match="out of shape"):
        assert_matches(headlong.sparse_attention(**fewer), **arguments)
    found, dout, _ = sparse_gradients(fewer)
    for name, gradient in found.items():
        with pytest.raises(AssertionError, match=f"d{name} of shape"):
            assert_gradients_match({name: gradient}, dout, **arguments)
