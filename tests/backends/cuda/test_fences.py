"""Tensors with no memory mapped on either side. The kernel's tensor maps start before their tensors, and any access
there is a fault here, where in PyTorch's pools it would mostly go unseen."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

import headlong
from headlong._core.calls import BackwardCall, Gradients
from headlong._core.spec import Spec
from headlong._ops import launch_cache
from tests.inputs import indices, randn
from tests.oracle import assert_gradients_match, assert_matches, assert_paged_matches

pytestmark = pytest.mark.only_on("cuda")

PAGE = 2 << 20


def checked(result):
    assert result[0] == 0, result[0]
    return result[-1]


@contextlib.contextmanager
def fenced_page():
    from cuda.bindings import driver

    memory, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (memory.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, torch.cuda.current_device()
    reserved = checked(driver.cuMemAddressReserve(3 * PAGE, PAGE, 0, 0))
    handle, page = checked(driver.cuMemCreate(PAGE, memory, 0)), int(reserved) + PAGE
    checked(driver.cuMemMap(page, PAGE, 0, handle, 0))
    checked(driver.cuMemSetAccess(page, PAGE, [access], 1))
    interface = {"shape": (PAGE // 2,), "typestr": "<f2", "data": (page, False), "version": 2}
    yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").view(torch.bfloat16)
    torch.cuda.synchronize()
    checked(driver.cuMemUnmap(page, PAGE))
    checked(driver.cuMemRelease(handle))
    checked(driver.cuMemAddressFree(reserved, 3 * PAGE))


def placer(side):
    seeds = itertools.count()

    def place(page, *shape):
        values = randn(*shape, dtype=torch.bfloat16, device="cuda", seed=next(seeds)).flatten()
        return (page[: len(values)] if side == "start" else page[-len(values) :]).copy_(values).view(shape)

    torch.cuda.synchronize()  # makes the context
    return place


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(("dim", "heads"), [(64, 1), (128, 3), (72, 2), (256, 2)])
def test_nothing_beside_a_tensor_is_touched(backend, monkeypatch, side, dim, heads):
    place = placer(side)
    with fenced_page() as q_page, fenced_page() as k_page, fenced_page() as v_page, fenced_page() as out_page:
        monkeypatch.setattr(Spec, "new_outputs", lambda call, _: (place(out_page, *call.q.shape), None))
        for length in (1, 2, 7, 8, 9, 16, 33, 63, 64, 79, 127, 129, 193):
            q = place(q_page, 1, length, heads, dim)
            k, v = (place(page, 1, length, 1, dim) for page in (k_page, v_page))
            none, every = indices([0], "cuda"), indices([length], "cuda")
            for options in ({}, {"key_end": none}, {"key_start": every}, {"causal": True, "q_offset": -length // 2}):
                assert_matches(headlong.attention(q, k, v, **options), q, k, v, **options)
            packed = q[0], k[0], v[0], indices([0, 0, length // 2, length], "cuda")
            assert_matches(headlong.varlen_attention(*packed), *packed)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_maps_that_serve_a_class_of_sizes_stay_inside_each(backend, side, packed):
    place = placer(side)
    cache, table = randn(20, 16, 1, 64, dtype=torch.bfloat16, device="cuda"), torch.arange(20, device="cuda")
    with fenced_page() as q_page, fenced_page() as out_page:
        for size in (16, 9, 13, 16):
            shape, batch = ((10 * size, 3, 64), 1) if packed else ((size, 10, 3, 64), size)
            q, out = place(q_page, *shape), place(out_page, *shape)
            call = q, cache, cache, indices([300] * batch, "cuda"), table.repeat(batch, 1)
            options = {"cu_seqlens_q": indices([0, len(q)], "cuda")} if packed else {}
            assert_paged_matches(headlong.paged_attention(*call, **options, out=out), *call, **options)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(("dim", "heads"), [(64, 1), (128, 3), (256, 2)])
def test_nothing_beside_a_gradient_is_touched(backend, monkeypatch, side, dim, heads):
    place = placer(side)
    with contextlib.ExitStack() as stack:
        pages = [stack.enter_context(fenced_page()) for _ in range(7)]

        def new_outputs(call):
            inputs = call.forward.q, call.forward.k, call.forward.v
            gradients = (place(page, *like.shape) for page, like in zip(pages[4:], inputs, strict=True))
            return Gradients(*gradients, None, torch.empty_like(call.lse))

        monkeypatch.setattr(BackwardCall, "new_outputs", new_outputs)
        for length in (1, 9, 63, 129, 193):
            q, dout, k, v = (
                place(page, 1, length, count, dim) for page, count in zip(pages, (heads, heads, 1, 1), strict=False)
            )
            for options in ({}, {"key_end": indices([0], "cuda")}, {"causal": True, "q_offset": -length // 2}):
                launch_cache.clear()  # which make their own outputs
                out, lse = headlong.attention(q, k, v, **options, return_lse=True)
                gradients = headlong.attention_backward(dout, q, k, v, out, lse, **options)
                assert_gradients_match(gradients, dout, q, k, v, **options)
