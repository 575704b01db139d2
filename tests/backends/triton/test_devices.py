"""On a GPU that Triton does not support, every operation passes to the torch back end."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.triton import devices


@pytest.fixture
def pretend(monkeypatch):
    """Makes every GPU the one with this compute capability, or with this AMD architecture."""

    def pretend(architecture):
        amd = isinstance(architecture, str)
        major, minor = (9, 0) if amd else divmod(architecture, 10)
        gpu = SimpleNamespace(name="this GPU", major=major, minor=minor, gcnArchName=f"{architecture}:sramecc+:xnack-")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)

    monkeypatch.setattr(devices, "INTERPRETED", False)
    devices._decline_gpu.cache_clear()
    yield pretend
    devices._decline_gpu.cache_clear()


@pytest.mark.parametrize("architecture", [80, 86, 90, 121, "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100"])
def test_a_supported_gpu_is_served(pretend, architecture):
    pretend(architecture)
    assert devices.decline(torch.device("cuda", 0)) is None


@pytest.mark.parametrize(
    ("architecture", "named"), [(61, "6.1"), (70, "7.0"), (75, "7.5"), *((name, name) for name in ("gfx803", "gfx906"))]
)
def test_an_older_gpu_is_declined_by_name(pretend, architecture, named):
    pretend(architecture)
    assert devices.decline(torch.device("cuda", 0)).endswith(f"this GPU has {named}")


def test_every_operation_declines_on_a_t4(pretend, monkeypatch):
    pretend(75)
    monkeypatch.setattr(devices, "decline", lambda device, *tensors, on=devices.decline: on(torch.device("cuda", 0)))
    x, cache = torch.zeros(1, 2, 1, 128, dtype=torch.float16), torch.zeros(2, 1, 2, 1, 128, dtype=torch.float16)
    lse, lengths, rope = torch.zeros(1, 1, 2), torch.tensor([2]), headlong.Rope.build(128, 2)
    calls = [
        lambda: headlong.attention(x, x, x),
        lambda: headlong.attention_backward(x, x, x, x, x, lse),
        lambda: headlong.merge_states([x, x], [lse, lse]),
        lambda: headlong.paged_attention(x, *cache, lengths),
        lambda: headlong.store_kv(x, x, *cache, torch.tensor([[0, 1]])),
        lambda: headlong.qk_norm_rope(x, x, rope=rope),
        lambda: headlong.attention_step(x, x, x, *cache, lengths),
        lambda: headlong.quantize(x),
    ]
    for call in calls:
        with headlong.use_backend("triton"), pytest.raises(ValueError, match=r"compute capability 8\.0 or more"):
            call()
