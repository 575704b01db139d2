"""The backward kernel for head dims over 256: its tile shapes, its edges, its rounds and its launches.

The outputs and LSEs come from the `torch` back end, so that only this kernel is under test.
"""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import headlong
from headlong._backends.cuda.sm90 import backward_wide
from headlong._backends.cuda.sm90.backward_tiles import Sizes
from headlong._backends.cuda.sm90.backward_wide import SLOT_BYTES, TILE, choose_rounds
from headlong._core.limits import MAX_DISTANCE
from tests.backends.backward.test_bad_values import assert_only_these_are_poisoned
from tests.backends.cuda.launches import launched
from tests.backends.cuda.test_compilation import LOADED_BACKWARD, PLAIN_BACKWARD, compile_or_skip
from tests.backward_cases import LARGE_SUMS, SUMS
from tests.cases import CAUSAL
from tests.gradients import upstream
from tests.inputs import Case, attend, indices, poison, randn
from tests.oracle import assert_gradients_match, assert_same_bits

on_cuda = pytest.mark.only_on("cuda")

WIDE = (512, 512)
UNBOUNDED = 2 * MAX_DISTANCE + 1


def call_of(arguments, dout=None, with_dlse=False, **keywords):
    """The arguments of `attention_backward`."""
    with headlong.use_backend("torch"):
        out, lse = attend(**arguments, return_lse=True)
    drawn, dlse = upstream(arguments, with_dlse)
    return arguments | keywords | {"dout": drawn if dout is None else dout, "dlse": dlse, "out": out, "lse": lse}


def run(call):
    poison(call["q"].device)
    return dict(zip("qkv", headlong.attention_backward(**call), strict=True))


def check(call):
    gradients = run(call)
    assert_gradients_match(gradients, **{name: call[name] for name in call.keys() - {"out", "lse"}})
    return gradients


@pytest.fixture
def round_sizes(monkeypatch):
    """Sets the slots of a buffer, and the least and most Q tiles, so that small calls take many rounds."""

    def set_sizes(*sizes):
        for name, size in zip(("_SLOTS", "_MIN_Q_TILES", "_MAX_SUMMED_Q_TILES"), sizes, strict=True):
            monkeypatch.setattr(backward_wide, name, size)
        monkeypatch.setattr(backward_wide, "choose_rounds", choose_rounds.__wrapped__)

    return set_sizes


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("variant", "dims", "outer_sums"), [(PLAIN_BACKWARD, WIDE, 128), (LOADED_BACKWARD, (576, 512), 96)], ids=str
)
def test_it_has_no_spill_and_no_serialised_wgmma(variant, dims, outer_sums):
    log = compile_or_skip(backward_wide.source(variant, *dims)).log
    assert f" {4 * outer_sums} bytes stack frame, 0 bytes spill stores" in log
    assert "warning" not in log
    assert "C75" not in log


def test_a_round_fits_its_buffer_and_the_scratch_is_linear():
    lengths, groups = (1, 129, 8192, 2**20), ((1, 1), (32, 8), (32, 1), (71, 71), (256, 128))
    for packed, sequences, queries, keys, (heads, group), window in itertools.product(
        (False, True), (1, 70000), lengths, lengths, groups, (1, 2, 130, UNBOUNDED)
    ):
        rounds = choose_rounds(Sizes(packed, sequences, queries, keys, heads, group, *WIDE), window)
        assert rounds.heads % group == 0 or group % rounds.heads == 0
        assert rounds.heads * rounds.q_tiles * rounds.width <= rounds.slots
        assert min(rounds.heads, group) * rounds.q_tiles * TILE <= 2**15
        assert rounds.buffers * rounds.slots * SLOT_BYTES <= max(512 << 20, (32 << 10) * keys)


def test_explain_names_it_and_masks_of_elements_go_to_triton():
    q, lse = torch.zeros(1, 20, 2, 264, dtype=torch.bfloat16), torch.zeros(1, 2, 20)

    def explain(**options):
        return headlong.explain(headlong.attention_backward, q, q, q, q, q, lse, **options, target="sm_90")

    assert "kernel: headlong_backward_wide" in repr(explain())
    assert explain(mask=torch.ones(20, 20, dtype=torch.bool)).backend == "triton"


@on_cuda
@pytest.mark.parametrize(
    "dims", [(264, 264), (320, 320), (384, 384), (456, 200), (576, 512), (512, 8), (8, 512), (128, 392)], ids=str
)
def test_every_shape_of_tile(backend, round_sizes, dims):
    round_sizes(12, 1, 4)
    case = Case("shapes", 270, 330, CAUSAL, dims=dims, layout="padded")
    check(call_of(case.build(backend.device)))


@on_cuda
@pytest.mark.parametrize("sizes", [None, (1, 1, 1), (1, 4, 4), (40, 1, 2)], ids=str)
@pytest.mark.parametrize("table_row", [case for case in SUMS if "_dim_" not in case.name], ids=lambda case: case.name)
def test_sums_over_rounds(backend, round_sizes, table_row, sizes):
    """One round; one for each Q tile of each head; several Q tiles in a round; several KV heads and sequences."""
    if sizes is not None:
        round_sizes(*sizes)
    call = call_of(replace(table_row, dims=WIDE).build(backend.device))
    assert_same_bits(check(call), run(call))


@on_cuda
@pytest.mark.parametrize("table_row", LARGE_SUMS, ids=lambda case: case.name)
def test_more_work_than_a_gpu_holds(backend, table_row):
    call = call_of(replace(table_row, dims=WIDE).build(backend.device))
    assert_same_bits(check(call), run(call))


@on_cuda
@pytest.mark.parametrize("sizes", [(4096, 32, 64), (1, 3, 3)], ids=["one_round", "many_rounds"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"window": (150, 30), "softcap": 3.0, "alibi_slopes": (6,), "scale": -0.1}),
        (torch.bfloat16, {"causal": True, "alibi_slopes": (3, 6), "sinks": (6,), "key_start": [9, 0, 130]}),
    ],
    ids=["softcap", "sinks"],
)
def test_every_option(backend, round_sizes, dtype, options, sizes):
    round_sizes(*sizes)
    case = Case("options", [300, 7, 140], None, options, heads=(6, 2), dims=(328, 264), dtype=dtype)
    check(call_of(case.build(backend.device), with_dlse=True, grad_dtype=torch.float32))


@on_cuda
@pytest.mark.parametrize("options", [{}, CAUSAL, {"window": (45, 7)}], ids=["full", "causal", "window"])
def test_every_edge_of_a_tile(backend, round_sizes, options):
    """There are more sequences than a warp has lanes, in a round and in all."""
    round_sizes(120, 2, 2)
    lengths = [length + step for length in range(8, 273, 8) for step in (-1, 0, 1)]
    check(call_of(Case("edges", lengths, None, options, heads=(2, 1), dims=WIDE).build(backend.device)))


@on_cuda
@pytest.mark.parametrize("scores", ["peaked", "rising", "very_negative"])
def test_extreme_scores(backend, scores):
    check(call_of(Case("extreme", 150, 200, CAUSAL, dims=WIDE, scores=scores).build(backend.device)))


@on_cuda
def test_a_score_within_the_rounding_of_a_huge_lse(backend):
    """Each query has one key, so dv is dout."""
    call = call_of(
        Case("huge", 150, None, {"window": (0, 0), "scale": 1e9}, dims=WIDE, heads=(1, 1)).build(backend.device)
    )
    call["q"] = call["k"] = call["q"].sign()  # whose products any order of summation gives exactly
    call["lse"].fill_(512e9)
    assert_same_bits(run(call)["v"], call["dout"])


@on_cuda
@pytest.mark.parametrize("mark", [-math.inf, math.inf])
def test_a_row_marked_empty_adds_nothing(backend, mark):
    call = call_of(Case("marked", 150, dims=WIDE).build(backend.device))
    call["dout"][:, 5] = 0
    expected = run(call)
    call["dout"][:, 5], call["lse"][..., 5], call["out"][:, 5] = 1, mark, math.nan
    for name, gradient in run(call).items():
        assert gradient.equal(expected[name])


@on_cuda
def test_a_long_sum_of_dq_is_promoted(backend):
    """As in backends/test_long_rows.py, with keys that repeat."""
    q, k, dout = (randn(1, 128, 1, 512, device=backend.device, seed=seed) for seed in range(3))
    q, k, dout, repeats = (q / 2).half(), k.half(), (256 + 128 * dout).half(), 2**12
    call = call_of({"q": q, "k": k, "v": k}, dout)
    call["k"] = call["v"] = k.repeat(1, repeats, 1, 1)
    call["lse"] += math.log(repeats)
    assert_gradients_match({"q": run(call)["q"]}, dout, q, k, k)


@on_cuda
@pytest.mark.usefixtures("unchecked")
def test_bad_indices_spoil_only_their_own_sequence(backend):
    options = {"causal": True, "key_start": [0] * 4, "key_end": [140] * 4}
    call = call_of(Case("bad", [3] * 4, [140] * 4, options, dims=WIDE).build(backend.device))
    clean = check(call)
    call["key_start"][1], call["key_end"][2] = -1, 141
    bad = torch.tensor([False, True, True, False], device=backend.device)
    assert_only_these_are_poisoned(bad.repeat_interleave(3), bad.repeat_interleave(140), run(call), clean)


@on_cuda
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("sizes", [(4096, 32, 64), (1, 2, 2)], ids=["one_round", "many_rounds"])
def test_falling_offsets_end_and_leave_nothing_behind(backend, round_sizes, sizes):
    round_sizes(*sizes)
    call = call_of(Case("falling", [150, 8, 242], [260, 90, 50], heads=(2, 1), dims=WIDE).build(backend.device))
    clean = check(call)
    for offsets in ([0, 300, 30, 400], [400, 290, 5, 0], [0, 400, 0, 400], [7, 2**31 - 1, -(2**31), 264]):
        run(call | {"cu_seqlens_q": indices(offsets, backend.device)})
        for gradient in run(call | {"cu_seqlens_k": indices(offsets, backend.device)}).values():
            assert not gradient.nan_to_num(0).any()
    assert_same_bits(run(call), clean)


@on_cuda
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_int32(backend, round_sizes):
    """All the sequences are the same one, so they have the same gradients."""
    if torch.cuda.get_device_properties(0).total_memory < 60 * 2**30:
        pytest.skip("needs a GPU with 64 GB")
    round_sizes(4096, 32, 1)
    call = call_of(Case("far", 130, batch=1, heads=(32, 32), dims=WIDE).build("cuda"))
    expected = check(call)
    repeated = {name: tensor.expand(1050, *tensor.shape[1:]) for name, tensor in call.items() if tensor is not None}
    for name, gradient in run(repeated).items():
        assert gradient.numel() > 2**31
        assert_same_bits(gradient[-1:], expected[name])


@on_cuda
def test_launches_and_scratch(backend):
    """P and dS of the whole call would take 4 GiB."""
    q, k = (randn(1, 8192, heads, 512, dtype=torch.bfloat16, device="cuda") for heads in (16, 2))
    lse = torch.full((1, 16, 8192), 9.0, device="cuda")

    def differentiate():
        return headlong.attention_backward(q, q, k, k, q, lse)

    gradient_bytes = sum(gradient.nbytes for gradient in differentiate())
    torch.cuda.reset_peak_memory_stats()
    assert launched(differentiate) == ["headlong_backward_preprocess", "headlong_backward_wide"]
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < gradient_bytes + 4 * k.nbytes + (
        520 << 20
    )


@on_cuda
def test_a_graph_follows_the_offsets(backend, round_sizes):
    round_sizes(1, 2, 2)
    arguments = Case("graph", [100, 100, 400], None, CAUSAL, dims=WIDE).build("cuda")
    call, graph = call_of(arguments), torch.cuda.CUDAGraph()
    check(call)
    with torch.cuda.graph(graph):
        gradients = dict(zip("qkv", headlong.attention_backward(**call), strict=True))
    arguments["cu_seqlens_q"].copy_(indices([0, 590, 590, 600], "cuda"))
    later = call_of(arguments)
    for name in ("out", "lse"):
        call[name].copy_(later[name])
    graph.replay()
    assert_same_bits(gradients, check(later))


@on_cuda
def test_rounds_pass_on_a_few_sms(backend, round_sizes):
    """Most of the grid's CTAs cannot start until others have ended."""
    round_sizes(1, 8, 8)
    call = call_of(Case("turns", 1500, None, CAUSAL, batch=1, dims=WIDE).build("cuda"))
    expected = check(call)
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
    context.set_context()
    try:
        assert_same_bits(run(call), expected)
    finally:
        context.pop_context()
