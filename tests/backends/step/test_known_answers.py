"""Norm, RoPE and steps whose answers follow by hand, or from other calls."""

import math

import pytest
import torch

import headlong
from tests.backends.paged.test_memory import moved
from tests.inputs import randn, relayout
from tests.oracle import assert_matches, assert_same_bits, bits
from tests.paged_inputs import E4M3
from tests.rotary_oracle import placed_tokens
from tests.step_inputs import RotateCase, StepCase, check_rotate, check_rotate_gradients, check_step


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 32), (True, 1)])
def test_far_positions_under_autocast(backend, interleaved, partner):
    positions = [256, 257, 131071, 1000000]
    x = torch.zeros(4, 1, 64, device=backend.device)
    x[..., 0] = 1
    with torch.autocast(backend.device, backend.dtype):
        fastest = headlong.Rope.build(2, 1000001, device=backend.device)
        tables = (table[positions].repeat(1, 32) for table in (fastest.cos, fastest.sin))
        q, k = headlong.qk_norm_rope(x, x.to(backend.dtype), rope=headlong.Rope(*tables, interleaved))
    assert fastest.cos[positions, 0].tolist() == pytest.approx([-0.0398, 0.8193, -0.8180, 0.9368], abs=5e-5)
    expected = torch.zeros_like(x)
    expected[:, 0, [0, partner]] = torch.tensor([[math.cos(p), math.sin(p)] for p in positions], device=backend.device)
    assert_same_bits((q, k), (expected.to(backend.dtype),) * 2)


def test_a_constant_head_becomes_its_weights_and_an_empty_one_stays_zero(backend):
    x = torch.tensor([-4.0, 0.0], dtype=backend.dtype, device=backend.device)[:, None, None].repeat(1, 2, 64)
    weight = torch.arange(64, dtype=backend.dtype, device=backend.device)
    q, k = headlong.qk_norm_rope(x, x, norm=headlong.QKNorm(weight, -weight, weight_offset=1.0))
    assert_same_bits((q[0, 1], k[0, 1]), (-(1 + weight), -(1 - weight)))
    assert not q[1].any()


@pytest.mark.slow_to_interpret
def test_gradients_from_a_sum_and_repeated_bits(backend):
    arguments = RotateCase("sums", (3, 70)).build(backend.device, backend.dtype)
    assert_same_bits(check_rotate_gradients(arguments), check_rotate_gradients(arguments))
    q, k = (arguments[name].requires_grad_() for name in "qk")
    outs = headlong.qk_norm_rope(**arguments)
    # All strides 0 for q, and no gradient at all for k.
    gradients = torch.autograd.grad(outs[0].sum(), (q, k), retain_graph=True)
    assert_same_bits(gradients, torch.autograd.grad(outs, (q, k), (torch.ones_like(q), torch.zeros_like(k))))


@pytest.mark.slow_to_interpret
def test_a_prompt_then_single_tokens_give_causal_attention_over_the_whole(backend):
    whole = RotateCase("whole", (2, 20), heads=(8, 2)).build(backend.device, backend.dtype)
    v = randn(2, 20, 2, 64, dtype=backend.dtype, device=backend.device)
    cache = headlong.PagedKVCache(
        layers=1, kv_heads=2, head_dim=64, max_sequences=2, max_length=20, dtype=backend.dtype, device=backend.device
    )
    rows, outs = [cache.add(), cache.add()], []
    for new in (slice(0, 15), *(slice(place, place + 1) for place in range(15, 20))):
        cache.grow(rows, new.stop - new.start)
        tokens = whole["q"][:, new], whole["k"][:, new], v[:, new]
        place = cache.k[0], cache.v[0], cache.seq_lens, cache.block_table
        outs.append(headlong.attention_step(*tokens, *place, norm=whole["norm"], rope=whole["rope"]))
    assert_matches(torch.cat(outs, 1), *check_rotate(**whole), v, causal=True)


@pytest.mark.slow_to_interpret
def test_sequences_may_share_the_pages_before_their_new_tokens(backend):
    arguments = StepCase("shared", [33, 40, 50]).build(backend.device, backend.dtype)
    arguments["block_table"][1:, :2] = arguments["block_table"][0, :2]
    check_step(**arguments)


@pytest.mark.parametrize("layout", ["contiguous", "padded", "q", "around_v"])
@pytest.mark.slow_to_interpret
def test_out_receives_the_result(backend, layout):
    arguments = StepCase("out", [37, 0, 150], 2).build(backend.device, backend.dtype)
    expected = check_step(**arguments)
    for _ in range(2):  # the second call may come from the launch cache
        own = {"q": arguments["q"].clone()}
        out = torch.full_like(expected[0], math.nan)
        if layout == "around_v":
            own["v"] = out[:, :, :2].copy_(arguments["v"])
        else:
            out = own["q"] if layout == "q" else relayout(out, layout)
        watched = out, arguments["k_cache"], arguments["v_cache"]
        versions = [tensor._version for tensor in watched]
        result = headlong.attention_step(**arguments | own, out=out, return_lse=True)
        assert result[0] is out
        assert all(tensor._version > version for tensor, version in zip(watched, versions, strict=True))
        assert_same_bits(result, expected)


@pytest.mark.parametrize(("queries", "format"), [(1, None), (2, E4M3), (70, None)], ids=["decode", "fp8", "chunk"])
@pytest.mark.slow_to_interpret
def test_batch_mates_change_no_bit(backend, queries, format):
    lengths = [(977 * index) % 300 for index in range(64 if backend.device == "cuda" else 3)]
    lengths[1] = 5000 if backend.device == "cuda" else 600
    options = {"batch_invariant": True, "out_dtype": torch.float32, "return_lse": True}
    crowd = StepCase("mates", lengths, queries, options, heads=(4, 1), cache_dtype=format).build(
        backend.device, backend.dtype
    )
    alone = moved(crowd | {name: crowd[name][1:2] for name in ("q", "k", "v", "seq_lens", "block_table")}, 100, 700)
    out, lse = headlong.attention_step(**crowd)
    assert_same_bits((out[1:2], lse[1:2]), check_step(**alone))
    theirs, own = placed_tokens(**crowd), placed_tokens(**alone)
    keys = bits(crowd["k_cache"])[theirs.page, theirs.offset][theirs.sequence == 1]
    assert torch.equal(keys, bits(alone["k_cache"])[own.page, own.offset])


def test_autocast_casts_the_new_tokens_and_never_a_cache(backend):
    arguments = StepCase("autocast", [5, 17], cache_dtype=E4M3).build(backend.device, backend.dtype)
    with torch.autocast(backend.device, backend.dtype):
        result = headlong.attention_step(**arguments | {name: arguments[name].float() for name in "qk"})
    assert_same_bits(result, check_step(**arguments, return_lse=False))


@pytest.mark.slow_to_interpret
def test_autocast_gives_gradients_in_each_input_s_dtype(backend):
    arguments = RotateCase("autocast").build(backend.device, backend.dtype)
    inputs = arguments["q"].float(), arguments["k"].clone()
    with torch.autocast(backend.device, backend.dtype):
        outs = headlong.qk_norm_rope(**arguments | {"q": inputs[0].requires_grad_(), "k": inputs[1].requires_grad_()})
        gradients = torch.autograd.grad(outs, inputs, outs)
    assert_same_bits(outs, check_rotate(**arguments))
    assert [gradient.dtype for gradient in gradients] == [torch.float32, backend.dtype]


def test_explain_names_the_back_end_and_the_copies(backend):
    arguments = StepCase("explained", [5, 17]).build(backend.device, backend.dtype)
    rotation = {name: arguments[name] for name in ("q", "k", "norm", "rope")}
    with torch.autocast(backend.device, backend.dtype):
        explanations = [
            headlong.explain(headlong.attention_step, **arguments | {"k": arguments["k"].float()}, out=arguments["q"]),
            headlong.explain(headlong.qk_norm_rope, **rotation | {"k": arguments["k"].float()}),
        ]
    assert all(one.backend == backend.name and "copies: k, cast by autocast" in str(one) for one in explanations)
    assert "out, through a temporary" in str(explanations[0])
    backend.must_run = False
    assert not backend.runs


@pytest.mark.only_on("cuda")
def test_a_repeated_call_is_not_described_again_and_reads_its_own_tensors(backend, monkeypatch):
    for name in ("first", "second"):
        check_step(**StepCase(name, [37, 150], 2, positions="sequence").build(backend.device, backend.dtype))
        check_rotate(**RotateCase(name, positions="column").build(backend.device, backend.dtype))
        monkeypatch.setattr("headlong._ops.step.describe_step", None)
        monkeypatch.setattr("headlong._ops.norm_rope.describe_rotate", None)
    assert backend.runs == ["step", "rotate"] * 2
