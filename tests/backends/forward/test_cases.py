"""The case table, on every back end."""

import pytest

from tests.cases import CASES
from tests.inputs import check


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check(**arguments)
