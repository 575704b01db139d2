"""Which kernels serve a packed batch over a cache."""

import pytest
import torch

import headlong
from headlong._backends.cuda.jit.program import dry_run


@pytest.mark.parametrize(
    ("batch", "dtype", "options", "stems"),
    [
        (16, torch.bfloat16, {"max_seqlen_q": 8}, {"decode"}),
        (16, torch.bfloat16, {"max_seqlen_q": 40}, {"forward"}),
        (17, torch.bfloat16, {"max_seqlen_q": 40}, {"decode", "forward"}),
        (16, torch.bfloat16, {}, {"decode", "forward"}),
        (16, torch.bfloat16, {"max_seqlen_q": 40, "batch_invariant": True}, {"decode", "forward"}),
        (16, torch.float8_e4m3fn, {"max_seqlen_q": 40}, {"decode", "forward"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_few_sequences_beside_a_long_one_get_no_launch_of_their_own(batch, dtype, options, stems):
    q, cache = torch.empty(64, 16, 64, dtype=torch.bfloat16), torch.empty(batch, 32, 8, 64, dtype=dtype)
    with dry_run() as sources, headlong.use_backend("cuda"):
        headlong.paged_attention(
            q, cache, cache, torch.full((batch,), 9), cu_seqlens_q=torch.arange(batch + 1), **options
        )
    assert {source.stem for source in sources} == stems
