"""Values of very different sizes in one cache with dynamic scales."""

import pytest
import torch

import headlong
from tests.inputs import indices, randn
from tests.paged_inputs import E4M3, check_paged, new_pools, with_dynamic_scales

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def check(backend, dtype, scores, v):
    """Store keys that have these scores, and the values `v`, [keys, 64]. Then attend, with fp32 output.

    On a GPU, many queries follow the one, since another kernel may take them.
    """
    k = torch.zeros(1, len(v), 1, 64)
    k[0, :, 0, 0] = scores
    q = torch.zeros(1, 1, 4, 64, dtype=dtype, device=backend.device)
    q[..., 0] = 8
    k_cache, v_cache = with_dynamic_scales(new_pools(1, len(v), 1, (64, 64), E4M3, backend.device))
    tokens = k.to(backend.device), v.view(k.shape).to(backend.device)
    headlong.store_kv(*tokens, k_cache, v_cache, torch.arange(len(v), device=backend.device)[None])
    lengths = indices([len(v)], backend.device)
    arguments = {
        "k_cache": k_cache,
        "v_cache": v_cache,
        "seq_lens": lengths,
        "out_dtype": torch.float32,
        "causal": False,
    }
    counts = (1, 20) if backend.device == "cuda" else (1,)
    return torch.cat([check_paged(q=q.repeat(1, count, 1, 1), **arguments)[0] for count in counts], 1)


@each_dtype
@pytest.mark.parametrize("place", [0, 150, 299])
def test_a_large_value_with_no_weight_costs_the_others_nothing(backend, dtype, place):
    scores, v = randn(300), randn(300, 64, seed=1) * 2.0**-30
    scores[place], v[place] = -96, 2.0**14
    check(backend, dtype, scores, v)


@each_dtype
def test_a_row_of_zeros_costs_small_values_nothing(backend, dtype):
    """With a scale of 1, the others' P would underflow beside its own."""
    v = randn(300, 64, seed=1) * 2.0**-40
    v[::7] = 0
    check(backend, dtype, randn(300), v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [2.0**126, 2.0**-90])
def test_values_near_the_ends_of_fp32s_range(backend, dtype, size):
    out = check(backend, dtype, torch.zeros(600), torch.full((600, 64), size))  # enough for KV splits
    assert (out / size - 1).abs().max() < 2**-7
