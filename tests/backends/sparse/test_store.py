"""Storing latent rows: `store_kv` with no values, to plain and `Quantized` pools and to a `LatentCache`."""

import math

import pytest
import torch

import headlong
from tests.backends.test_store import shuffled, tokens
from tests.inputs import indices, relayout
from tests.paged_inputs import E4M3, check_store, new_pools, with_scales
from tests.sparse_inputs import check_latent_store, new_latent_cache

DIMS = {656: 576, 584: 512}


@pytest.mark.parametrize(
    ("dim", "format", "scales", "layout"),
    [
        (576, None, None, "token_major"),
        (576, E4M3, "one", "padded"),
        (21, E4M3, "head", "every_other"),
        (512, E4M3, "dynamic", "token_major"),
    ],
    ids=str,
)
def test_only_keys(backend, dim, format, scales, layout):
    pools = new_pools(3, 16, 2, (dim, dim), format or backend.dtype, backend.device, layout)
    pool, _ = with_scales(pools, scales, 0, torch.Generator().manual_seed(0))
    (k,) = tokens(backend, 2, 3, 2, dims=(dim,))
    check_store(k, None, pool, None, shuffled(backend, 48, 2, 3))
    check_store(k[1], None, pool, None, shuffled(backend, 48, 3).int())


@pytest.mark.parametrize(
    ("size", "page_size", "padding", "layout"),
    [(656, 16, 0, "contiguous"), (656, 1, 16, "every_other"), (584, 3, 0, "padded"), (584, 16, 448, "length_first")],
)
def test_latent_layouts(backend, size, page_size, padding, layout):
    cache = new_latent_cache(48 // page_size, page_size, size, backend.device, padding)
    (k,) = tokens(backend, 2, 3, 1, dims=(DIMS[size],))
    k = k * 2.0 ** torch.linspace(-20, 9, 6 * DIMS[size] // 32).repeat_interleave(32).view(k.shape).to(k)
    check_latent_store(relayout(k, layout), cache, shuffled(backend, 48, 3, 2).T)
    check_latent_store(k[1], cache, shuffled(backend, 48, 3).int())
    assert (cache.data.as_strided((len(cache.data), padding), (cache.data.stride(0), 1), page_size * size) == 255).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("size", "least"), [(656, 2**-13), (584, 2**-22)])
def test_scales_are_the_least_powers_of_two_that_do_not_clip(backend, size, least, dtype):
    rows = [[0, -0.0], [math.nan, math.inf], [-math.inf, 7], [448, 1], [-450, 1], [torch.finfo(dtype).max / 2, 1]]
    k = torch.zeros(6, 1, DIMS[size], dtype=dtype, device=backend.device)
    k[:, 0, :2] = k[:, 0, -2:] = k.new_tensor(rows)
    cache = new_latent_cache(1, 6, size, backend.device)
    check_latent_store(k, cache, torch.arange(6, device=backend.device))
    page = cache.data.flatten().cpu()
    scales = page.view(6, 656)[:, 512:516].clone().view(torch.float32) if size == 656 else 2 ** (page[3456::8] - 127.0)
    assert scales.flatten()[:5].tolist() == [least, least, 2**-6, 1, 2]
    assert cache.dequantize()[0, 2:5, 0, :2].tolist() == [[-7, 7], [448, 1], [-448, 1]]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("size", DIMS)
def test_a_slot_past_the_pool_is_skipped(backend, size):
    whole, (k,) = new_latent_cache(4, 4, size, backend.device).data, tokens(backend, 4, 1, dims=(DIMS[size],))
    check_latent_store(k, headlong.LatentCache(whole[1:3]), indices([8, 5, 2**31 - 1, -1], backend.device))
    slots = indices([2**32 + 1, 2 - 2**32, 2**63 - 1, 7], backend.device, torch.int64)
    check_latent_store(k, headlong.LatentCache(whole[1:3]), slots)
    headlong.store_kv(k, None, headlong.LatentCache(whole[:0]), None, slots)
    assert (whole[::3] == 255).all()


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("kind", [656, 584, "plain"])
def test_new_token_counts_follow_an_earlier_launch(backend, kind):
    for count in (70, 100, 128, 65, 5000, 4097):
        (k,) = tokens(backend, count, 1, dims=(DIMS.get(kind, 576),))
        if kind == "plain":
            pool, _ = new_pools(100, 64, 1, (576, 1), backend.dtype, backend.device)
            check_store(k, None, pool, None, shuffled(backend, 6400, count))
        else:
            check_latent_store(k, new_latent_cache(100, 64, kind, backend.device), shuffled(backend, 6400, count))


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("size", DIMS)
def test_pages_at_odd_addresses(backend, size):
    cache, (k,) = new_latent_cache(3, 3, size, backend.device, padding=1), tokens(backend, 9, 1, dims=(DIMS[size],))
    check_latent_store(k, cache, shuffled(backend, 9, 9))
    assert headlong.explain(headlong.store_kv, k, None, cache, None, shuffled(backend, 9, 9)).backend == "torch"
