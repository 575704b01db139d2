"""Caches whose offsets overflow 32 bits, large batches, and sizes that keep changing."""

import random

import pytest
import torch

import headlong
from tests.backends.forward.test_sizes import draw, kernels_loaded
from tests.inputs import indices, randn
from tests.oracle import assert_paged_matches, assert_same_bits, bits
from tests.paged_inputs import E4M3, PagedCase, check_paged


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("format", [None, E4M3], ids=str)
@pytest.mark.slow_to_interpret
def test_pages_past_int32(backend, format):
    # Few of the pool's pages are touched, so on a CPU it takes address space and no memory.
    pool = torch.empty(65600, 2, 16, 8, 128, dtype=format or backend.dtype, device=backend.device)
    watched = bits(pool) if backend.device == "cuda" else bits(pool)[:70]
    k, v, q = draw(backend, 3, 1, 40, 8, 128)
    key, lengths = torch.arange(40, device=backend.device), indices([40], backend.device)
    results = []
    for pages in ([0, 1, 2], [65599, 65536, 3]):
        watched.zero_()
        table = indices([pages], backend.device)
        headlong.store_kv(k, v, pool[:, 0], pool[:, 1], table[:, key // 16] * 16 + key % 16)
        changed = watched.view(torch.uint8).flatten(1).amax(1).nonzero().flatten().tolist()
        assert changed == sorted(page for page in pages if page < len(watched))
        queries = [q[:, -1:]] if backend.id == "triton-interpreter" else [q[:, -1:], q]
        results.append([headlong.paged_attention(one, pool[:, 0], pool[:, 1], lengths, table) for one in queries])
    assert_same_bits(*results)
    for one, result in zip(queries, results[1], strict=True):
        assert_paged_matches(result, one, k.to(pool.dtype), v.to(pool.dtype), lengths)


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["sequences", "tokens", "heads"])
@pytest.mark.slow_to_interpret
def test_a_contiguous_cache_past_int32(backend, axis):
    buffer = torch.empty(2**31 + 2**27, dtype=backend.dtype, device=backend.device)
    k, v = draw(backend, 2, 3, 40, 2, 64)
    strides = list(k.stride())
    strides[axis] = (2**31 // (k.shape[axis] - 1) // 2**18 + 2) * 2**18
    caches = [buffer.as_strided(k.shape, strides, number * 2**16) for number in range(2)]
    headlong.store_kv(k, v, *caches, torch.arange(120, device=backend.device).view(3, 40))
    assert_same_bits(caches, [k, v])
    lengths = indices([40, 17, 40], backend.device)
    for queries in (1, 9):
        q = randn(3, queries, 8, 64, dtype=backend.dtype, device=backend.device)
        assert_paged_matches(headlong.paged_attention(q, *caches, lengths), q, k, v, lengths)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_decode_at_batch_5000(backend, packed):
    queries = [1] * 4999 + [9] if packed else 1
    # The bound keeps the torch back end from padding every sequence to all the tokens.
    options = {"max_seqlen_q": 9} if packed else {}
    case = PagedCase("crowd", [index % 41 for index in range(5000)], queries, options, heads=(4, 1))
    check_paged(**case.build(backend.device, backend.dtype))


@pytest.mark.only_on("gpu")
def test_more_sequences_than_a_grid_dimension_holds(backend):
    q, k, v = draw(backend, 3, 70000, 1, 1, 64)
    lengths = torch.arange(70000, device=backend.device).remainder(3).clamp(max=1).int()
    assert_same_bits(headlong.paged_attention(q, k, v, lengths), v * lengths[:, None, None, None])


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_new_sizes_do_not_recompile(backend):
    between = random.Random(0).randint
    (q,), pools = draw(backend, 1, 40, 1, 8, 64), draw(backend, 2, 64, 48, 2, 64)
    (new,) = draw(backend, 1, 40, 2, 64)
    before = kernels_loaded(backend)
    for step in range(200):
        batch, width, page_size = between(1, 40), between(1, 2 ** between(0, 7)), between(1, 48)
        k_cache, v_cache = (pool[:, :page_size] for pool in pools)
        lengths = indices([between(0, width * page_size) for _ in range(batch)], backend.device)
        table = (torch.arange(batch * width, device=backend.device).view(batch, width) * 37 % 64).int()
        headlong.store_kv(new[:batch], new[:batch], k_cache, v_cache, torch.arange(batch, device=backend.device))
        arguments = (q[:batch], k_cache, v_cache, lengths, table)
        result = headlong.paged_attention(*arguments, return_lse=True)
        if step % 25 == 0:
            assert_paged_matches(result, *arguments)
    assert kernels_loaded(backend) - before <= 6
