"""Every case of `sparse_cases.py` against the oracle, forward and backward."""

import pytest

from tests.sparse_cases import FP8, PLAIN, QUICK, QUICK_FP8, with_gradients
from tests.sparse_inputs import check_sparse, check_sparse_gradients

MANY = [pytest.mark.slow_to_interpret, pytest.mark.slow_to_compile]


def cases(quick, others):
    given = [pytest.param(case, id=case.name, marks=MANY * (case in others)) for case in (*quick, *others)]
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
