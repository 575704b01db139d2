"""FP8 keys and values that are widened ahead of the forward kernel: when, and what that does to the bits."""

import pytest
import torch

import headlong
from headlong._backends.cuda.jit.program import dry_run
from headlong._backends.cuda.sm90 import wide_kv
from headlong._ops import launch_cache
from tests.backends.cuda.launches import launched
from tests.backends.forward.test_graphs import capture
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_inputs import E4M3, PagedCase, check_paged
from tests.step_inputs import StepCase, check_step


def paged(name, lengths, queries, options=None, kind=PagedCase, **fields):
    return kind(
        name, lengths, queries, options or {}, **{"heads": (32, 2), "cache_dtype": E4M3, "large": True} | fields
    )


CASES = [
    paged("static", [3000, 700], 100, dims=(128, 128), scales="sequence"),
    paged("dynamic_invariant", [3000, 700], 100, {"batch_invariant": True}, scales="dynamic", spread=30),
    paged("dynamic_fp16", [3000], 70, scales="dynamic", dtype=torch.float16, page_size=1),
    paged("window", [3000, 2000], 300, {"window": 900, "key_start": [0, 1500]}, page_size=3, indices="int64"),
    paged("unequal_dims", [2500], 64, dims=(48, 256), cache_dtype=torch.float8_e5m2, page_size=None),
    paged("tree", [2500, 300], 64, tree="deep"),
    paged("mixed", [900, 2000, 0, 700, 1500, 30], [1, 64, 0, 63, 200, 90], margins=(3, 5)),
    paged("many_sequences", [20] * 600 + [150] * 40, [1] * 600 + [64] * 40),
    paged("batch_invariant", [3000, 700], 100, {"batch_invariant": True}),
]


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_bits_do_not_depend_on_the_room(backend, case, monkeypatch):
    arguments, results = case.build("cuda") | {"return_lse": True}, []
    for rows in (10**5, 1234, 1, 0):
        monkeypatch.setattr(wide_kv, "MAX_BYTES", rows * 2 * case.heads[1] * sum(case.dims))
        launch_cache.clear()
        results.append(headlong.paged_attention(**arguments) if results else check_paged(**arguments))
        assert_same_bits(results[-1], results[0])
        assert ("headlong_widen_kv" in launched(lambda: headlong.paged_attention(**arguments))) == (rows > 0)


@pytest.mark.only_on("cuda")
def test_a_ctas_first_tma_load_is_always_waited_for(backend):
    """The gathering lanes' arrivals could overtake its `expect_tx`, in about one such call in 30 on a shared GPU."""
    arguments = paged("short", [150] * 40, 64).build("cuda")
    expected = check_paged(**arguments)[0]
    wrong = sum((headlong.paged_attention(**arguments) != expected).any() for _ in range(2000))
    assert wrong == 0


FOLDED = [
    paged("plain", [3000, 700], 100, dims=(128, 128), scales="dynamic", spread=30),
    paged("sharp_scores", [3000, 700], 100, {"scale": 4.0}, scales="dynamic"),
    paged("window", [3000, 2000], 300, {"window": 900, "sinks": (32,)}, scales="dynamic", page_size=3),
    paged("softcap", [3000], 70, {"softcap": 3.0}, scales="dynamic", cache_dtype=torch.float8_e5m2),
    paged("alibi", [3000], 70, {"alibi_slopes": (32,), "scale": -0.2}, scales="dynamic", dims=(256, 256)),
    paged("tree", [2500, 300], 64, tree="deep", scales="dynamic"),
    paged("segments", [70000], 64, scales="dynamic"),
]


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("case", FOLDED, ids=lambda case: case.name)
def test_folded_scales_leave_the_scores_exact(backend, case, monkeypatch):
    """Keys that were rounded to bf16 would move the LSE a hundred times as far."""
    arguments, results = case.build("cuda"), []
    for cache in (arguments["k_cache"], arguments["v_cache"]):
        cache.scale[:, 1::5] *= -1
        cache.scale[::3, 2] *= 0
    for rows in (0, 1234, 10**5):
        monkeypatch.setattr(wide_kv, "MAX_BYTES", rows * 2 * case.heads[1] * sum(case.dims))
        launch_cache.clear()
        results.append(check_paged(**arguments, out_dtype=torch.float32))
        torch.testing.assert_close(results[-1][1], results[0][1], rtol=1e-5, atol=2e-5)
    assert not torch.equal(results[-1][0], results[0][0])  # the values were rounded, so they were folded


@pytest.mark.only_on("cuda")
def test_the_forward_kernel_reads_the_rows_that_found_room(backend, monkeypatch):
    """The values are widened from another cache, so the output shows where each came from."""
    arguments = paged("marked", [1000, 1000], 64).build("cuda")
    zeros = torch.zeros_like(arguments["v_cache"])

    def add(program, call, fields, room, original=wide_kv.add):
        cache = fields["cache"] | {"values": fields["cache"]["values"] | {"data": zeros}}
        original(program, call, fields | {"cache": cache}, room)

    monkeypatch.setattr(wide_kv, "add", add)
    monkeypatch.setattr(wide_kv, "MAX_BYTES", 1000 * 2 * 2 * (zeros.shape[-1] + arguments["q"].shape[-1]))
    out = headlong.paged_attention(**arguments)
    assert not out[0].any()
    assert out[1].any(-1).all()


@pytest.mark.only_on("cuda")
def test_a_step_widens_its_new_tokens_too(backend):
    arguments = paged("step", [900, 300, 70], [1, 200, 70], kind=StepCase, scales="dynamic").build("cuda")
    check_step(**arguments)
    assert "headlong_widen_kv" in launched(lambda: headlong.attention_step(**arguments))


@pytest.mark.only_on("cuda")
@pytest.mark.usefixtures("unchecked")
def test_a_graph_follows_the_lengths_and_a_bad_page(backend):
    arguments = paged("graph", [3000, 3000], 80).build("cuda") | {"return_lse": True}
    graph, result = capture(lambda: headlong.paged_attention(**arguments))
    for lengths in ([3000, 90], [0, 2999], [1000, 1001]):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_paged_matches(result, **arguments)
    right = result[0].clone()
    arguments["block_table"][0, 7] = 2**30
    graph.replay()
    assert result[0][0].isnan().all()
    assert_same_bits(result[0][1], right[1])


@pytest.mark.parametrize(
    ("queries", "dtype", "options", "widens"),
    [
        (256, E4M3, {}, True),
        (255, E4M3, {}, False),
        (256, torch.bfloat16, {}, False),
        (256, E4M3, {"window": 128}, False),
    ],
    ids=str,
)
def test_the_calls_that_widen(queries, dtype, options, widens):
    q, cache = torch.empty(1, queries, 8, 64, dtype=torch.bfloat16), torch.empty(1, 4096, 2, 64, dtype=dtype)
    with dry_run() as sources, headlong.use_backend("cuda"):
        headlong.paged_attention(q, cache, cache, torch.tensor([4096]), **options)
    assert ("widen_kv" in {source.stem for source in sources}) == widens


@pytest.mark.parametrize(("bound", "widens"), [(16, False), (128, False), (300, True), (None, True)])
def test_a_packed_batch_widens_unless_its_bound_is_low(bound, widens):
    q, cache = torch.empty(512, 8, 64, dtype=torch.bfloat16), torch.empty(32, 256, 2, 64, dtype=E4M3)
    options = {"cu_seqlens_q": 16 * torch.arange(33), "max_seqlen_q": bound}
    with dry_run() as sources, headlong.use_backend("cuda"):
        headlong.paged_attention(q, cache, cache, torch.full((32,), 256), **options)
    assert ("widen_kv" in {source.stem for source in sources}) == widens
