"""FP8 attention stays right at long context, where narrow sums stall and small weights vanish."""

import math

import pytest
import torch

import headlong
from tests import oracle
from tests.fp8_inputs import E4M3, E5M2, check_fp8, to_fp8
from tests.fp8_oracle import assert_fp8_matches, dequantized, relative_error
from tests.inputs import randn

pytestmark = pytest.mark.slow_to_interpret

each_format = pytest.mark.parametrize(
    "fp8", [E4M3, pytest.param(E5M2, marks=pytest.mark.slow_to_compile)], ids=["e4m3", "e5m2"]
)
each_dim = pytest.mark.parametrize(
    "dim", [64, *(pytest.param(dim, marks=pytest.mark.slow_to_compile) for dim in (128, 256))]
)


def draw(backend, *shape, seed):
    """On the device, since these are large."""
    return torch.randn(shape, device=backend.device, generator=torch.Generator(backend.device).manual_seed(seed))


def assert_the_mean_of_ones_is_one(backend, fp8, keys, dim):
    q = torch.zeros(1, 128, 1, dim, device=backend.device).to(fp8)
    ones = torch.ones((), device=backend.device).to(fp8).expand(1, keys, 1, dim).contiguous()
    out, lse = headlong.attention(q, ones, ones, return_lse=True)
    assert (out == 1).all(), (out.min().item(), out.max().item())
    assert (lse - math.log(keys)).abs().max() < 1e-4


@each_format
def test_the_mean_of_131072_ones(backend, fp8):
    assert_the_mean_of_ones_is_one(backend, fp8, 131072, 64)


@pytest.mark.only_on("gpu")
@each_format
@each_dim
def test_the_mean_of_a_million_ones(backend, fp8, dim):
    assert_the_mean_of_ones_is_one(backend, fp8, 2**20 + 77, dim)


@pytest.mark.only_on("gpu")
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize(("fp8", "dim"), [(E4M3, 64), (E4M3, 128), (E4M3, 256), (E5M2, 128)], ids=str)
@pytest.mark.slow_to_compile
def test_a_million_values_near_one(backend, fp8, dim):
    """Sums that are cut short, and not rounded, drift low when all their terms have one sign."""
    q = headlong.Quantized(to_fp8(draw(backend, 1, 128, 1, dim, seed=0), fp8), 1.0)
    k = to_fp8(draw(backend, 1, 2**20, 1, dim, seed=1), fp8)
    v = to_fp8(1 + draw(backend, 1, 2**20, 1, dim, seed=2) / 4, fp8)
    out = headlong.attention(q, k, v, out_dtype=torch.float32)
    exact, _ = oracle.attention(dequantized(q)[:, ::16], k.float(), v.float())
    assert (out[:, ::16] / exact - 1).abs().max() <= 0.01
    assert (out - 1).abs().max() <= 0.02


@each_format
@each_dim
@pytest.mark.slow_to_compile
def test_the_relative_error_on_random_inputs_is_at_most_3_percent(backend, fp8, dim):
    for keys, causal in [(300, False)] if backend.device == "cpu" else [(300, False), (4099, True), (65536, False)]:
        q, k, v = (
            to_fp8(draw(backend, 1, length, heads, dim, seed=seed), fp8, 1 / 64, 1 / 64)
            for seed, (length, heads) in enumerate([(256, 2), (keys, 1), (keys, 1)])
        )
        options = {"causal": causal, "out_dtype": torch.float32}
        out = headlong.attention(q, k, v, **options)
        error = relative_error(out, assert_fp8_matches(out, backend.name, q, k, v, **options))
        assert error <= (0.03 if backend.name == "cuda" else 2**-8), f"{keys} keys"


def sizes(backend):
    """Queries, keys and the head dim."""
    return (4, 2**15, 16) if backend.device == "cpu" else (32, 2**18, 64)


def along_the_first_dim(values, dim, fp8):
    """[1, len(values), 1, dim]. A product of two such vectors is exact even on FP8 tensor cores."""
    return to_fp8(torch.nn.functional.pad(values[None, :, None, None], (0, dim - 1)), fp8)


@pytest.mark.usefixtures("gigabytes")
@each_format
@pytest.mark.parametrize("place", ["first", "middle", "last", "sink"])
def test_small_weights_do_not_vanish_beside_a_dominant_one(backend, fp8, place):
    """One key outweighs each other by e^8 to e^14, yet the others together carry much of the mass."""
    queries, keys, dim = sizes(backend)
    gaps = torch.tensor([8.0, 10.0, 12.0, 14.0], device=backend.device)
    # One gap for each head, and a spread of a few tenths among the other keys' scores.
    q = to_fp8(torch.nn.functional.pad(gaps[:, None], (0, dim - 1)).expand(1, queries, 4, dim).contiguous(), fp8)
    levels, values = draw(backend, keys, seed=0) / 32, draw(backend, 1, keys, 1, dim, seed=1)
    values[..., 0] = 1  # so this column of the output is the small weights' sum
    options = {"scale": 1.0, "sinks": gaps}
    if place != "sink":
        index = {"first": 0, "middle": keys // 2 + 37, "last": keys - 1}[place]
        levels[index], values[0, index, 0, 0], options["sinks"] = 1, 0, None
    k, v = along_the_first_dim(levels, dim, fp8), to_fp8(values, fp8)

    out, _ = check_fp8(backend, q, k, v, **options)
    others = (gaps[:, None].double() * k[0, :, 0, 0].double()).exp() @ v[0, :, 0, 0].double()
    share = others / (others + gaps.double().exp())
    assert share.min() > 0.02
    assert (out[..., 0] / share - 1).abs().max() <= 0.03


@each_format
def test_weights_do_not_clip_while_the_scores_rise(backend, fp8):
    """Each row has its own slope, from far less than 1 to over 100 for a tile of keys."""
    queries, keys, dim = sizes(backend)
    keys = min(keys, 4096)
    slopes = torch.tensor([2.0**-10, 2.0**-7, 2.0**-5, 2.0**-1], device=backend.device).repeat(queries)
    # A key's index, digit by digit in base 8, so that both formats hold it exactly.
    powers = 8.0 ** torch.arange(4, device=backend.device)
    digits = (torch.arange(keys, device=backend.device)[:, None] // powers) % 8
    q = to_fp8(torch.nn.functional.pad(slopes[:, None] * powers, (0, dim - 4))[None, :, None], fp8, 0.5, 0.5)
    k = to_fp8(torch.nn.functional.pad(digits, (0, dim - 4))[None, :, None], fp8)
    values = draw(backend, 1, keys, 1, dim, seed=0)
    values[..., 0] = 1
    for causal in (False, True):
        out, _ = check_fp8(backend, q, k, to_fp8(values, fp8), scale=1.0, causal=causal)
        assert (out[..., 0] - 1).abs().max() <= 2**-4


@each_format
@pytest.mark.slow_to_compile
def test_the_largest_numbers_of_a_format(backend, fp8):
    largest = torch.finfo(fp8).max
    x = torch.full((1, 130, 1, 64), largest, device=backend.device).to(fp8)
    for scale in (None, 0.0, -1.0):
        assert (headlong.attention(x, x, x, causal=True, scale=scale) == largest).all()


@pytest.mark.not_on("cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.slow_to_compile
def test_huge_queries_are_not_rounded_to_fp8(backend, dtype):
    q = 1e6 * randn(1, 70, 4, 64, dtype=dtype, device=backend.device)
    k, v = (to_fp8(randn(1, 150, 2, 64, device=backend.device, seed=seed), E4M3) for seed in (1, 2))
    check_fp8(backend, q, headlong.Quantized(k, 1e-6), headlong.Quantized(v, 0.5), causal=True)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("scale", [2.0**-120, 2.0**100])
def test_an_extreme_value_scale_survives_a_long_row(backend, scale):
    """The tiny one would vanish if it were divided by the sum of the weights first."""
    q, k = (torch.zeros(1, length, 1, 64, device=backend.device).to(E4M3) for length in (70, 131072))
    v = headlong.Quantized(torch.ones_like(k, dtype=torch.float32).to(E4M3), torch.tensor(scale, device=backend.device))
    assert (headlong.attention(q, k, v).double() == scale).all()
