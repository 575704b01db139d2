"""Gradients at sizes that overflow 32-bit offsets or a launch's grid, and at sizes that keep changing."""

import pytest
import torch

import headlong
from tests.backends.forward.test_sizes import calls_of_new_sizes, draw, kernels_loaded
from tests.gradients import check_backward, directly, upstream
from tests.inputs import Case, attend
from tests.oracle import assert_gradients_match, assert_same_bits


@pytest.mark.only_on("gpu")
def test_workspace_offsets_past_int32(backend):
    q, k, v, dout = draw(backend, 4, 8300, 1, 16, 128)
    gradients = directly({"q": q, "k": k, "v": v}, dout)
    assert_same_bits(gradients["v"], dout)
    assert_gradients_match(gradients, dout, q, k, v)


@pytest.mark.slow_to_interpret
@pytest.mark.usefixtures("gigabytes")
def test_input_offsets_past_int32(backend):
    # Few of the buffer's pages are touched, so on a CPU it takes address space and no memory.
    buffer = torch.empty(2**31 + 2**27, dtype=backend.dtype, device=backend.device)
    dense = Case("far_apart", 66, None, {"causal": True}, batch=3, heads=(2, 2))
    packed = Case("far_apart", [60, 6], None, {"causal": True}, heads=(2, 2))
    for case, axis in ((dense, 0), (dense, 1), (dense, 2), (packed, 0)):
        arguments = case.build(backend.device, backend.dtype)
        dout, _ = upstream(arguments)
        out, lse = attend(**arguments, return_lse=True)
        spread = arguments | {"dout": dout, "out": out}
        for number, name in enumerate(("q", "k", "v", "dout", "out")):
            strides = list(out.stride())
            strides[axis] = (2**31 // (out.shape[axis] - 1) // 2**18 + 2) * 2**18
            spread[name] = buffer.as_strided(out.shape, strides, number * 2**15).copy_(spread[name])
        assert_gradients_match(headlong.attention_backward(**spread, lse=lse), dout, **arguments)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("many", ["queries", "keys"])
def test_gradient_offsets_past_int32(backend, many, packed):
    """Each sequence has 128 equal queries and one key, or the reverse. So the weights are all 1, or all 1 / 128."""
    if torch.cuda.get_device_properties(0).total_memory < 38 * 2**30:
        pytest.skip("needs a GPU with 40 GB")
    (one,) = draw(backend, 1, 8300, 1, 16, 128)
    repeated = one.repeat(1, 128, 1, 1)
    assert repeated.numel() > 2**31
    q, k = (repeated, one) if many == "queries" else (one, repeated)
    offsets = {}
    if packed:
        starts = torch.arange(8301, dtype=torch.int32, device=backend.device)
        offsets = {"cu_seqlens_q": starts * q.shape[1], "cu_seqlens_k": starts * k.shape[1]}
        q, k = q.flatten(0, 1), k.flatten(0, 1)
    lse = attend(q, k, k, **offsets, scale=2**-4, return_lse=True)[1]
    # The output is q, which also serves as dout. Then a score's gradient is its weight times dlse.
    gradients = headlong.attention_backward(q, q, k, k, q, lse, dlse=torch.ones_like(lse), **offsets, scale=2**-4)
    share = 128 if many == "queries" else 1 / 128
    for gradient, factor in zip(gradients, (2**-4, 2**-4 * share, share), strict=True):
        rows = gradient.view(8300, -1, 16, 128)
        for extreme in (rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)):
            torch.testing.assert_close(extreme, one * factor, rtol=2**-7, atol=0)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("shape", [(65536, 4, 1, 64), (1, 2, 66000, 64)], ids=["sequences", "heads"])
def test_more_than_a_grid_dimension_holds(backend, shape):
    check_backward(dict(zip("qkv", draw(backend, 3, *shape), strict=True)) | {"causal": True})


@pytest.mark.only_on("gpu")
def test_seventy_thousand_packed_sequences(backend):
    q, k, v, dout = draw(backend, 4, 70000, 1, 64)
    offsets = torch.arange(70001, dtype=torch.int32, device=backend.device)
    dlse = torch.ones(1, 70000, device=backend.device)
    gradients = directly({"q": q, "k": k, "v": v, "cu_seqlens_q": offsets}, dout, dlse)
    assert_same_bits(gradients["v"], dout)
    as_batch = [tensor[:, None] for tensor in (*gradients.values(), dout, q, k, v)]
    assert_gradients_match(as_batch[:3], *as_batch[3:], dlse=dlse.T[..., None])


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_new_sizes_do_not_recompile(backend, packed):
    before = kernels_loaded(backend)
    for step, arguments in enumerate(calls_of_new_sizes(backend, packed)):
        dout, _ = upstream(arguments)
        gradients = directly(arguments, dout)
        if step % 10 == 0:
            assert_gradients_match(gradients, dout, **arguments)
    # Of the forward and backward passes together.
    assert kernels_loaded(backend) - before <= {"cuda": 5 if packed else 3, "triton": 12}[backend.name]
