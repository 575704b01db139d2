"""Repeats of steps and RoPE, with a CPU that poses as a GPU and a back end that notes each repeat's addresses."""

import dataclasses

import pytest
import torch

import headlong
from headlong._backends.torch import rotate, step
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from tests.ops.test_repeats import addresses
from tests.paged_inputs import E4M3
from tests.step_inputs import RotateCase, StepCase

STEP = StepCase("repeated", [9, 7], 2, cache_dtype=E4M3, scales="head", positions="sequence")


@pytest.fixture
def repeats(monkeypatch):
    seen = []

    def run_step(call, out, lse):
        return Repeat(
            [call.attention.q, call.k, call.attention.v, call.scales.k.tensor, *call.rotation.tensors(), out],
            seen.append,
        )

    def run_rotate(call, *outs):
        return Repeat([call.q, call.k, *call.rotation.tensors(), *outs], seen.append)

    monkeypatch.setattr(step, "run", run_step)
    monkeypatch.setattr(rotate, "run", run_rotate)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    yield seen
    launch_cache.clear()


def of_rotation(norm, rope, positions, **others):
    return norm.q_weight, norm.k_weight, rope.cos, rope.sin, positions


@pytest.mark.parametrize("with_out", [False, True])
def test_a_step_repeats_with_its_own_tensors_and_marks_what_it_writes(repeats, with_out):
    for _ in range(2):
        arguments = STEP.build()
        arguments["out"] = torch.empty_like(arguments["q"]) if with_out else None
        written = [arguments["k_cache"].data, arguments["v_cache"].data, *[arguments["out"]] * with_out]
        versions = [tensor._version for tensor in written]
        out = headlong.attention_step(**arguments)
    inputs = arguments["q"], arguments["k"], arguments["v_cache"].data, arguments["k_cache"].scale
    assert repeats == [addresses(*inputs, *of_rotation(**arguments), out)]
    assert (out is arguments["out"], out.shape) == (with_out, arguments["q"].shape)
    assert all(tensor._version > version for tensor, version in zip(written, versions, strict=True))


def test_each_part_of_a_step_s_form_counts(repeats):
    arguments = STEP.build()
    norm, rope, q = arguments["norm"], arguments["rope"], arguments["q"]
    for changes in (
        {},
        {"norm": dataclasses.replace(norm, eps=1e-5)},
        {"norm": dataclasses.replace(norm, weight_offset=1.0)},
        {"rope": dataclasses.replace(rope, interleaved=True)},
        {"rope": headlong.Rope(rope.cos[:, :8], rope.sin[:, :8])},
        {"positions": arguments["positions"].view(1, 2)},
        {"out": torch.empty_like(q)},
        {"out": q.view_as(q)},  # which a kernel may not write to
        {"out": q.view_as(q)},
    ):
        headlong.attention_step(**arguments | changes)
    assert not repeats


@pytest.mark.parametrize("trained", [False, True])
def test_a_rotation_repeats_and_autograd_sees_it(repeats, trained):
    for _ in range(2):
        arguments = RotateCase("repeated", positions="column").build()
        arguments["norm"].k_weight.requires_grad_(trained)
        outs = headlong.qk_norm_rope(**arguments)
    assert repeats == [addresses(arguments["q"], arguments["k"], *of_rotation(**arguments), *outs)]
    assert [(out.shape[2], out.requires_grad) for out in outs] == [(4, trained), (2, trained)]
