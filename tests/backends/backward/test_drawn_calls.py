"""The gradients of calls drawn at random, each from its own seed, against the oracle's."""

import pytest

from tests.backends.forward.test_drawn_calls import draw_case
from tests.gradients import check_autograd


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("share", [0, *(pytest.param(share, marks=pytest.mark.only_on("gpu")) for share in (1, 2))])
def test_drawn_calls(backend, share):
    failures = []
    for seed in range(100 * share, 100 * share + (8 if backend.id == "triton-interpreter" else 100)):
        case = draw_case(seed, few_kernels=backend.id in ("cuda-gpu", "triton-gpu"))
        arguments = case.build(backend.device, backend.dtype) | {"deterministic": seed % 3 == 0}
        try:
            check_autograd(arguments, with_dlse=seed % 2 == 1)
        except AssertionError as error:
            failures.append(f"{case}: {error}")
    assert not failures, "\n".join(failures)
    assert "backward" in backend.runs
