"""FP8 queries against a cache, and FP8 new tokens."""

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import capture
from tests.fp8_inputs import E4M3, E5M2, assert_same_results, draw_scale, to_fp8
from tests.fp8_oracle import assert_fp8_paged_matches, dequantized
from tests.inputs import indices, poison, randn
from tests.oracle import assert_same_bits, contents
from tests.paged_inputs import PagedCase, check_store, new_pools, with_scales

# Each row is a call, and its queries' format and kind of scale.
# fmt: off
CALLS = [
    (PagedCase("decode", [1, 70, 0, 300], cache_dtype=E4M3, scales="number"), E4M3, "number"),
    (PagedCase("bare", [17, 130], cache_dtype=E4M3), E4M3, None),
    (PagedCase("drafts", [17, 130], 2, {"window": 40, "sinks": (8,)}, cache_dtype=E4M3, scales="head"), E4M3, "signed"),
    (PagedCase("packed", [90, 40, 9, 200], [70, 1, 0, 3], cache_dtype=E5M2, scales="sequence", margins=(2, 3)),
     E5M2, "sequence"),
    (PagedCase("sixteen_bit_cache", [17, 130], 1, {"out_dtype": torch.float32}, page_size=None), E4M3, "head"),
]
# fmt: on


def quantized(values, fp8, kind, batch, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return to_fp8(
        values.float(), fp8, draw_scale(kind, 1 / 4, batch, values.shape[-2], generator, values.device), 1 / 4
    )


def build(case, fp8, kind, device, dtype=torch.bfloat16):
    arguments = case.build(device, dtype)
    return arguments | {"q": quantized(arguments["q"], fp8, kind, len(case.lengths)), "return_lse": True}


@pytest.mark.not_on("cuda")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].name)
def test_fp8_queries(backend, call):
    arguments = build(*call, backend.device, backend.dtype)
    poison(backend.device)
    assert_fp8_paged_matches(headlong.paged_attention(**arguments), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].name)
def test_the_back_end_that_is_chosen_is_right(call):
    arguments = build(*call, "cuda")
    assert headlong.explain(headlong.paged_attention, **arguments).backend != "torch"
    assert_fp8_paged_matches(headlong.paged_attention(**arguments), **arguments)


@pytest.mark.only_on("torch-gpu", "triton-gpu")
def test_a_graph_follows_the_queries_scale(backend):
    arguments = build(*CALLS[2], backend.device, backend.dtype)
    graph, result = capture(lambda: headlong.paged_attention(**arguments))
    arguments["q"].scale.add_(0.1)
    graph.replay()
    assert_fp8_paged_matches(result, **arguments)


@pytest.mark.only_on("torch")
def test_fp8_queries_fill_the_caller_s_output(backend):
    arguments = build(*CALLS[0], backend.device)
    out = torch.empty(arguments["q"].data.shape, dtype=torch.float16, device=backend.device)
    result = headlong.paged_attention(**arguments, out=out)
    assert result[0] is out
    assert_fp8_paged_matches(result, **arguments, out_dtype=torch.float16)


@pytest.mark.parametrize("cache_dtype", [E4M3, torch.float16], ids=str)
def test_a_store_dequantises_its_tokens(backend, cache_dtype):
    pools = new_pools(4, 8, 2, (64, 64), cache_dtype, backend.device)
    caches = with_scales(pools, "number" if cache_dtype is E4M3 else None, 2, None)
    k = quantized(randn(2, 5, 2, 64, device=backend.device), E5M2, "sequence", 2)
    v = randn(2, 5, 2, 64, dtype=torch.bfloat16, device=backend.device, seed=1)
    slots = indices([[3, 4, -1, 6, 7], [31, 8, 9, 20, 0]], backend.device)
    check_store(k.dequantize(), v, *caches, slots, store=lambda _, *others: headlong.store_kv(k, *others))


def test_a_store_with_the_cache_s_own_scales_keeps_the_bits(backend):
    k, v = (headlong.quantize(randn(32, 2, 64, device=backend.device, seed=seed)) for seed in range(2))
    pools = new_pools(4, 8, 2, (64, 64), E4M3, backend.device)
    caches = [headlong.Quantized(pool, tokens.scale) for pool, tokens in zip(pools, (k, v), strict=True)]
    headlong.store_kv(k, v, *caches, torch.arange(32, device=backend.device))
    assert_same_results(tuple(pool.flatten(0, 1) for pool in pools), (k.data, v.data))


@pytest.mark.only_on("torch-cpu", "triton-gpu")
@pytest.mark.parametrize("queries", [2, [3, 0, 1]], ids=["dense", "packed"])
@pytest.mark.parametrize("in_fp8", ["qkv", "kv", "q"])
def test_a_step_is_that_of_the_dequantised_tokens(backend, queries, in_fp8):
    case = PagedCase("step", [17, 5, 70], queries, cache_dtype=E4M3, scales="number")
    arguments, expected_arguments = case.build(backend.device), case.build(backend.device)
    rope = headlong.Rope.build(64, 70, device=backend.device)
    for seed, name in enumerate("qkv"):
        shape = *arguments["seq_lens"].shape[: not case.packed], 4 if case.packed else 2, 8 if name == "q" else 2, 64
        tokens = randn(*shape, dtype=torch.float16, device=backend.device, seed=seed)
        arguments[name] = quantized(tokens, E4M3, "sequence", 3, seed) if name in in_fp8 else tokens
        expected_arguments[name] = dequantized(arguments[name], arguments.get("cu_seqlens_q")).float()
    out_dtype = torch.bfloat16 if "q" in in_fp8 else torch.float16
    expected = headlong.attention_step(**expected_arguments, rope=rope, out_dtype=out_dtype)
    with torch.autocast(backend.device, torch.float16):
        assert_same_bits(headlong.attention_step(**arguments, rope=rope), expected)
    for name in ("k_cache", "v_cache"):
        assert_same_bits(contents(arguments[name]).nan_to_num(), contents(expected_arguments[name]).nan_to_num())


@pytest.mark.only_on("torch-cpu", "triton-gpu")
@pytest.mark.parametrize(("k_dtype", "out_dtype"), [(E5M2, torch.bfloat16), (torch.float16, torch.float16)], ids=str)
def test_norm_and_rope_dequantise_and_round_once(backend, k_dtype, out_dtype):
    q = quantized(randn(2, 5, 4, 64, device=backend.device), E4M3, "sequence", 2)
    k = randn(2, 5, 2, 64, dtype=k_dtype, device=backend.device, seed=1)
    weight = randn(64, device=backend.device)
    options = {"norm": headlong.QKNorm(weight, -weight), "rope": headlong.Rope.build(64, 5, device=backend.device)}
    expected = headlong.qk_norm_rope(q.dequantize(), k.float(), **options)
    assert_same_bits(headlong.qk_norm_rope(q, k, **options), tuple(tensor.to(out_dtype) for tensor in expected))
