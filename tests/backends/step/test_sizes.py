"""Norm, RoPE and steps whose offsets overflow 32 bits, that outgrow a launch's grid, or whose sizes keep changing."""

import random

import pytest
import torch

import headlong
from tests.backends.forward.test_sizes import draw, kernels_loaded
from tests.inputs import indices
from tests.oracle import assert_same_bits, bits
from tests.paged_inputs import E4M3
from tests.rotary_oracle import assert_rotated, assert_step_matches
from tests.step_inputs import RotateCase, StepCase, check_rotate, check_rotate_gradients, check_step


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("format", [None, E4M3], ids=str)
@pytest.mark.slow_to_interpret
def test_pages_past_int32(backend, format):
    # Few of the pool's pages are touched, so on a CPU it takes address space and no memory.
    pool = torch.empty(65600, 2, 16, 8, 128, dtype=format or backend.dtype, device=backend.device)
    watched = bits(pool) if backend.device == "cuda" else bits(pool)[:70]
    whole = RotateCase("far", (1, 40), heads=(8, 8), dim=128).build(backend.device, backend.dtype)
    whole["v"] = whole["k"].flip(1)
    results = []
    for pages in ([0, 1, 2], [3, 65536, 65599]):
        watched.zero_()
        results.append([])
        for new in (slice(0, 39), slice(39, 40)):
            arguments = whole | {name: whole[name][:, new] for name in "qkv"}
            arguments |= {
                "seq_lens": indices([new.stop], backend.device),
                "block_table": indices([pages], backend.device),
            }
            results[-1].append(headlong.attention_step(k_cache=pool[:, 0], v_cache=pool[:, 1], **arguments))
            if pages[0] == 0:
                assert_step_matches(results[-1][-1], k_cache=pool[:3, 0], v_cache=pool[:3, 1], **arguments)
        changed = watched.view(torch.uint8).flatten(1).amax(1).nonzero().flatten().tolist()
        assert changed == [page for page in pages if page < len(watched)]
    assert_same_bits(*results)


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["sequences", "tokens", "heads"])
@pytest.mark.slow_to_interpret
def test_new_tokens_past_int32(backend, axis):
    buffer = torch.empty(2**31 + 2**27, dtype=backend.dtype, device=backend.device)

    def spread(tensor, number):
        strides = list(tensor.stride())
        strides[axis] = (2**31 // (tensor.shape[axis] - 1) // 2**18 + 2) * 2**18
        return buffer.as_strided(tensor.shape, strides, number * 2**16).copy_(tensor)

    near = StepCase("far_apart", [40, 17, 33], 2).build(backend.device, backend.dtype)
    far = near | {name: spread(near[name], number) for number, name in enumerate("qkv")}
    assert_step_matches(headlong.attention_step(**far), **near)
    near, far = ({name: arguments[name] for name in ("q", "k", "norm", "rope")} for arguments in (near, far))
    assert_same_bits(check_rotate_gradients(far), check_rotate_gradients(near))


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.slow_to_interpret
def test_table_rows_past_int32(backend):
    arguments = RotateCase("far_rows", positions="token").build(backend.device, backend.dtype)
    buffer, rope = torch.empty(2**31 + 2**27, dtype=torch.float16, device=backend.device), arguments["rope"]
    strides = (2**31 // 49 // 64 + 1) * 64, 1
    tables = [buffer.as_strided((50, 32), strides, at).copy_(one) for at, one in ((0, rope.cos), (32, rope.sin))]
    arguments["positions"][0, 0], arguments["rope"] = 49, headlong.Rope(*tables)
    assert_rotated(headlong.qk_norm_rope(**arguments), **arguments)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
@pytest.mark.usefixtures("gigabytes")
def test_outputs_past_int32(backend):
    one = RotateCase("far_outputs", (1,), heads=(64, 1), positions="one").build(backend.device, backend.dtype)
    many = {name: one[name].expand(2**19 + 9, -1, -1) for name in "qk"}
    for out, expected in zip(headlong.qk_norm_rope(**one | many), check_rotate(**one), strict=True):
        assert_same_bits((out.amin(0), out.amax(0)), (expected[0], expected[0]))


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("tokens", [(70000,), (70000, 1)], ids=["packed", "batch"])
def test_more_tokens_than_a_grid_dimension_holds(backend, tokens):
    case = RotateCase("crowd", tokens, heads=(1, 1), dim=64 if backend.device == "cuda" else 4, positions="token")
    arguments = case.build(backend.device, backend.dtype)
    check_rotate(**arguments)
    check_rotate_gradients(arguments)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")  # the torch back end would take minutes
@pytest.mark.parametrize(
    "case",
    [
        StepCase("decode_at_batch_5000", [index % 41 for index in range(5000)], heads=(4, 1), large=True),
        StepCase("batch_70000", [index % 3 for index in range(70000)], page_size=None, heads=(4, 1), large=True),
        StepCase("70000_packed_tokens", [100] * 700, [100] * 700, heads=(4, 1), large=True),
    ],
    ids=lambda case: case.name,
)
def test_a_step_with_more_tokens_than_a_grid_dimension_holds(backend, case):
    check_step(**case.build(backend.device, backend.dtype))


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_new_sizes_do_not_recompile(backend):
    between = random.Random(0).randint
    (qkv,), pools = draw(backend, 1, 20, 1, 12, 64), draw(backend, 2, 20 * 32, 48, 2, 64)
    norm = headlong.QKNorm(*draw(backend, 2, 64))
    rope = headlong.Rope.build(64, 32 * 48, device=backend.device)
    before = kernels_loaded(backend)
    for step in range(200):
        batch, width, page_size = between(1, 20), between(1, 2 ** between(0, 5)), between(1, 48)
        q, k, v = qkv[:batch].split([8, 2, 2], 2)
        rotation = {"norm": norm, "rope": headlong.Rope(rope.cos[: width * page_size], rope.sin[: width * page_size])}
        cache = {
            "k_cache": pools[0][:, :page_size],
            "v_cache": pools[1][:, :page_size],
            "seq_lens": indices([between(0, width * page_size) for _ in range(batch)], backend.device),
            "block_table": torch.arange(batch * width, dtype=torch.int32, device=backend.device).view(batch, width),
        }
        result, rotated = headlong.attention_step(q, k, v, **cache, **rotation), headlong.qk_norm_rope(q, k, **rotation)
        if step % 25 == 0:
            assert_step_matches(result, q, k, v, **cache, **rotation)
            assert_rotated(rotated, q, k, **rotation)
    assert kernels_loaded(backend) - before <= 8
