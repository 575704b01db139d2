"""What is particular to the Hopper backward kernel: its tile shapes, its edges, its sums and its launches."""

import itertools

import pytest
import torch

import headlong
from headlong._backends.cuda.sm90 import backward
from headlong._backends.cuda.sm90.backward_tiles import Sizes, Slices, choose_passes, choose_slices, choose_stagger
from tests.backends.cuda.launches import launched, pretend
from tests.gradients import check_backward, directly, upstream
from tests.inputs import Case, attend, indices
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.only_on("cuda")

CAUSAL = {"causal": True}


def dims_of_every_shape():
    """The widest dims that take each choice of passes, cut short of a whole step, and every width of dk and dv."""
    steps = range(16, 257, 16)
    widest = {
        tuple((*shape[2:], shape.transposes_dq) for shape in choose_passes(*dims, False)): dims
        for dims in itertools.product(steps, steps)
    }
    return sorted(
        {(head_dim - 8, value_dim) for head_dim, value_dim in (*widest.values(), *zip(steps, steps, strict=True))}
    )


@pytest.mark.parametrize("dims", dims_of_every_shape(), ids=str)
def test_every_shape_of_pass(backend, dims):
    """More work tiles than SMs, so that every buffer is used again."""
    case = Case("shapes", 250, 330, CAUSAL, batch=5, heads=(16, 4), dims=dims, layout="padded")
    check_backward(case.build("cuda"))


@pytest.mark.parametrize("dim", [40, 64])
@pytest.mark.parametrize(("queries", "height"), [(60, 64), (257, 96), (197, 128)])
def test_the_q_tile_suits_a_short_dense_sequence(backend, dim, queries, height):
    arguments = Case("heights", queries, 300, batch=9, heads=(8, 8), dims=(dim, dim)).build("cuda")
    with headlong.record() as calls:
        check_backward(arguments)
    assert f"× {height} queries" in str(calls[-1])


def test_a_small_unmasked_call_takes_a_low_q_tile(backend):
    with headlong.record() as calls:
        check_backward(Case("small", 384, 384, batch=1, heads=(1, 1), dims=(64, 64)).build("cuda"))
    assert "× 64 queries" in str(calls[-1])


@pytest.mark.parametrize("dims", [(72, 72), (128, 128), (192, 128)], ids=str)
def test_the_last_wave_splits_its_queries(backend, monkeypatch, dims):
    """Nine work tiles on four SMs."""
    pretend(monkeypatch, sms=4)
    assert choose_slices(Sizes(False, 1, 2500, 300, 3, 1, *dims), 4)[1:3] == (2, 4)
    arguments = Case("last_wave", 2500, 300, batch=1, heads=(3, 3), dims=dims).build("cuda")
    expected = check_backward(arguments, deterministic=True)
    assert_same_bits(directly(arguments, upstream(arguments)[0], deterministic=True), expected)


@pytest.mark.parametrize("dims", [(72, 72), (192, 128)], ids=str)
def test_every_share_of_dq_under_a_sparse_mask(backend, dims):
    """The contributors take their places as they come, in warpgroups that alternate or that halve a panel."""
    check_backward(Case("sparse", 700, None, {"key_ranges": "prefix"}, batch=3, heads=(16, 4), dims=dims).build("cuda"))


@pytest.mark.parametrize("dims", [(192, 128), (24, 24)], ids=str)
def test_fp32_gradients_of_a_packed_batch(backend, dims):
    case = Case("fp32", [300, 7, 140], None, CAUSAL, heads=(6, 2), dims=dims)
    check_backward(case.build("cuda"), grad_dtype=torch.float32)


@pytest.mark.parametrize("dims", [(72, 72), (168, 200), (256, 256)], ids=str)
def test_wide_gradients_with_every_option(backend, dims):
    options = {"window": (150, 30), "softcap": 3.0, "alibi_slopes": (6,), "scale": -0.1}
    case = Case("options", [300, 7, 140], None, options, heads=(6, 2), dims=dims, dtype=torch.float16)
    check_backward(case.build("cuda"), with_dlse=True, grad_dtype=torch.float32)


@pytest.mark.parametrize("dim", [64, 80, 128, 160, 256])
@pytest.mark.parametrize("options", [{}, CAUSAL, {"window": (45, 7)}], ids=["full", "causal", "window"])
def test_every_edge_of_a_tile(backend, dim, options):
    """Lengths on and beside each multiple of 8 end in every group of an accumulator tile, and in every warp's rows."""
    lengths = [length + step for length in range(8, 273, 8) for step in (-1, 0, 1)]
    check_backward(Case("edges", lengths, None, options, heads=(2, 1), dims=(dim, dim)).build("cuda"))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("width", "wide_slices", "q_splits"),
    [(1, 36, 1), (1, 0, 3), (1, 30, 5), (2, 18, 1), (6, 6, 1), (6, 4, 2), (3, 5, 1), (6, 3, 1), (2, 0, 1)],
    ids=str,
)
def test_every_way_to_slice_a_group(backend, monkeypatch, width, wide_slices, q_splits, deterministic):
    """A whole group, parts of one, and single heads from the middle of one on, or split; in uneven sections."""
    monkeypatch.setattr(
        backward, "choose_slices", lambda *_: Slices(width, wide_slices, q_splits, section_queries=4200)
    )
    case = Case("slices", 420, 520, CAUSAL, batch=3, heads=(12, 2), dims=(128, 128))
    check_backward(case.build("cuda"), deterministic=deterministic)


@pytest.mark.parametrize("dims", [(40, 40), (72, 72), (128, 128), (192, 128)], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": (300, 90)}], ids=["full", "window"])
@pytest.mark.parametrize("slices", [Slices(2, 4, 1, 9000), Slices(1, 2, 2, 9000)], ids=["wide", "split"])
def test_staggered_work_tiles(backend, monkeypatch, dims, options, slices):
    """A finite window may count as no mask, and still hide tiles from queries at an offset."""
    monkeypatch.setattr(backward, "choose_slices", lambda *_: slices)
    monkeypatch.setattr(backward, "choose_stagger", lambda *_: 2)
    check_backward(Case("staggered", 590, 650, options, batch=2, heads=(4, 2), dims=dims).build("cuda"))


@pytest.mark.parametrize(("queries", "keys"), [(384, 384), (33000, 2100)], ids=["short", "segments"])
def test_a_deterministic_call_is_not_staggered(backend, queries, keys):
    sizes = Sizes(False, 1, queries, keys, 8, 1, 128, 128)
    assert choose_stagger(sizes, choose_passes(128, 128, False)[0], choose_slices(sizes, 132), 132) > 0
    arguments = Case("staggered", queries, keys, batch=1, heads=(8, 8), dims=(128, 128)).build("cuda")
    check_backward(arguments)
    dout, _ = upstream(arguments)
    assert_same_bits(*(directly(arguments, dout, deterministic=True) for _ in range(2)))


@pytest.mark.parametrize("lengths", [(4000, 77), ([3000, 9, 1000], [77, 200, 5])], ids=["dense", "packed"])
def test_few_keys_share_their_queries_out(backend, lengths):
    check_backward(Case("q_splits", *lengths, heads=(3, 3)).build("cuda"))


def test_falling_key_offsets_leave_no_stale_gradient(backend, unchecked):
    arguments = Case("falling", [100, 100, 100]).build("cuda")
    arguments["cu_seqlens_k"] = indices([0, 100, 200, -1], "cuda")
    dout, _ = upstream(arguments)
    directly(arguments | {"cu_seqlens_k": None}, dout)  # whose memory the next call's gradients take
    for gradient in directly(arguments, dout).values():
        assert gradient[:200].isnan().all()


@pytest.mark.parametrize(("dim", "passes"), [(128, 1), (256, 2)])
def test_launches_and_scratch(backend, dim, passes):
    """The scratch is one fp32 copy of the gradients, however many tiles and heads add to them."""
    arguments = Case("long", 4096, None, CAUSAL, batch=1, heads=(16, 1), dims=(dim, dim)).build("cuda")
    (out, lse), (dout, _) = attend(**arguments, return_lse=True), upstream(arguments)

    def run():
        return headlong.attention_backward(dout, out=out, lse=lse, **arguments)

    gradient_bytes = sum(gradient.nbytes for gradient in run())
    torch.cuda.reset_peak_memory_stats()
    assert launched(run) == ["headlong_backward_preprocess"] + passes * ["headlong_backward"]
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 3 * gradient_bytes + (4 << 20)


def test_semaphores_are_passed_on_a_few_sms(backend):
    """Most of the grid's blocks cannot start until others have ended."""
    options = {"causal": True, "deterministic": True}
    arguments = Case("turns", 3000, None, options, batch=1, heads=(16, 1), dims=(128, 128)).build("cuda")
    expected, (dout, _) = check_backward(arguments), upstream(arguments)
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
    context.set_context()
    try:
        assert_same_bits(directly(arguments, dout), expected)
    finally:
        context.pop_context()
