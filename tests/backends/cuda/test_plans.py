"""`explain` on the cuda back end, which needs no GPU in a dry run."""

import pytest
import torch

import headlong
from headlong._backends.cuda.jit.program import dry_run


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_an_empty_backward_pass_has_no_kernel(batch, queries, keys):
    q, k = (torch.zeros(batch, length, 2, 64, dtype=torch.bfloat16) for length in (queries, keys))
    with dry_run(), headlong.use_backend("cuda"):
        explanation = headlong.explain(headlong.attention_backward, q, q, k, k, q, torch.zeros(batch, 2, queries))
    assert explanation.backend == "cuda"
    assert "kernel: none, since no query meets a key" in repr(explanation)
