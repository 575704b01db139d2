"""Dropout's contract. The tests first find out which weights were kept."""

import pytest
import torch

import headlong
from tests.inputs import Case, attend, poison
from tests.oracle import assert_matches, assert_same_bits

KEYS = 64
DENSE = Case("dense", 70, KEYS)
PACKED = Case("packed", [70, 70], [KEYS, KEYS])


def revealing(arguments):
    """With equal scores, and the identity for each sequence's values, the output is the matrix of weights."""
    q, v = arguments["q"], arguments["v"]
    identity = torch.eye(KEYS).to(v)[None, :, None].repeat(2, 1, v.shape[-2], 1).view_as(v)
    return arguments | {"q": torch.zeros_like(q), "v": identity, "return_lse": True}


def kept(arguments, probability):
    """[B, H, Sq, Sk]"""
    out, _ = attend(**revealing(arguments), dropout_p=probability)
    return out.view(2, 70, -1, KEYS).transpose(1, 2) != 0


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=lambda case: case.name)
def test_comes_after_the_softmax_and_rescales(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    torch.manual_seed(1)
    keep = kept(arguments, 0.3)
    torch.manual_seed(1)
    poison(backend.device)
    result = attend(**arguments, causal=True, dropout_p=0.3, return_lse=True)
    assert_matches(result, **arguments, causal=True, dropout_p=0.3, keep=keep)


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=lambda case: case.name)
def test_each_weight_is_drawn_on_its_own(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    torch.manual_seed(2)
    keep = torch.stack([kept(arguments, 0.25), kept(arguments, 0.25)])
    assert keep.float().mean().item() == pytest.approx(0.75, abs=0.01)
    for axis, size in enumerate(keep.shape):  # calls, sequences, heads, queries, keys
        for step in {1, size // 2}:
            both = keep.narrow(axis, 0, size - step) & keep.narrow(axis, step, size - step)
            assert both.float().mean().item() == pytest.approx(0.75**2, abs=0.015)


def test_follows_the_seed(backend):
    arguments = DENSE.build(backend.device, backend.dtype)
    patterns = []
    for seed in (3, 4, 3):
        torch.manual_seed(seed)
        patterns.append(kept(arguments, 0.5))
    assert torch.equal(patterns[0], patterns[2])
    assert not torch.equal(patterns[0], patterns[1])


def test_every_back_end_draws_the_same_pattern(backend):
    arguments = PACKED.build(backend.device, backend.dtype)
    torch.manual_seed(6)
    found = kept(arguments, 0.4)
    torch.manual_seed(6)
    with headlong.use_backend("torch"):
        assert torch.equal(kept(arguments, 0.4), found)


def test_probability_one_drops_everything_and_keeps_the_lse(backend):
    arguments = DENSE.build(backend.device, backend.dtype) | {"return_lse": True}
    out, lse = attend(**arguments, dropout_p=1.0)
    assert_same_bits(out, torch.zeros_like(out))
    assert_matches((attend(**arguments)[0], lse), **arguments)


@pytest.mark.only_on("gpu")
def test_each_replay_of_a_graph_draws_again(backend):
    arguments = revealing(DENSE.build(backend.device, backend.dtype)) | {"dropout_p": 0.5}
    torch.manual_seed(5)
    attend(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = attend(**arguments)
    graph.replay()
    first = out != 0
    graph.replay()
    assert (first & (out != 0)).float().mean().item() == pytest.approx(0.25, abs=0.015)
