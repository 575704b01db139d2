"""The kernels of QK-norm, RoPE and the step: where they compile, how few they are, and how their work is shared out."""

import random

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.triton import devices, launch, rotate_backward, step
from headlong._core.calls import Rotation, StepCall
from headlong._ops.paged import describe_paged
from tests.backends.triton.compile_ahead import DEVICES, by_name, check_fit, rotation_launches
from tests.paged_inputs import PagedCase
from tests.step_inputs import RotateCase, StepCase, check_rotate_gradients, check_step

KERNELS = ["rotate_heads", "rotation_gradients", "rotate_and_store"]


def test_they_compile_for_every_target():
    assert check_fit(DEVICES, "--rotation") == [KERNELS] * len(DEVICES)


def test_declines_fp64():
    x = torch.zeros(1, 2, 3, 8)
    with headlong.use_backend("triton"):
        with pytest.raises(ValueError, match="no fp64"):
            headlong.qk_norm_rope(x.double(), x.double(), rope=headlong.Rope.build(8, 2))
        for new, cache in ((x, x.double()), (x.double(), x)):
            with pytest.raises(ValueError, match="no fp64"):
                headlong.attention_step(new, new, new, cache.clone(), cache.clone(), torch.tensor([2]))


def test_sizes_and_strides_choose_between_two_of_each():
    choose, variants = random.Random(0).choice, set()
    for _ in range(100):
        case = PagedCase(
            "any",
            lengths=[choose([1, 16, 33]) for _ in range(choose([1, 2, 16]))],
            queries=choose([1, 2, 16, 17]),
            page_size=choose([1, 3, 16]),
            heads=choose([(1, 1), (3, 1), (16, 2)]),
            dims=choose([(40, 64), (64, 64)]),
            layout=choose(["contiguous", "transposed", "odd_rows", "unaligned", "every_other"]),
        )
        variants.update(map(launch.variant, rotation_launches(case, DEVICES["sm_90"])))
    assert sorted(variant[0].__name__ for variant in variants) == sorted(KERNELS * 2)  # aligned or not


@pytest.mark.only_on("triton")
def test_a_grid_past_the_limit_is_split(backend, launches, monkeypatch):
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 2)
    check_rotate_gradients(RotateCase("split").build(backend.device, backend.dtype))
    check_step(**StepCase("split", [20, 3, 9]).build(backend.device, backend.dtype))
    assert [(one.kernel.__name__, one.programs > 2) for one in launches[:3]] == [(name, True) for name in KERNELS]


@pytest.mark.only_on("triton")
def test_a_program_sums_the_weights_gradients_over_several_tiles(backend, launches, monkeypatch):
    arguments = RotateCase("partials", (3, 11), eps=0.0).build(backend.device, backend.dtype)
    small = devices.describe(arguments["q"].device)._replace(sms=1)
    monkeypatch.setattr(devices, "describe", lambda device: small)
    monkeypatch.setattr(rotate_backward, "_PROGRAMS_PER_SM", 2)
    check_rotate_gradients(arguments)
    assert [one.programs for one in launches] == [9 + 5, 2 + 2]


@pytest.mark.only_on("triton")
def test_each_packed_token_finds_its_sequence(backend):
    queries = [0, 0, 1, 3, 0, 0, 0, 1, 2, 0, 1, 0]
    case = StepCase("search", [5] * len(queries), queries, {"max_seqlen_q": 3}, heads=(1, 1), margins=(2, 2))
    check_step(**case.build(backend.device, backend.dtype))


@pytest.mark.only_on("triton")
def test_every_position_of_a_long_chunk_is_checked(backend):
    """The first launch alone, which leaves attention -1 for the length of a bad sequence."""
    backend.must_run = False
    x = torch.zeros(4, 1100, 1, 16, dtype=backend.dtype, device=backend.device)
    lengths = torch.tensor([1100, 1100, 1100, 70], device=backend.device)
    positions = torch.zeros(4, 1100, dtype=torch.int64, device=backend.device)
    positions[1, 1099], positions[2, 1023], positions[3, 1029] = 1, 2**32, -1  # the last is just before its places
    table = torch.ones(1, 8, device=backend.device)
    arguments = {"q": x, "k_cache": x.clone(), "v_cache": x.clone(), "seq_lens": lengths}
    attention = describe_paged(by_name(headlong.paged_attention, **arguments))
    call = StepCall(attention, x, x, Rotation(None, None, 0.0, 0.0, table, table, False, positions))
    first = next(step.prepare(call, *attention.new_outputs(), devices.describe(x.device)))
    if backend.device == "cpu":  # the tiles of rows would take the interpreter seconds
        q, k, *others = first.arguments
        first = first._replace(programs=4, arguments=(q._replace(tiles=0), k._replace(tiles=0), *others))
    launch.start(first, x.device)
    assert first.arguments[-1].tolist() == [1100, -1, -1, 70]


@pytest.mark.only_on("triton")
def test_explain_names_the_kernels_and_tiles_that_run(backend, launches):
    for layout, narrow in (("contiguous", False), ("unaligned", True)):
        for function, case in (
            (headlong.qk_norm_rope, RotateCase("explained", layout=layout)),
            (headlong.attention_step, StepCase("explained", [9], layout=layout)),
        ):
            arguments = case.build(backend.device, backend.dtype)
            text = str(headlong.explain(function, **arguments))
            assert not launches
            function(**arguments)
            assert all(one.kernel.__name__ in text for one in launches)
            assert "{} rows × {} columns".format(*launches[0].constants[0]) in text
            assert ("narrow loads" in text) == narrow
            launches.clear()


@pytest.mark.only_on("triton")
def test_the_gradient_of_a_sum_takes_the_usual_kernel(backend, launches):
    """Another would add up a row in another order, which the interpreter cannot show."""
    arguments = RotateCase("sum").build(backend.device, backend.dtype)
    q, k = (arguments[name].requires_grad_() for name in "qk")
    outs = headlong.qk_norm_rope(**arguments)
    torch.autograd.grad(outs[0].sum(), (q, k), retain_graph=True)
    torch.autograd.grad(outs, (q, k), (torch.ones_like(q), torch.zeros_like(k)))
    _, from_sum, usual = map(launch.variant, launches)
    assert from_sum == usual
