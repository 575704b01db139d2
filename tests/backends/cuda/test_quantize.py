"""The kernels that quantise compile to wide accesses, and give the bits of a true division in every layout."""

import re
import subprocess

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

import headlong
from headlong._backends.cuda import quantize, registry
from headlong._backends.targets import TARGETS
from headlong._core.calls import QuantizeCall
from tests.backends.cuda.launches import launched
from tests.backends.cuda.test_compilation import compile_cleanly

LAYOUTS = {
    "contiguous": lambda new: new(3, 1501, 5, 72),
    "transposed": lambda new: new(3, 5, 1501, 72).transpose(1, 2),
    "fused": lambda new: new(3, 301, 3, 4, 64)[:, :, 1],
    "some tokens": lambda new: new(3, 301, 4, 64)[:, 7:9],
    "one token": lambda new: new(1, 8),
    "many heads": lambda new: new(5, 1024, 8),
    "wider than the grid": lambda new: new(2, 2, 2**20 + 8),
}


def assert_as_on_the_cpu(x, dtype, per):
    result = headlong.quantize(x, dtype, per=per)
    with headlong.use_backend("torch"):
        expected = headlong.quantize(x.cpu(), dtype, per=per)
    assert torch.equal(result.scale.cpu(), expected.scale)
    data = result.data.cpu()
    same = data.view(torch.uint8) == expected.data.view(torch.uint8)
    assert (same | (data.float().isnan() & expected.data.float().isnan())).all()


@pytest.mark.parametrize(
    ("source", "data"),
    [(bfloat16, None), (float32, None), (float16, float8_e4m3fn), (bfloat16, float8_e5m2), (float32, float8_e4m3fn)],
    ids=str,
)
@pytest.mark.compiles
def test_no_spill_and_all_loads_in_flight_at_once(source, data, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(compile_cleanly(quantize.source(source, data)))
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    code = subprocess.run([disassembler, "-c", tmp_path / "kernel.cubin"], capture_output=True, text=True, check=True)
    accesses = " ".join(re.findall(r"ACQBULK|(?:LDG|STG|ATOMG|REDG?)\.\S*", code.stdout))
    assert accesses.startswith("ACQBULK")  # the wait for earlier kernels
    assert re.search(r"( LDG\S*\.128\S*){4}", accesses)
    assert accesses.count("STG.E.64") == (4 if data and source is not float32 else 0)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.zeros(4, 2, 8).double(), "float64"),
        (torch.zeros(4, 2, 6), "16 bytes"),
        (torch.zeros(4, 2, 9)[..., :8], "16 bytes"),
        (torch.zeros(4, 2, 12)[..., 1:9], "16 bytes"),
        (torch.zeros(4, 2, 16)[..., ::2], "not contiguous"),
        (torch.zeros(3, 3, 3, 2, 8)[:2, :2, :2], "four dimensions"),
        (torch.zeros(1025, 8), "1024 scales"),
        (torch.zeros(8).expand(2**31 + 1, 1, 8), "tokens"),
        *((layout(torch.empty), None) for layout in LAYOUTS.values()),
    ],
)
def test_what_is_declined(x, reason, monkeypatch):
    monkeypatch.setattr(registry, "_gpu", lambda device: TARGETS["sm_90"])
    given = quantize.decline(QuantizeCall(x, float8_e4m3fn, True, None))
    assert given is None if reason is None else reason in given


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("per", ["head", "tensor"])
def test_each_layout(backend, layout, per):
    torch.manual_seed(0)
    x = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=backend.device, dtype=bfloat16))
    for _ in range(2):  # sizes that the first call left in the counters would poison the second
        assert_as_on_the_cpu(x, float8_e4m3fn, per)
        x.mul_(0.3)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("data", [float8_e4m3fn, float8_e5m2], ids=str)
@pytest.mark.parametrize("source", [bfloat16, float16, float32], ids=str)
def test_sizes_of_every_magnitude(backend, source, data):
    """A head holds 64 neighbouring numbers. Some are all subnormal, or NaN, and every head has an infinity."""
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    x = (numbers * 2**16 + numbers % 9973 if source is float32 else numbers.short()).view(source).view(1024, 64)
    x = torch.stack([x, torch.full_like(x, torch.inf), -x])
    assert_as_on_the_cpu(x.to(backend.device), data, "head")


@pytest.mark.only_on("cuda")
def test_two_launches_and_no_memset(backend):
    x = torch.ones(2, 64, 4, 64, device=backend.device, dtype=bfloat16)
    headlong.quantize(x)
    assert launched(lambda: headlong.quantize(x)) == ["headlong_quantize"] * 2
