"""What users have saved must open in every later release. `records.pt` is from 0.1.0, and never changes."""

from pathlib import Path

import torch

import headlong

SAVED = Path(__file__).with_name("records.pt")


def test_saved_records_open_with_the_safe_loader():
    quantized, norm, rope = torch.load(SAVED, weights_only=True)
    assert list(map(type, (quantized, norm, rope))) == [headlong.Quantized, headlong.QKNorm, headlong.Rope]
    assert (quantized.data.dtype, quantized.dequantize().tolist()) == (torch.float8_e4m3fn, [[0.5, -1]])
    assert quantized.dynamic is False
    assert (norm.q_weight.tolist(), norm.k_weight.tolist(), norm.eps, norm.weight_offset) == ([1, -2], [-1, 2], 1e-5, 1)
    assert (rope.cos.tolist(), rope.sin.tolist(), rope.interleaved) == ([[1, -2]], [[-1, 2]], True)


def test_a_record_from_before_dynamic_scales_is_a_cache_like_any_other(fresh_compiler):
    def attend(q, cache):
        return headlong.paged_attention(q, cache, cache, torch.tensor([1]))

    old = torch.load(SAVED)[0]
    assert "dynamic" not in vars(old)
    vars(old)["data"] = old.data[None, None]
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        assert function(torch.ones(1, 1, 1, 2), old).flatten().tolist() == [0.5, -1]


def test_dynamic_scales_are_saved(tmp_path):
    data = torch.tensor([1.0, 2]).view(1, 2, 1, 1)
    torch.save(headlong.Quantized(data.to(torch.float8_e4m3fn), 3 * data, dynamic=True), tmp_path / "cache.pt")
    assert torch.load(tmp_path / "cache.pt", weights_only=True).dequantize().flatten().tolist() == [3, 12]


def test_a_latent_cache_is_saved(tmp_path):
    cache = headlong.LatentCache(torch.zeros(1, 2, 1, 584, dtype=torch.uint8))
    headlong.store_kv(torch.full((1, 1, 512), 3.0), None, cache, None, torch.tensor([1]))
    torch.save(cache, tmp_path / "cache.pt")
    assert b"headlong._" not in (tmp_path / "cache.pt").read_bytes()
    assert torch.load(tmp_path / "cache.pt", weights_only=True).dequantize().sum(3).flatten().tolist() == [0, 3 * 512]


def test_a_saved_record_names_no_private_module(tmp_path):
    torch.save(torch.load(SAVED), tmp_path / "again.pt")
    content = (tmp_path / "again.pt").read_bytes()
    assert b"headlong\nQuantized" in content
    assert b"headlong._" not in content
