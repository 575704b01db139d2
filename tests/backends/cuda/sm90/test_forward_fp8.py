"""What is particular to the FP8 forward kernel: its code, its tiles, its launch and the edges of its tensors."""

import itertools

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float32

import headlong
from headlong._backends.cuda.sm90 import SHARED_BYTES, forward
from headlong._backends.cuda.sm90.forward import Variant, choose_fp8_tiles
from headlong._core.spec import Spec
from headlong._ops import launch_cache
from tests.backends.cuda.launches import launched
from tests.backends.cuda.test_compilation import compile_cleanly
from tests.backends.cuda.test_fences import fenced_page
from tests.fp8_inputs import check_fp8
from tests.fp8_oracle import assert_fp8_matches
from tests.inputs import indices, randn

PLAIN = Variant(float8_e4m3fn, float8_e4m3fn, bfloat16, packed=False, paged=False, nonlinear=False, biased=False)
LOADED = Variant(float8_e5m2, float8_e5m2, float8_e4m3fn, packed=True, paged=False, nonlinear=True, biased=True)
MIXED = PLAIN._replace(input_format=float8_e5m2, output_format=float32, packed=True)


@pytest.mark.parametrize(
    ("variant", "dims"),
    [(PLAIN, (128, 128)), (PLAIN, (256, 256)), (LOADED, (256, 256)), (MIXED, (256, 128)), (LOADED, (64, 64))],
    ids=str,
)
@pytest.mark.compiles
def test_no_spill_and_no_serialised_wgmma(variant, dims):
    compile_cleanly(forward.source(variant, choose_fp8_tiles(*dims)))


def test_every_pair_of_head_dims_has_tiles_that_fit():
    for head_dim, value_dim in itertools.product(range(16, 257, 16), repeat=2):
        tiles = choose_fp8_tiles(head_dim, value_dim)
        assert tiles.shared_bytes <= SHARED_BYTES
        assert tiles.head_dim >= head_dim
        assert tiles.value_dim >= max(value_dim, tiles.part_columns * tiles.parts_at_once)


def draw(*shape, seed):
    return randn(*shape, device="cuda", seed=seed).to(float8_e4m3fn)


@pytest.mark.only_on("cuda")
def test_a_call_is_one_launch_with_no_copy(backend):
    q, k, v = draw(2, 300, 12, 128, seed=0).split([8, 2, 2], dim=2)
    check_fp8(backend, q=q, k=k, v=v, causal=True)
    assert "headlong_forward_fp8" in str(headlong.explain(headlong.attention, q, k, v, causal=True))
    assert launched(lambda: headlong.attention(q, k, v, causal=True)) == ["headlong_forward_fp8"]


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("dims", [(16, 16), (48, 192), (192, 128), (256, 64)], ids=str)
def test_every_width_of_the_last_block(backend, dims):
    for keys in (1, 32, 33, 64, 65, 128, 129, 192, 193, 700):
        q, k, v = draw(1, 70, 3, dims[0], seed=0), draw(1, keys, 1, dims[0], seed=1), draw(1, keys, 1, dims[1], seed=2)
        check_fp8(backend, q=q, k=k, v=v)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dim", [48, 256])
def test_nothing_beside_a_tensor_is_touched(backend, monkeypatch, side, dim):
    def place(page, values):
        page = page.view(values.dtype)
        return (page[: values.numel()] if side == "start" else page[-values.numel() :]).view_as(values).copy_(values)

    torch.cuda.synchronize()  # makes the context
    with fenced_page() as q_page, fenced_page() as k_page, fenced_page() as v_page, fenced_page() as out_page:
        monkeypatch.setattr(Spec, "new_outputs", lambda call, _: (place(out_page, call.q.bfloat16()), None))
        for length in (1, 9, 63, 129, 193):
            q = place(q_page, draw(1, length, 3, dim, seed=0))
            k, v = (place(page, draw(1, length, 1, dim, seed=seed)) for seed, page in enumerate((k_page, v_page), 1))
            for options in ({}, {"key_end": indices([0], "cuda")}, {"causal": True, "q_offset": -length // 2}):
                launch_cache.clear()  # which make their own outputs
                assert_fp8_matches(headlong.attention(q, k, v, **options), "cuda", q=q, k=k, v=v, **options)
