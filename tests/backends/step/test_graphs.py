"""Norm, RoPE and steps in CUDA graphs and on streams."""

import math

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import assert_graphs_run_at_once, capture
from tests.backends.forward.test_sizes import draw
from tests.inputs import indices
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3, draw_trees
from tests.step_inputs import RotateCase, StepCase, check_rotate, check_step

pytestmark = pytest.mark.only_on("gpu")

# Its sequences are split, so the splits meet through counters and scratch memory.
SPLIT = StepCase("split", [9000, 300, 0, 4000], large=True)


def new_arguments(backend, batch, width, tokens, heads, format=None):
    """All but the lengths and offsets, over pools that are full of finite values."""
    (qkv,) = draw(backend, 1, *tokens, sum(heads) + heads[1], 64)
    caches = [pool.flip(0) for pool in draw(backend, 2, batch * width, 16, heads[1], 64)]
    if format is not None:
        scale = torch.full((batch, 1, heads[1], 1), 0.3, device=backend.device)
        caches = [headlong.Quantized(pool.to(format), scale) for pool in caches]
    return {
        **dict(zip(("q", "k", "v", "k_cache", "v_cache"), (*qkv.split([*heads, heads[1]], -2), *caches), strict=True)),
        "block_table": torch.arange(batch * width, dtype=torch.int32, device=backend.device).view(batch, width),
        "norm": headlong.QKNorm(*(1 + weight / 4 for weight in draw(backend, 2, 64))),
        "rope": headlong.Rope.build(64, 16 * width, device=backend.device),
    }


def assert_replays(backend, arguments, steps):
    """Capture with the first step's index tensors, then replay with each step's, and new tables and tokens."""
    arguments |= {
        name: indices(values, backend.device, torch.bool if name == "draft_mask" else torch.int32)
        for name, values in steps[0].items()
    }
    graph, result = capture(lambda: headlong.attention_step(**arguments, return_lse=True))
    generator, table = torch.Generator().manual_seed(0), arguments["block_table"]
    for step in (*steps[1:], steps[0]):
        for name, values in step.items():
            arguments[name].copy_(torch.tensor(values))
        table.copy_(torch.randperm(table.numel(), generator=generator).view_as(table))
        for name in "qkv":
            arguments[name].neg_()
        for tensor in result:
            tensor.fill_(math.nan)
        check_step(**StepCase("in_between", [700, 3, 2000]).build(backend.device, backend.dtype))
        check_step(lambda **_: graph.replay() or result, **arguments)


@pytest.mark.parametrize(("format", "invariant"), [(None, False), (E4M3, False), (None, True)], ids=str)
def test_decode_with_new_lengths_and_tables(backend, format, invariant):
    steps = [{"seq_lens": lengths} for lengths in ([1, 1], [17, 8192], [300, 2], [0, 129])]
    assert_replays(
        backend, new_arguments(backend, 2, 512, (2, 1), (8, 2), format) | {"batch_invariant": invariant}, steps
    )


def test_new_positions_while_values_are_checked(backend, monkeypatch):
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    steps = [{"seq_lens": [2, 2], "positions": [[0], [0]]}, {"seq_lens": [300, 17], "positions": [[7], [400]]}]
    assert_replays(backend, new_arguments(backend, 2, 32, (2, 2), (8, 2)), steps)


def test_a_mixed_batch_with_new_offsets(backend):
    steps = [
        {"seq_lens": [1, 1, 1], "cu_seqlens_q": [0, 1, 2, 3]},
        {"seq_lens": [8192, 700, 9], "cu_seqlens_q": [0, 1, 291, 300]},
        {"seq_lens": [150, 0, 5000], "cu_seqlens_q": [9, 159, 159, 163]},
    ]
    assert_replays(backend, new_arguments(backend, 3, 512, (300,), (4, 1)), steps)


@pytest.mark.parametrize("drafts", [4, 26])
def test_new_trees_over_dynamic_scales(backend, drafts):
    arguments, generator = new_arguments(backend, 2, 64, (2, drafts), (8, 2)), torch.Generator().manual_seed(0)
    for name in ("k_cache", "v_cache"):
        scale = torch.ones(*arguments[name].shape[:3], 1, device=backend.device)
        arguments[name] = headlong.Quantized(arguments[name].to(E4M3), scale, dynamic=True)
    trees = [draw_trees([drafts] * 2, drafts, generator).view(2, drafts, drafts).tolist() for _ in range(3)]
    lengths = [drafts, 0], [1024, 40], [300, 301]
    steps = [{"seq_lens": own, "draft_mask": tree} for own, tree in zip(lengths, trees, strict=True)]
    assert_replays(backend, arguments, steps)


def test_a_rotation_with_new_positions(backend):
    arguments = RotateCase("replayed", positions="sequence").build(backend.device, backend.dtype)
    graph, result = capture(lambda: headlong.qk_norm_rope(**arguments))
    for position in (49, 0):
        arguments["positions"].fill_(position)
        arguments["norm"].k_weight.neg_()
        check_rotate(lambda **_: graph.replay() or result, **arguments)


def test_a_loop_that_advances_on_the_device_matches_eager_calls(backend):
    """Each step reads the last one's output and slots, and a kernel may start before the one ahead of it has ended."""

    def loop():
        arguments = new_arguments(backend, 2, 200, (2, 1), (8, 2)) | {"seq_lens": indices([5, 3000], backend.device)}

        def step():
            arguments["seq_lens"].add_(1)
            first = headlong.attention_step(**arguments)
            second = headlong.attention_step(**arguments | {"q": first, "k": first[:, :, :2]})
            arguments["k"].copy_(second[:, :, 2:4])

        return arguments, step

    expected, step = loop()
    for _ in range(41):
        step()
        torch.cuda.synchronize()
    actual, step = loop()
    graph, _ = capture(step)
    for _ in range(40):
        graph.replay()
    assert_same_bits(*([one[name] for name in ("k", "k_cache", "v_cache")] for one in (actual, expected)))


@pytest.mark.not_on("torch")  # PyTorch gives both graphs the capturing stream's one cuBLAS workspace
def test_two_graphs_and_eager_calls_at_once(backend):
    arguments = SPLIT.build(backend.device, backend.dtype)  # every call writes the same bits to the same slots
    assert_graphs_run_at_once(lambda: headlong.attention_step(**arguments, return_lse=True), check_step(**arguments))
