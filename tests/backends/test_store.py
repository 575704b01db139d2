"""`store_kv`: the named slots get exactly the right values, and no other memory changes."""

import math

import pytest
import torch

import headlong
from tests.inputs import indices, randn, relayout
from tests.oracle import assert_same_bits, bits, contents
from tests.paged_inputs import E4M3, E5M2, check_store, new_pools, with_dynamic_scales, with_scales


def tokens(backend, *shape, dims=(64, 64), dtype=None):
    dtype = dtype or backend.dtype
    return [randn(*shape, dim, dtype=dtype, device=backend.device, seed=seed) for seed, dim in enumerate(dims)]


def shuffled(backend, count, *shape):
    """Distinct slots below `count`, of which every fifth is -1."""
    slots = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: math.prod(shape)]
    slots[2::5] = -1
    return slots.view(shape).to(backend.device)


def pools_for(backend, pages=3, page_size=16, dims=(64, 64), dtype=None, layout="token_major"):
    return new_pools(pages, page_size, 2, dims, dtype or backend.dtype, backend.device, layout)


@pytest.mark.parametrize(
    ("pool", "page_size", "layout"),
    [
        ("token_major", 16, "contiguous"),
        ("head_major", 3, "fused"),
        ("heads_first", 1, "transposed"),
        ("halves", 48, "length_first"),
        ("unlike", 16, "unaligned"),
        ("padded", 16, "every_other"),
        ("odd_rows", 3, "padded"),
        ("unaligned", 16, "odd_rows"),
        ("every_other", 16, "contiguous"),
    ],
)
def test_layouts(backend, pool, page_size, layout):
    pools = pools_for(backend, 96 // page_size, page_size, layout=pool)
    k, v = (relayout(tensor, layout) for tensor in tokens(backend, 3, 7, 2))
    check_store(k, v, *pools, shuffled(backend, 96, 7, 3).T)
    check_store(v[0], k[1], *pools, shuffled(backend, 96, 14).int()[::2])
    # The gaps between the elements still hold NaN.
    storages = {pool.untyped_storage().data_ptr(): pool.untyped_storage() for pool in pools}
    written = sum(int((~k.new_empty(0).set_(storage).isnan()).sum()) for storage in storages.values())
    assert written == sum(int((~pool.isnan()).sum()) for pool in pools)


@pytest.mark.parametrize("dims", [(192, 128), (35, 21), (24, 136), (576, 512)], ids=str)
def test_dims(backend, dims):
    check_store(*tokens(backend, 9, 2, dims=dims), *pools_for(backend, dims=dims), shuffled(backend, 48, 9))


def test_v_as_a_view_of_k(backend):
    (k,) = tokens(backend, 9, 2, dims=(576,))
    check_store(k, k[..., :512], *pools_for(backend, dims=(576, 512), layout="v_in_k"), shuffled(backend, 48, 9))


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.float16), (torch.float16, torch.float32), (torch.float16, torch.bfloat16)],
    ids=str,
)
def test_the_cache_keeps_its_own_dtype(backend, source, target):
    check_store(*tokens(backend, 9, 2, dtype=source), *pools_for(backend, dtype=target), shuffled(backend, 48, 9))


@pytest.mark.parametrize(
    ("format", "scales", "sign"),
    [(E4M3, None, 1), (E4M3, "number", -1), (E4M3, ("one", "head"), 1), (E5M2, ("sequence", "head"), -1)],
    ids=str,
)
def test_fp8_divides_by_the_scale(backend, format, scales, sign):
    caches = with_scales(pools_for(backend, dtype=format), scales, 3, torch.Generator().manual_seed(0), sign)
    check_store(*tokens(backend, 3, 5, 2), *caches, shuffled(backend, 48, 3, 5))


@pytest.mark.parametrize(("format", "largest"), [(E4M3, 448), (E5M2, 57344)], ids=str)
def test_fp8_rounds_every_value_to_nearest_and_saturates(backend, format, largest):
    k = torch.arange(-(2**15), 2**15, device=backend.device).short().view(backend.dtype).view(64, 2, 512)
    pools = pools_for(backend, 4, dims=(512, 512), dtype=format)
    check_store(k, k, pools[0], headlong.Quantized(pools[1], 0.5), torch.arange(64, device=backend.device))

    k = torch.zeros_like(k[:1])
    k[0, 0, :4] = torch.tensor([1000, math.inf, -65000, math.nan])
    headlong.store_kv(k, k, *pools, indices([0], backend.device))
    first = contents(pools[0])[0, 0, 0]
    assert first[:3].tolist() == [448 if format == E4M3 else 1024, largest, -largest]
    assert first[3].isnan()


@pytest.mark.parametrize(
    ("format", "dims", "layout"),
    [
        (E4M3, (64, 64), "token_major"),
        (E5M2, (192, 128), "head_major"),
        (E4M3, (80, 512), "padded"),
        (E4M3, (21, 30), "every_other"),
        pytest.param(E4M3, (576, 35), "odd_rows", marks=pytest.mark.not_on("cuda")),  # whose row must fit a warp
    ],
    ids=str,
)
def test_a_store_sets_dynamic_scales(backend, format, dims, layout):
    caches = with_dynamic_scales(pools_for(backend, dims=dims, dtype=format, layout=layout), layout)
    sizes = 2.0 ** torch.arange(-18, 12, device=backend.device).view(3, 5, 2, 1)
    k, v = ((x * sizes).to(x.dtype) for x in tokens(backend, 3, 5, 2, dims=dims))
    check_store(k, v, *caches, shuffled(backend, 48, 3, 5))
    check_store(k[1], v[2], *caches, shuffled(backend, 48, 5).int())  # over some of the same slots
    check_store(k[1], v[2], *caches, indices([-1] * 5, backend.device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dynamic_scales_of_special_rows(backend, dtype):
    info = torch.finfo(dtype)
    rows = [[0, -0.0], [math.nan, math.inf], [-math.inf, 7], [math.nan, -896], [info.max, 1], [info.tiny / 4, 0]]
    k = torch.zeros(6, 2, 64, dtype=dtype, device=backend.device)
    k[:, 1, -2:] = k.new_tensor(rows)
    k_cache, v_cache = with_dynamic_scales(pools_for(backend, dtype=E4M3))
    check_store(k, -k, k_cache, v_cache, torch.arange(6, device=backend.device))
    assert k_cache.scale[0, :4, 1, 0].tolist() == [2**-126, 2**-126, 2**-6, 2]
    assert contents(k_cache)[0, 1:4, 1, -1].tolist() == [448, 448, -448]


def test_only_the_named_slots_change(backend):
    k, v = tokens(backend, 4, 2)
    pools = pools_for(backend, 2)
    check_store(k, v, *pools, indices([3, -1, -1, 20], backend.device))
    for pool, new in zip(pools, (k, v), strict=True):
        assert (~pool.flatten(0, 1).isnan()).flatten(1).any(1).nonzero().flatten().tolist() == [3, 20]
        assert_same_bits((pool[0, 3], pool[1, 4]), (new[0], new[3]))
    check_store(k, v, *pools, indices([-1, -2, -(2**31), -16], backend.device))
    check_store(k, v, *pools, indices([-1, 31, -1, 0], backend.device))


@pytest.mark.usefixtures("unchecked")
def test_a_slot_past_the_pool_is_skipped(backend):
    k, v = tokens(backend, 4, 2)
    whole = pools_for(backend, 5)
    pools = [pool[1:3] for pool in whole]
    check_store(k, v, *pools, indices([32, 5, 2**31 - 1, 47], backend.device))
    check_store(k, v, *pools, indices([2**32 + 1, 2 - 2**32, 2**63 - 1, 31], backend.device, torch.int64))
    headlong.store_kv(k, v, whole[0][:0], whole[1][:0], indices([0, 1, -1, 2], backend.device))
    headlong.store_kv(k, v, whole[0][:, :0], whole[1][:, :0], indices([0, 1, -1, 2], backend.device))
    assert all(pool[0].isnan().all() and pool[3:].isnan().all() for pool in whole)


def test_a_checked_slot_raises_before_anything_is_written(backend, monkeypatch):
    if backend.device == "cuda":
        monkeypatch.setenv("HEADLONG_CHECK", "1")
    with pytest.raises(ValueError, match=r"slots\[1, 0\] is 48; it must be below 48"):
        headlong.store_kv(*tokens(backend, 2, 1, 2), *pools_for(backend), indices([[0], [48]], backend.device))
    headlong.store_kv(*tokens(backend, 0, 2), *pools_for(backend), indices([], backend.device))
    backend.must_run = False
    assert not backend.runs


@pytest.mark.not_on("interpreter")
def test_seventy_thousand_tokens(backend):
    k, v = tokens(backend, 70000, 1, dims=(16, 16))
    pools = new_pools(4400, 16, 1, (16, 16), backend.dtype, backend.device)
    check_store(k[:, None], v[:, None], *pools, shuffled(backend, 70400, 70000, 1))


@pytest.mark.usefixtures("gigabytes")
def test_slots_past_int32(backend):
    # Few of the pools' pages are touched, so on a CPU they take address space and no memory.
    pools = [torch.empty(2**27 + 1, 16, 1, 1, dtype=E4M3, device=backend.device) for _ in range(2)]
    for pool in pools:
        bits(pool)[-1] = 0
    k = torch.full((1, 1, 1), 3, dtype=backend.dtype, device=backend.device)
    headlong.store_kv(k, -k, *pools, indices([2**31 + 5], backend.device, torch.int64))
    for pool, value in zip(pools, (3, -3), strict=True):
        assert contents(pool[-1]).flatten().tolist() == [0] * 5 + [value] + [0] * 10
