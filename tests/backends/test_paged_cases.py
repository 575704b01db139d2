"""The table of calls on a cache, on every back end."""

import pytest

from tests.paged_cases import PAGED_CASES
from tests.paged_inputs import check_paged


@pytest.mark.parametrize("case", PAGED_CASES, ids=lambda case: case.name)
def test_paged_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check_paged(**arguments)
    assert backend.runs == ["paged"] * backend.must_run
