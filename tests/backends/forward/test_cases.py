"""The case table, on every back end."""

import pytest

from tests.cases import CASES
from tests.inputs import check
from tests.mask_cases import MASK_CASES

# Triton's interpreter takes seconds for each of the masks, so by default it runs every sixth.
SLOW = {case.name: pytest.mark.slow_to_interpret for number, case in enumerate(MASK_CASES) if number % 6}


@pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=SLOW.get(case.name, ())) for case in CASES])
def test_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check(**arguments)
