"""The store kernel compiles to wide accesses, and rounds to FP8 as a true division does."""

import re
import subprocess

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

import headlong
from headlong._backends.cuda import store
from tests.backends.cuda.test_compilation import compile_cleanly


@pytest.mark.parametrize(
    ("source", "cache", "columns"),
    [
        (bfloat16, bfloat16, 8),
        (bfloat16, float8_e4m3fn, 16),
        (float32, float8_e5m2, 16),
        (float32, float16, 8),
        (float16, float32, 8),
        (float32, float32, 4),
        (float16, float8_e4m3fn, 1),
        (float32, bfloat16, 1),
    ],
    ids=str,
)
@pytest.mark.compiles
def test_no_spill_and_no_narrow_access(source, cache, columns, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(compile_cleanly(store.source(source, cache, columns)))
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    code = subprocess.run([disassembler, "-c", tmp_path / "kernel.cubin"], capture_output=True, text=True, check=True)
    assert re.search(r"ACQBULK|LDG|STG", code.stdout)[0] == "ACQBULK"  # the wait for earlier kernels
    assert code.stdout.count("LDG.E.128") == 2 * (columns * source.itemsize // 16)
    assert code.stdout.count("STG.E.128") == 2 * (columns * cache.itemsize // 16)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("cache", [float8_e4m3fn, float8_e5m2], ids=str)
@pytest.mark.parametrize("source", [bfloat16, float16, float32], ids=str)
def test_the_bits_are_those_of_a_true_division(backend, source, cache):
    """Every 16-bit number, or in fp32 those beside each tie, under scales on both of the kernel's paths."""
    generator = torch.Generator().manual_seed(0)
    odd = [1, 3, 7, 0.1, -0.3, 2.0**-60, 2.0**60, 1e-30, 1e30, 2 - 2.0**-23]
    scales = torch.cat([torch.tensor(odd), torch.randn(54, generator=generator).mul(4).exp()])[:, None]  # [heads, 1]
    if source is float32:
        numbers = torch.arange(256, dtype=torch.uint8).view(cache).float()
        ties = (numbers + numbers.roll(1)) / 2 * scales
        k = torch.stack([(ties.view(torch.int32) + step).view(float32) for step in range(-3, 4)])
    else:
        k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source).view(256, 1, 256).expand(-1, len(scales), -1)
    largest = torch.finfo(cache).max
    expected = (k.float() / scales).clamp(-largest, largest).to(cache)

    k, pools = k.to(backend.device), torch.zeros(2, 1, *k.shape, dtype=cache, device=backend.device)
    caches = (headlong.Quantized(pool, scales.to(backend.device)) for pool in pools)
    headlong.store_kv(k, k, *caches, torch.arange(len(k), device=backend.device))
    for (stored,) in pools.cpu():
        same = stored.view(torch.uint8) == expected.view(torch.uint8)
        assert (same | (stored.float().isnan() & expected.float().isnan())).all()
