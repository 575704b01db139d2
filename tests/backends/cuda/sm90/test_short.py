"""The kernels for many short sequences.

Small calls would take the persistent kernels, so the `short` fixture sets that choice aside. The case tables are shrunk
to fit, and other files' tests run here again.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

import headlong
from headlong._backends.cuda import registry
from headlong._backends.cuda.jit import program
from headlong._backends.cuda.sm90 import kv_splits
from headlong._backends.cuda.sm90 import short as launcher
from headlong._cli.precompile import find_sources
from headlong._cli.workload import Layer
from headlong._ops import launch_cache
from tests import oracle
from tests.backends.backward import test_bad_values as bad_gradients
from tests.backends.backward import test_huge_bias, test_unused_memory
from tests.backends.backward import test_sizes as backward_sizes
from tests.backends.backward.test_dropout import kept
from tests.backends.cuda.sm90 import test_races
from tests.backends.cuda.test_compilation import compile_cleanly
from tests.backends.forward import test_bad_values
from tests.backends.forward import test_sizes as forward_sizes
from tests.cases import CASES, CAUSAL
from tests.gradients import check_autograd, check_backward, directly, through_autograd, upstream
from tests.inputs import Case, attend, check, indices, poison, randn
from tests.oracle import assert_gradients_match, assert_matches, assert_same_bits
from tests.stress import test_garbage

pytestmark = pytest.mark.only_on("cuda")

BOTH = {"short_forward", "short_backward"}
PACKED = {"short_list", "forward", "short_forward"}
PACKED_BOTH = PACKED | {"backward_preprocess", "backward", "short_backward"}
MHA = {"heads": (2, 2)}


@pytest.fixture
def launched(monkeypatch):
    """The kernels that the test has loaded so far."""
    stems = set()

    def loaded(source, *where, original=program.loaded):
        stems.add(source.stem)
        return original(source, *where)

    monkeypatch.setattr(program, "loaded", loaded)
    return stems


@pytest.fixture
def short(backend, launched, monkeypatch):
    monkeypatch.setattr(launcher, "_is_faster", lambda kernel, call: True)
    yield
    launch_cache.clear()
    assert launched <= BOTH or launched in (PACKED, PACKED_BOTH)
    assert launched or not backend.runs


def fits(case):
    served = not {"score_mod", "return_max_score", "batch_invariant"} & case.options.keys()
    masked = "key_ranges" in case.options if case.packed else isinstance(case.options.get("mask"), str)
    has_pairs = any(queries and keys for queries, keys in case.sizes)
    return served and has_pairs and not (masked or case.large) and max(case.dims) <= 128


def shrunk(case):
    """With at most 64 queries and keys, and its positions in proportion."""
    divisor = math.ceil(max(case.sizes[0]) / 64)

    def smaller(value):
        if isinstance(value, list | tuple):
            return type(value)(map(smaller, value))
        return value if value is None or abs(value) >= 2**29 else -(-value // divisor)

    options = dict(case.options)
    for name in options.keys() & {"window", "q_offset", "key_start", "key_end"}:
        options[name] = smaller(options[name])
    for name in options.keys() & {"bias", "mask"}:
        options[name] = options[name][:-2] + smaller(options[name][-2:])
    return replace(case, queries=smaller(case.queries), keys=smaller(case.keys), options=options)


OWN_CASES = [
    Case("time_axis", 16, batch=5, **MHA),
    Case("four_tokens", 4, None, CAUSAL, batch=3, **MHA),
    Case("one_query", 1, 33, heads=(6, 2)),
    Case("few_keys", 150, 7, CAUSAL | {"q_offset": -20}, **MHA),
    Case("large_group", 13, None, CAUSAL, heads=(71, 1)),
    Case("swin", 49, None, {"bias": (4, 49, 49)}, batch=7, heads=(4, 4), dims=(32, 32), narrow=True),
    Case("swin_shifted", 64, None, {"bias": (3, 2, 64, 64)}, batch=3, dims=(32, 32), **MHA),
    Case("swin_shifted_narrow", 49, None, {"bias": (2, 2, 49, 49)}, dims=(32, 32), narrow=True, **MHA),
    Case("large_bias_of_a_group", 21, 47, {"bias": (5, 4, 21, 47)}, batch=5, dtype=torch.float16),
    Case("bias_of_a_group", 7, 30, {"bias": (4, 7, 30), "key_end": [30, 0, 9]}, batch=3),
    Case("widest", 64, None, CAUSAL, dims=(128, 128)),
    Case("uneven_dims", 20, 17, dims=(72, 8), dtype=torch.float16),
    Case("text", 77, None, CAUSAL, **MHA),
]
SHRUNK_CASES = [shrunk(case) for case in CASES if fits(case) and not case.packed]


@pytest.mark.parametrize("case", OWN_CASES + SHRUNK_CASES, ids=lambda case: case.name)
def test_autograd(backend, short, launched, case):
    arguments = case.build(backend.device, backend.dtype)
    check_autograd(arguments, with_dlse="sinks" in case.options or len(case.name) % 2 == 0)
    assert launched == BOTH


@pytest.mark.parametrize("case", OWN_CASES, ids=lambda case: case.name)
def test_given_results(backend, short, launched, case):
    arguments = case.build(backend.device, backend.dtype)
    check(**arguments)
    gradients = check_backward(arguments, with_dlse=True)
    assert_same_bits(directly(arguments, *upstream(arguments, with_dlse=True)), gradients)
    assert launched == BOTH


# On both sides of each tile's size.
EDGES = [1, 16, 17, 0, 32, 33, 130, 64, 65, 96, 97, 5, 260, 15]
RANGES = {"key_start": [0, 3, 17, 0, 0, 30, 129, 1, 0, 0, 9, 0, 7, 2], "key_end": [count * 7 // 8 for count in EDGES]}
OWN_PACKED_CASES = [
    Case("edges", EDGES, None, CAUSAL, margins=(3, 140), **MHA),
    Case("edges_of_a_group", EDGES, None, {"sinks": (6,), "window": (20, 3)}, heads=(6, 2), dims=(128, 128)),
    Case("edges_crossed", EDGES, EDGES[::-1], CAUSAL, margins=(1, 0), **MHA),
    Case("edges_in_ranges", EDGES, EDGES, RANGES | {"alibi_slopes": (14, 2), "softcap": 5.0}, dims=(40, 24), **MHA),
    Case("many_rows", [200, 3, 40, 70], [7, 0, 20, 0], CAUSAL, heads=(2, 1), dtype=torch.float16),
    Case("all_long", [140, 300], **MHA),
]
PACKED_CASES = [case for case in CASES if case.packed and fits(case)]


@pytest.mark.parametrize("case", OWN_PACKED_CASES + PACKED_CASES, ids=lambda case: case.name)
def test_packed(backend, short, launched, case):
    arguments = case.build(backend.device, backend.dtype)
    check(**arguments)
    check_autograd(arguments, with_dlse="sinks" in case.options or len(case.name) % 2 == 0)
    assert launched == PACKED_BOTH


@pytest.mark.parametrize("case", OWN_PACKED_CASES[:3], ids=lambda case: case.name)
def test_given_packed_results(backend, short, launched, case):
    arguments = replace(case, layout="odd_rows").build(backend.device, backend.dtype)
    options = {"deterministic": True, "grad_dtype": torch.float32}
    gradients = check_backward(arguments, with_dlse=True, **options)
    assert_same_bits(directly(arguments, *upstream(arguments, with_dlse=True), **options), gradients)
    assert launched == PACKED_BOTH


def test_more_sequences_than_the_listing_cta_has_threads(backend, launched):
    dense = Case("many", 5, None, CAUSAL, batch=2100, heads=(1, 1)).build(backend.device, backend.dtype)
    packed, (dout, _) = dense | {name: dense[name].flatten(0, 1) for name in "qkv"}, upstream(dense)
    packed["cu_seqlens_q"] = indices(range(0, 5 * 2101, 5), backend.device)
    out, gradients = through_autograd(packed, dout.flatten(0, 1), poisoned=True)
    assert_matches(out.view_as(dout), **dense)
    assert_gradients_match({name: each.view_as(dout) for name, each in gradients.items()}, dout, **dense)
    assert launched == PACKED_BOTH


MIXED = [*(7 * index % 23 for index in range(27)), 60, 500, 5, 380, 90]


def test_each_packed_sequence_takes_the_kernel_for_its_length(backend, launched, monkeypatch):
    """The bits tell which kernel wrote a row: their LSEs round differently, and only one takes delta from `out`."""
    case = Case("mixed", MIXED, None, {"deterministic": True}, heads=(16, 16), margins=(3, 40))
    arguments = case.build(backend.device, backend.dtype)
    own = check(**arguments)[1].T, check_autograd(arguments)["q"]
    assert launched == PACKED_BOTH
    monkeypatch.setattr(launcher, "takes_backward", lambda call: False)
    launch_cache.clear()
    dq = through_autograd(arguments, upstream(arguments)[0])[1]["q"]
    monkeypatch.setattr(launcher, "takes_forward", lambda call: False)
    launch_cache.clear()
    other = attend(**arguments, return_lse=True)[1].T, dq
    launch_cache.clear()
    for results in zip(own, other, strict=True):
        for length, first, second in zip(MIXED, *(each[3:-40].split(MIXED) for each in results), strict=True):
            assert length < 10 or first.equal(second) == (length > 100)


def test_a_graph_follows_offsets_that_move_sequences_between_the_kernels(backend, launched):
    arguments = Case("moved", [20] * 16, None, CAUSAL, heads=(32, 32)).build(backend.device, backend.dtype)
    graph, offsets, (dout, _) = torch.cuda.CUDAGraph(), arguments["cu_seqlens_q"], upstream(arguments)
    directly(arguments, dout)
    with torch.cuda.graph(graph):
        # The copies come straight after kernels that run side by side.
        result = [each.clone() for each in attend(**arguments, return_lse=True)]
        gradients = {name: each.clone() for name, each in directly(arguments, dout).items()}
    for values in (offsets.clamp(min=240) * offsets.bool(), offsets // 80 * 80, offsets.clone()):
        offsets.copy_(values)
        graph.replay()
        assert_matches(tuple(result), **arguments)
        assert_gradients_match(gradients, dout, **arguments)
    assert launched == PACKED_BOTH


RACED, RACING = Case("raced", [10, 30, 300, 60], None, CAUSAL), [[0, 0, 390, 400, 400], [0, 200, 210, 215, 230]]


@pytest.mark.parametrize(
    "test",
    [
        test_bad_values.test_an_offset_outside_the_tensor_poisons_its_own_sequence,
        test_bad_values.test_falling_offsets_end_and_leave_nothing_behind,
        bad_gradients.test_an_offset_outside_the_tensor_poisons_its_own_sequence,
        lambda backend: bad_gradients.test_falling_offsets_end_and_leave_nothing_behind(backend, True),
        lambda backend: bad_gradients.test_a_bad_range_or_offset_poisons_its_own_sequence(backend, True, "int64"),
        lambda backend: test_unused_memory.test_empty_sequences(backend, 64),
        lambda backend: test_unused_memory.test_packed_tails_and_neighbours(backend, True),
        lambda backend: test_races.test_both_passes_after_a_race(backend, RACED, "cu_seqlens_q", RACING, True),
    ],
    ids=["outside", "falling", "outside_gradients", "falling_gradients", "ranges", "empty", "neighbours", "race"],
)
def test_odd_packed_batches(backend, short, unchecked, monkeypatch, test):
    monkeypatch.setattr(kv_splits, "count_tiles", lambda *sizes: 0)  # as in a large batch
    test(backend)


def test_garbage_in_a_packed_batchs_index_tensors(backend, short, unchecked):
    garbage = test_garbage.Garbage("short")
    options = {"key_start": [0] * 14, "key_end": EDGES, "q_offset": [0] * 14, "deterministic": True}
    good = Case("garbage", EDGES, EDGES, CAUSAL | options, **MHA).build(backend.device, backend.dtype)
    dout, _ = upstream(good)
    clean = directly(good, dout)
    for _ in range(40):
        directly(good | garbage.scramble(good), dout)
    assert_same_bits(directly(good, dout, poisoned=True), clean)


def test_each_packed_call_sees_what_the_one_before_wrote(backend, launched):
    """The short kernels end long before the persistent one that they run beside."""
    arguments = Case("chained", [3000, *[9] * 63], None, CAUSAL, heads=(8, 8)).build(backend.device, backend.dtype)

    def chain(between):
        dout = out = arguments["v"]
        for _ in range(4):
            out, lse = attend(**arguments | {"v": out}, return_lse=True)
            between()
            dout = headlong.attention_backward(dout, out=out, lse=lse, deterministic=True, **arguments)[2]
            between()
        return out, dout

    expected = chain(torch.cuda.synchronize)
    poison(backend.device)
    torch.cuda._sleep(10**8)  # so that the calls are queued back to back
    assert_same_bits(chain(lambda: None), expected)
    assert launched == PACKED_BOTH


def test_offsets_that_overfill_the_lists(backend, short, unchecked):
    """Every other sequence spans all the rows."""
    arguments = Case("overfilled", [15] * 20, [15] * 20, **MHA).build(backend.device, backend.dtype)
    clean, (dout, _) = check_backward(arguments, deterministic=True), upstream(arguments)
    falling = indices([0, 300] * 10 + [0], backend.device)
    for names in (["cu_seqlens_q"], ["cu_seqlens_k"], ["cu_seqlens_q", "cu_seqlens_k"]):
        directly(arguments | dict.fromkeys(names, falling), dout)
    assert_same_bits(directly(arguments, dout, poisoned=True, deterministic=True), clean)


def test_a_ctas_next_sequence_gets_no_nan_from_its_last(backend, short, monkeypatch):
    target = registry.target(torch.device(backend.device))._replace(sms=1)
    monkeypatch.setattr(registry, "_gpu", lambda device: target)
    lengths = [16, 3, 7, 32, 17, 64, 33] * 30
    arguments = Case("turns", lengths, dims=(24, 24), **MHA).build(backend.device, backend.dtype)
    dout, _ = upstream(arguments)
    out, clean = through_autograd(arguments, dout)
    full = torch.tensor([length % 16 == 0 for length in lengths]).repeat_interleave(torch.tensor(lengths))
    for tensor, filler in zip((dout, *(arguments[name] for name in "qkv")), [math.nan, math.inf] * 2, strict=True):
        tensor[full] = filler
    result, gradients = through_autograd(arguments, dout, poisoned=True)
    assert_same_bits(
        *([each[~full] for each in both] for both in ([result, *gradients.values()], [out, *clean.values()]))
    )


def test_parts_of_the_keys_in_float32(backend, short):
    arguments = Case("parts", 20, 50, {"sinks": (4,), "out_dtype": torch.float32}).build(backend.device, backend.dtype)
    (out, lse), (dout, dlse), (q, k, v, *_) = check(**arguments), upstream(arguments, True), arguments.values()
    first, second = (
        headlong.attention_backward(dout, q, k[:, keys], v[:, keys], out, lse, dlse=dlse, grad_dtype=torch.float32)
        for keys in (slice(25), slice(25, None))
    )
    gradients = {"q": first[0] + second[0]} | {
        name: torch.cat([first[n], second[n]], 1) for n, name in enumerate("kv", 1)
    }
    assert_gradients_match(gradients, dout, **arguments, dlse=dlse, grad_dtype=torch.float32)


def test_a_cta_sums_the_bias_gradients_of_several_sequences(backend, short, monkeypatch):
    target = registry.target(torch.device(backend.device))._replace(sms=1)
    monkeypatch.setattr(registry, "_gpu", lambda device: target)
    options = {"bias": (3, 49, 49), "key_end": [7 * index % 50 for index in range(23)]}
    case = Case("summed", 49, None, options, batch=23, heads=(3, 3), dims=(32, 32), narrow=True)
    check_autograd(case.build(backend.device, backend.dtype))


@pytest.mark.parametrize("bias", [(3, 2, 20, 20), (2, 20, 20)], ids=["stored", "summed"])
def test_a_repeated_call_follows_its_new_tensors(backend, short, bias):
    cases = [Case(name, 20, None, {"bias": bias}, batch=3, **MHA) for name in "abc"]
    # Each call's results are kept, so that the next has other addresses.
    results = [check_autograd(case.build(backend.device, backend.dtype)) for case in cases]
    assert not results[1]["bias"].equal(results[2]["bias"])


@pytest.mark.parametrize("passes", ["both", "forward", "backward"])
@pytest.mark.parametrize(
    "case",
    [
        Case("dropout", 20, 40, CAUSAL | {"dropout_p": 0.3, "sinks": (4,)}),
        Case("bias", 20, 40, CAUSAL | {"bias": (4, 20, 40)}),
        Case("packed", [20, 150, 3, 40], [20, 150, 9, 33], CAUSAL | {"dropout_p": 0.3}),
    ],
    ids=lambda case: case.name,
)
def test_either_pass_goes_with_the_persistent_other(backend, launched, monkeypatch, passes, case):
    monkeypatch.setattr(launcher, "_is_faster", lambda kernel, call: passes == "both" or kernel.name.endswith(passes))
    arguments, options = case.build(backend.device, backend.dtype), case.options
    keep, (dout, _) = kept(arguments, seed=1) if "dropout_p" in options else None, upstream(arguments)
    if "bias" in options:
        arguments["bias"][:, :5] = test_huge_bias.LOWEST
    torch.manual_seed(1)
    out, gradients = through_autograd(arguments, dout)
    launch_cache.clear()
    assert launched & BOTH == (BOTH if passes == "both" else {f"short_{passes}"})
    if "bias" in options:
        test_huge_bias.assert_close(gradients, oracle.gradients(dout, **arguments), backend.dtype)
    else:
        assert_matches(out, **arguments, keep=keep)
        assert_gradients_match(gradients, dout, **arguments, keep=keep)


@pytest.mark.parametrize("penalty", [test_huge_bias.LOWEST, -1e9, -1e7, -1e6, 1e7])
def test_a_huge_bias_beside_a_sink(backend, short, penalty):
    test_huge_bias.test_the_gradients_are_those_of_plain_attention_in_fp32(backend, penalty)


@pytest.mark.parametrize(
    "test",
    [
        lambda backend: test_huge_bias.test_keys_with_the_lowest_bias_share_their_row(backend, 80),
        test_huge_bias.test_dropped_and_masked_keys,
        test_huge_bias.test_a_part_of_the_keys_keeps_its_share_of_the_weights,
        test_huge_bias.test_a_huge_product_beside_a_bias_gets_the_weight_one,
        test_unused_memory.test_dense_neighbours,
        test_unused_memory.test_an_overflow_in_dout_shows_in_every_gradient,
    ],
    ids=["lowest_bias", "dropped_and_masked", "part", "huge_product", "neighbours", "overflow"],
)
def test_what_every_back_end_must_do(backend, short, test):
    test(backend)


@pytest.mark.parametrize(("v_size", "dout_size"), [(1e36, 1), (1, 1e36), (1e-32, 1)], ids=["v", "dout", "tiny"])
def test_values_at_the_ends_of_the_range(backend, short, v_size, dout_size):
    arguments = Case("range", 64, None, CAUSAL, **MHA).build(backend.device, torch.bfloat16)
    arguments["v"] *= v_size
    dout = upstream(arguments)[0] * dout_size
    out, gradients = through_autograd(arguments, dout)
    assert_matches(out, **arguments)
    assert_gradients_match(gradients, dout, **arguments)
    check(**arguments | {"v": arguments["v"].abs() * 16})


def test_one_dominant_key_has_the_weight_one_at_any_size(backend, short):
    q = torch.full((1, 16, 2, 64), 33280.0, dtype=backend.dtype, device=backend.device)
    k, v = q / 2, randn(*q.shape, dtype=q.dtype, device=q.device)
    k[:, 5] *= 2
    dout = randn(*q.shape, device=q.device, seed=1).round().to(q.dtype)
    arguments = {"q": q, "k": k, "v": v, "scale": 0.3}
    for gradients in (through_autograd(arguments, dout)[1], directly(arguments, dout)):
        assert torch.equal(gradients["v"][0, 5], dout[0].sum(0))


def test_a_bad_range_or_offset_poisons_its_own_sequence(backend, short, unchecked):
    options = CAUSAL | {"key_start": [0] * 7, "key_end": [16] * 7, "q_offset": [0] * 7}
    arguments = Case("bad", 16, None, options, batch=7, indices="int64", **MHA).build(backend.device, backend.dtype)
    clean, (dout, _) = check(**arguments), upstream(arguments)
    _, right = through_autograd(arguments, dout)
    faults = {1: ("key_end", 17), 2: ("key_start", -1), 4: ("q_offset", -(2**63)), 6: ("key_end", 2**32 + 5)}
    for sequence, (name, value) in faults.items():
        arguments[name][sequence] = value
    bad = torch.tensor([sequence in faults for sequence in range(7)], device=backend.device)
    test_bad_values.assert_only_these_are_nan(bad, attend(**arguments, return_lse=True), clean)
    _, gradients = through_autograd(arguments, dout, poisoned=True)
    assert gradients["q"][bad].isnan().all()
    assert not gradients["k"][bad].any()
    assert_same_bits(*([each[name][~bad] for name in "qkv"] for each in (gradients, right)))


def test_batch_invariance_keeps_to_one_kernel(backend, launched):
    q, k, v = Case("invariant", 16, batch=200, **MHA).build(backend.device, backend.dtype).values()
    assert_same_bits(attend(q[:1], k[:1], v[:1], batch_invariant=True), attend(q, k, v, batch_invariant=True)[:1])
    assert launched == {"forward"}


@pytest.mark.parametrize(
    "test",
    [
        forward_sizes.test_workspace_offsets_past_int32,
        forward_sizes.test_output_offsets_past_int32,
        forward_sizes.test_seventy_thousand_packed_sequences,
        forward_sizes.test_decode_at_batch_5000,
        lambda backend: forward_sizes.test_more_than_a_grid_dimension_holds(backend, (65536, 4, 1, 64)),
        lambda backend: forward_sizes.test_more_than_a_grid_dimension_holds(backend, (1, 2, 66000, 64)),
        backward_sizes.test_workspace_offsets_past_int32,
        lambda backend: backward_sizes.test_gradient_offsets_past_int32(backend, "queries", False),
        lambda backend: backward_sizes.test_more_than_a_grid_dimension_holds(backend, (65536, 4, 1, 64)),
        lambda backend: backward_sizes.test_more_than_a_grid_dimension_holds(backend, (1, 2, 66000, 64)),
        lambda backend: backward_sizes.test_gradient_offsets_past_int32(backend, "queries", True),
        backward_sizes.test_seventy_thousand_packed_sequences,
    ],
    ids=[
        *("workspace", "output", "packed", "decode", "sequences", "heads"),
        *("scratch", "dq", "dq_sequences", "dq_heads", "packed_dq", "packed_gradients"),
    ],
)
def test_the_persistent_kernels_at_sizes_that_the_short_ones_take(backend, gigabytes, launched, monkeypatch, test):
    monkeypatch.setattr(launcher, "_is_faster", lambda kernel, call: False)
    test(backend)
    launch_cache.clear()
    assert "forward" in launched
    assert not launched & BOTH


def kernels(batch, queries, keys, heads, dim, **options):
    """Whether `explain` names a short kernel for the forward pass, and for the backward one."""
    sizes = zip((queries, keys), heads, strict=True)
    q, k = (torch.empty(batch, *size, dim, dtype=torch.bfloat16, device="meta") for size in sizes)
    lse = torch.empty(batch, heads[0], queries, device="meta")
    function = headlong.attention
    if "cu_seqlens_q" in options:
        function, q, k, lse = headlong.varlen_attention, q[0], k[0], lse[0]
    forward = headlong.explain(function, q, k, k, target="sm_90", **options)
    backward = headlong.explain(headlong.attention_backward, q, q, k, k, q, lse, target="sm_90", **options)
    assert forward.backend == backward.backend == "cuda"
    return registry.SHORT_FORWARD.name in repr(forward), registry.SHORT_BACKWARD.name in repr(backward)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((8192, 16, 16, (8, 8), 64), (True, True)),
        ((4096, 49, 49, (4, 4), 32), (True, True)),
        ((1024, 77, 77, (8, 8), 64), (True, True)),
        ((256, 64, 64, (32, 8), 128), (False, True)),
        ((16, 4096, 16, (8, 8), 64), (True, False)),
        ((2, 16, 16, (8, 8), 64), (False, False)),
        ((1024, 1, 128, (8, 8), 32), (False, False)),
        ((1024, 16, 16, (8, 8), 256), (False, False)),
    ],
    ids=str,
)
def test_the_sizes_choose_the_kernels(sizes, expected):
    assert kernels(*sizes) == expected


@pytest.mark.parametrize(
    ("batch", "mean", "heads", "dim", "expected"),
    [
        (2048, 34, (12, 12), 64, (True, True)),
        (512, 160, (12, 12), 64, (True, True)),
        (64, 160, (12, 12), 64, (False, False)),
        (1024, 16, (32, 1), 128, (False, True)),
        (256, 64, (32, 8), 128, (False, False)),
        (16, 16, (12, 12), 64, (False, False)),
    ],
    ids=str,
)
def test_the_mean_length_chooses_a_packed_batchs_kernels(batch, mean, heads, dim, expected):
    offsets = torch.empty(batch + 1, dtype=torch.int32, device="meta")
    assert kernels(1, batch * mean, batch * mean, heads, dim, cu_seqlens_q=offsets) == expected


def test_what_they_do_not_serve_stays_on_the_persistent_kernels():
    assert kernels(8192, 16, 16, (8, 8), 64, score_mod=lambda score, *_: 2 * score) == (False, False)


def test_headlong_compile_finds_every_variant():
    layer, between = Layer(4, 2, 8, 8, torch.bfloat16, torch.bfloat16), random.Random(0).randint
    with program.dry_run() as needed, headlong.use_backend("cuda"):
        for _ in range(40):
            q, k, v = (x.expand(64, -1, -1, -1) for x in layer.tokens(between(1, 2 ** between(2, 6)), between(1, 96)))
            attend(q.requires_grad_(), k, v).sum().backward()
        for queries, keys in ((1, 2), (5, 5), (40, 9)):
            q, k, v = (x[0].requires_grad_() for x in layer.tokens(300 * queries, 300 * keys))
            attend(q, k, v, *(torch.arange(301) * length for length in (queries, keys))).sum().backward()
    assert {source.stem for source in needed} >= PACKED_BOTH
    assert needed <= find_sources(layer, ["backward", "short"])[0]


@pytest.mark.compiles
@pytest.mark.parametrize(
    "case",
    [
        Case("time_axis", 16, batch=64, **MHA),
        Case("swin", 49, None, {"bias": (4, 49, 49)}, batch=32, heads=(4, 4), dims=(32, 32), narrow=True),
        Case("packed", [9] * 256, **MHA),
    ],
    ids=lambda case: case.name,
)
def test_no_spill(case):
    arguments = case.build()
    with program.dry_run() as sources, headlong.use_backend("cuda"):
        through_autograd(arguments, upstream(arguments)[0])
    largest = {source.stem: source for source in sorted(sources, key=lambda source: source.threads)}
    own = {stem: compile_cleanly(source) for stem, source in largest.items() if stem.startswith("short")}
    assert own.keys() == BOTH | ({"short_list"} if case.packed else set())
