"""The kernels of sparse attention, which Triton's interpreter cannot show to compile."""

import pytest

pytest.importorskip("triton")

from tests.backends.triton.compile_ahead import DEVICES, check_fit, every_sparse_kind
from tests.sparse_inputs import check_sparse, check_sparse_gradients


@pytest.mark.parametrize("target", DEVICES)
def test_they_compile_and_fit(target, request):
    if target != "gfx942" and not request.config.getoption("--compile-all"):
        pytest.skip(
            "each target takes seconds, so without --compile-all only the one with the least shared memory runs"
        )
    backward = {"sparse_delta", "sparse_scores", "sparse_dq", "sparse_dkdv", "sum_entries"}
    assert (
        set(check_fit([target], "--sparse")[0])
        == {"attention_forward", "merge_splits", "store_latent_tokens"} | backward
    )


@pytest.mark.only_on("triton-gpu")
@pytest.mark.slow_to_compile
@pytest.mark.parametrize("case", list(every_sparse_kind()), ids=lambda case: case.name)
def test_every_kind_of_tile_is_right(backend, case):
    arguments = case.build(backend.device)
    check_sparse(**arguments)
    for deterministic in (False, True) if case.backward else ():
        check_sparse_gradients(arguments | {"deterministic": deterministic})
