"""Dropout's pattern depends on coordinates alone, and its hash shows no structure."""

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.triton import forward_tiles

pytestmark = pytest.mark.only_on("triton")
KEYS = 128


def pattern(backend, queries, kv_heads=1, probability=0.5, **options):
    """Return what is kept of P, as [B, Sq, H, KEYS]: with equal scores and v the identity, the output shows it."""
    q = torch.zeros(2, queries, 2, KEYS, dtype=backend.dtype, device=backend.device)
    v = torch.eye(KEYS).to(q)[None, :, None].expand(2, KEYS, kv_heads, KEYS)
    torch.manual_seed(0)
    return headlong.attention(q, v, v, dropout_p=probability, **options) != 0


def test_tiles_groups_and_key_ranges_do_not_change_it(backend, launches, monkeypatch):
    usual = pattern(backend, 40)
    assert torch.equal(pattern(backend, 40, window=(60, None), q_offset=100)[..., 79:], usual[..., 79:])
    other = forward_tiles.Tiles(32, 32, 64, 64, warps=4, stages=2)
    monkeypatch.setattr(forward_tiles, "choose", lambda shape, device: other)
    assert torch.equal(pattern(backend, 40, kv_heads=2), usual)
    assert launches[0].constants != launches[-1].constants


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_torch_back_end_has_the_same(backend, packed):
    """A checkpoint may recompute a call on another back end than it first ran on."""

    def kept():
        if not packed:
            return pattern(backend, 9, probability=0.3)
        q = torch.zeros(12, 2, KEYS, dtype=backend.dtype, device=backend.device)
        offsets = (torch.tensor(values, device=backend.device) for values in ([1, 5, 5, 12], [3, 60, 70, KEYS]))
        v = torch.eye(KEYS).to(q)[:, None]
        torch.manual_seed(0)
        return headlong.varlen_attention(q, v, v, *offsets, dropout_p=0.3) != 0

    own = kept()
    assert own.any()
    with headlong.use_backend("torch"):
        assert torch.equal(kept(), own)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_keys_and_rows_are_uncorrelated(backend, probability):
    kept = pattern(backend, 256, probability=probability).reshape(-1, KEYS).double().cpu()
    scores = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    assert abs(scores.mean()) * scores.numel() ** 0.5 < 4
    for samples in (scores, scores.T):
        # With independent elements, each pair's normalised product has mean 0 and variance 1.
        products = samples.T @ samples / len(samples) ** 0.5
        pairs = products[~torch.eye(len(products), dtype=torch.bool)]
        assert abs(pairs.std() - 1) < 0.05
        assert pairs.abs().max() < 8
