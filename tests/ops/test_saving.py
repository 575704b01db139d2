"""What users have saved must open in every later release. `records.pt` is from 0.1.0, and never changes."""

from pathlib import Path

import torch

import headlong

SAVED = Path(__file__).with_name("records.pt")


def test_saved_records_open_with_the_safe_loader():
    quantized, norm, rope = torch.load(SAVED, weights_only=True)
    assert list(map(type, (quantized, norm, rope))) == [headlong.Quantized, headlong.QKNorm, headlong.Rope]
    assert (quantized.data.dtype, quantized.dequantize().tolist()) == (torch.float8_e4m3fn, [[0.5, -1]])
    assert (norm.q_weight.tolist(), norm.k_weight.tolist(), norm.eps, norm.weight_offset) == ([1, -2], [-1, 2], 1e-5, 1)
    assert (rope.cos.tolist(), rope.sin.tolist(), rope.interleaved) == ([[1, -2]], [[-1, 2]], True)


def test_a_saved_record_names_no_private_module(tmp_path):
    torch.save(torch.load(SAVED), tmp_path / "again.pt")
    content = (tmp_path / "again.pt").read_bytes()
    assert b"headlong\nQuantized" in content
    assert b"headlong._" not in content
