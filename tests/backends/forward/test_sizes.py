"""Sizes that overflow 32-bit offsets or a launch's grid, and sizes that keep changing."""

import random
from itertools import accumulate

import pytest
import torch

import headlong
from tests.inputs import Case, attend, check, indices
from tests.oracle import assert_matches, assert_same_bits


def draw(backend, count, *shape):
    """Random tensors made on the device, which for large ones is much quicker than `inputs.randn`."""
    generator = torch.Generator(backend.device).manual_seed(0)
    return torch.randn(count, *shape, generator=generator, dtype=backend.dtype, device=backend.device).unbind()


@pytest.mark.only_on("gpu")
def test_workspace_offsets_past_int32(backend):
    q, k, v = draw(backend, 3, 8300, 1, 16, 128)
    assert_same_bits(attend(q, k, v, return_lse=True)[0], v)


@pytest.mark.usefixtures("gigabytes")
def test_input_offsets_past_int32(backend):
    # Few of the buffer's pages are touched, so on a CPU it takes address space and no memory.
    buffer = torch.empty(2**31 + 2**27, dtype=backend.dtype, device=backend.device)
    dense = Case("far_apart", 66, None, {"causal": True}, batch=3, heads=(2, 2))
    packed = Case("far_apart", [60, 6], None, {"causal": True}, heads=(2, 2))
    for case, axis in ((dense, 0), (dense, 1), (dense, 2), (packed, 0)):
        arguments = case.build(backend.device, backend.dtype)
        for number, name in enumerate("qkv"):
            tensor = arguments[name]
            strides = list(tensor.stride())
            strides[axis] = (2**31 // (tensor.shape[axis] - 1) // 2**18 + 2) * 2**18
            arguments[name] = buffer.as_strided(tensor.shape, strides, number * 2**16).copy_(tensor)
        assert_matches(attend(**arguments, return_lse=True), **arguments)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
@pytest.mark.usefixtures("gigabytes")
def test_output_offsets_past_int32(backend):
    """Each sequence has 128 queries and one key, so all its rows are that key's value."""

    def assert_is_v(out):
        rows = out.view(8300, 128, 16, 128)
        assert_same_bits((rows.amin(1), rows.amax(1)), (v, v))

    k, v = draw(backend, 2, 8300, 16, 128)
    q = v.new_zeros(8300, 128, 16, 128)
    assert q.numel() > 2**31
    starts = torch.arange(8301, dtype=torch.int32, device=backend.device)
    assert_is_v(attend(q.flatten(0, 1), k, v, 128 * starts, starts, return_lse=True)[0])
    v = -v  # the next output reuses that memory
    out, lse = attend(q, k[:, None], v[:, None], return_lse=True)
    assert_is_v(out)
    del q
    assert_is_v(headlong.merge_states([out, out], [lse, lse])[0])


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("shape", [(65536, 4, 1, 64), (1, 2, 66000, 64)], ids=["sequences", "heads"])
def test_more_than_a_grid_dimension_holds(backend, shape):
    check(*draw(backend, 3, *shape), causal=True)


@pytest.mark.not_on("interpreter")
def test_seventy_thousand_packed_sequences(backend):
    q, k, v = draw(backend, 3, 70000, 1, 64)
    out, lse = attend(q, k, v, torch.arange(70001, dtype=torch.int32, device=backend.device), return_lse=True)
    assert_same_bits(out, v)
    assert_matches((out[:, None], lse.T[..., None]), q[:, None], k[:, None], v[:, None])


@pytest.mark.only_on("gpu")
def test_decode_at_batch_5000(backend):
    (q,), (k, v) = draw(backend, 1, 5000, 1, 4, 64), draw(backend, 2, 5000, 40, 1, 64)
    check(q, k, v, causal=True, key_end=torch.arange(5000, dtype=torch.int32, device=backend.device) % 41)


def kernels_loaded(backend):
    if backend.name == "cuda":
        from headlong._backends.cuda.jit.program import loaded

        return loaded.cache_info().misses
    from headlong._backends.triton import launch

    return len(launch._compiled)


def calls_of_new_sizes(backend, packed):
    between = random.Random(0).randint
    buffers = draw(backend, 3, 9, 512, 4, 64)
    for _ in range(200):
        batch, kv_heads = between(1, 9), 2 ** between(0, 2)
        queries, keys = (between(1, 2 ** between(0, 9)) for _ in range(2))
        q, k, v = buffers[0][:batch, :queries], *(buffer[:batch, :keys, :kv_heads] for buffer in buffers[1:])
        arguments = {"q": q, "k": k, "v": v, "window": between(1, 600)}
        if packed:
            arguments |= {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)}
            for name, longest in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
                lengths = [between(0, longest) for _ in range(batch)]
                arguments[name] = indices(list(accumulate(lengths, initial=0)), backend.device)
        yield arguments


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_new_sizes_do_not_recompile(backend, packed):
    before = kernels_loaded(backend)
    for step, arguments in enumerate(calls_of_new_sizes(backend, packed)):
        arguments["return_lse"] = True
        result = attend(**arguments)
        if step % 10 == 0:
            assert_matches(result, **arguments)
    # Some packed calls have enough keys for the variant with KV splits, and their merge.
    assert kernels_loaded(backend) - before <= {"cuda": 3 if packed else 1, "triton": 3}[backend.name]
