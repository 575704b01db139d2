"""How `quantize` tiles a tensor, what it copies, and how few kernels it compiles."""

import random

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.folding import fold
from headlong._backends.triton import devices, launch
from tests.backends.test_quantize import check_quantize
from tests.backends.triton.compile_ahead import DEVICES, quantize_launches
from tests.inputs import randn


def test_a_folded_tensor_has_the_same_elements_in_the_same_order():
    draw, folded_count = random.Random(0), 0
    for _ in range(300):
        shape = torch.Size([*draw.choices([1, 2, 3, 5], k=draw.randint(1, 4)), draw.choice([1, 8, 1030])])
        whole = torch.arange(shape.numel()).view(shape)
        x = whole.transpose(*draw.choices(range(len(shape)), k=2))
        x = x[tuple(draw.choices([slice(None), slice(None), slice(2), slice(0, None, 2)], k=len(shape)))]
        keep_heads = draw.random() < 0.5
        if (folded := fold(x.shape, x.stride(), keep_heads)) is None:
            assert x.dim() > 4
            continue
        folded_count += 1
        assert len(folded.sizes) == 4
        assert whole.as_strided(*folded).flatten().equal(x.flatten())
        assert not keep_heads or folded.sizes[2:] == x.shape[-2:]
    assert folded_count > 250


def test_lengths_and_heads_share_their_kernels():
    shapes = [(1, 1, 1), (2, 17, 3), (16, 256, 8)]
    launches = [quantize_launches(torch.empty(*shape, 64), DEVICES["sm_90"]) for shape in shapes]
    assert len({launch.variant(one) for pair in launches for one in pair}) == 2


@pytest.mark.only_on("triton")
@pytest.mark.parametrize("per", ["head", "tensor"])
def test_programs_that_take_several_tiles_on_grids_that_are_split(backend, per, launches, monkeypatch):
    x = randn(2, 3, 70, 144, dtype=backend.dtype, device=backend.device).transpose(1, 2)
    x[-1, -1, -1, -1] = 9
    small = devices.describe(x.device)._replace(sms=1)
    monkeypatch.setattr(devices, "describe", lambda device: small)
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 2)
    check_quantize(x, per=per)
    assert 2 < launches[0].programs < launches[1].programs


@pytest.mark.only_on("triton")
def test_only_a_tensor_with_five_separate_dimensions_is_copied(backend):
    x = randn(3, 3, 3, 2, 64, dtype=backend.dtype, device=backend.device)
    for view, copied in ((x[:2, :2], False), (x[:2, :2, :2], True)):
        assert ("four dimensions" in str(headlong.explain(headlong.quantize, view))) == copied
        check_quantize(view)
