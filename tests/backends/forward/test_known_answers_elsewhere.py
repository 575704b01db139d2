"""The inputs of `test_known_answers.py` and `test_merge.py`, through other entry points and in other dtypes."""

import pytest
import torch

import headlong
from tests.backends.forward.test_known_answers import ODD_DIMS
from tests.backends.test_merge import merge
from tests.fp8_inputs import E4M3, check_fp8, to_fp8
from tests.inputs import attend, indices, poison, randn
from tests.paged_inputs import PagedCase, check_paged

pytestmark = pytest.mark.slow_to_interpret

WINDOW = [0, 0.5, 1, *(index - 1.5 for index in range(3, 16))]


def mean_of_visible(backend, entry, queries, values, **options):
    """With q = 0 in fp16, each query's output is the mean of the values that it sees."""
    v = torch.tensor(values).to(backend.device, torch.float16)[None, :, None, None].repeat(1, 1, 1, 64)
    q = v.new_zeros(1, queries, 1, 64)
    poison(backend.device)
    if entry == "paged":
        out = headlong.paged_attention(q, v, v, indices([len(values)], backend.device), **options)[0]
    elif entry == "packed":
        offsets = (indices([0, length], backend.device) for length in (queries, len(values)))
        out = headlong.varlen_attention(q[0], v[0], v[0], *offsets, causal=True, **options)
    else:
        out = headlong.attention(q, v, v, causal=True, **options)[0]
    assert (out == out[..., :1]).all()
    return out[:, 0, 0].tolist()


@pytest.mark.parametrize("entry", ["dense", "packed", "paged"])
def test_ramps_and_rows_that_see_nothing(backend, entry):
    for queries in (5, 300):
        assert mean_of_visible(backend, entry, queries, [1, 2]) == [0] * (queries - 2) + [1, 1.5]
    assert mean_of_visible(backend, entry, 16, range(16), window=4) == WINDOW
    assert mean_of_visible(backend, entry, 1, range(16), window=4) == WINDOW[-1:]
    assert mean_of_visible(backend, entry, 2, range(5)) == [1.5, 2]
    if entry != "paged":
        assert mean_of_visible(backend, entry, 2, range(5), q_offset=0) == [0, 0.5]


@pytest.mark.slow_to_compile
@pytest.mark.parametrize(
    "case",
    [PagedCase(f"{d}_{dv}", [37, 150], dims=(d, dv), pool="padded", layout="padded") for d, dv in ODD_DIMS],
    ids=lambda case: case.name,
)
def test_odd_head_dims_in_a_wider_cache(backend, case):
    check_paged(**case.build(backend.device, backend.dtype))


@pytest.mark.parametrize("queries", [1, 5, 130])
def test_odd_groups_over_a_cache(backend, queries):
    for heads, kv_heads in ((9, 3), (40, 8), (12, 2), (28, 4), (64, 4), (71, 1)):
        case = PagedCase("groups", [queries + 9], queries, heads=(heads, kv_heads))
        arguments = case.build(backend.device, backend.dtype)
        arguments["v_cache"].mul_(0).add_(torch.arange(kv_heads, device=backend.device)[:, None])  # NaN stays NaN
        out, _ = check_paged(**arguments)
        assert (out.round() == (torch.arange(heads) // (heads // kv_heads)).to(out)[:, None]).all()


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_unlike_scales_of_keys_and_values(backend, packed):
    q, k, v = (randn(*(() if packed else (1,)), 70, 2, 64, device=backend.device, seed=seed) for seed in range(3))
    offsets = {"cu_seqlens_q": indices([0, 9, 70], backend.device)} if packed else {}
    tensors = to_fp8(q, E4M3), to_fp8(k, E4M3, 0.25, 0.25), to_fp8(v, E4M3, 0.5, 0.5)
    check_fp8(backend, *tensors, **offsets, causal=True)


@pytest.mark.not_on("cuda")
def test_the_log_is_natural_in_float32(backend):
    values = (torch.full((1, keys, 1, 64), value, device=backend.device) for keys, value in ((3072, 0.0), (64, 1.0)))
    out, lse = merge(*zip(*(attend(v.new_zeros(1, 1, 1, 64), v, v, return_lse=True) for v in values), strict=True))
    assert (out - 0.020408).abs().max() < 1e-6
    assert (lse - 8.0507).abs().max() < 1e-4
