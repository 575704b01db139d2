"""A repeated call skips the checks and the planning, and must still be the call that it is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import headlong
from headlong._ops import launch_cache
from tests.inputs import check, indices, randn, relayout
from tests.oracle import assert_gradients_match, assert_matches

pytestmark = pytest.mark.only_on("cuda")


def draw(seed, length=70):
    return randn(2, length, 2, 64, dtype=torch.bfloat16, device="cuda", seed=seed)


def test_a_repeat_is_not_described_again_and_reads_its_own_tensors(backend, monkeypatch):
    check(draw(0), draw(1), draw(2), causal=True, key_end=indices([70, 9], "cuda"))
    monkeypatch.setattr("headlong._ops.attention.describe_attention", None)
    check(draw(3), draw(4), draw(5), causal=True, key_end=indices([33, 70], "cuda"))
    assert backend.runs == ["forward"] * 2


def test_arguments_that_were_one_tensor_may_part(backend):
    x, y = draw(0), draw(1)
    for tensors in ((x, x, x), (y, y, y), (x, y, y), (x, x, y), (y, x, y), (x, x, x)):
        check(*tensors)


def test_each_part_of_the_signature_counts(backend):
    q, k, v = draw(0), draw(1), draw(2)
    for _ in range(2):
        for options in ({}, {"causal": True}, {"scale": 0.5}, {"window": 5}, {"window": (5, 1)}, {"window": (1, 5)}):
            check(q, k, v, **options)
        for layout in ("transposed", "unaligned", "padded"):
            check(q, relayout(k, layout), v)
        check(q, k[:, :69], v[:, :69])
        check(*(tensor.view(torch.float16) for tensor in (q, k, v)))
        assert_matches(headlong.attention(q, k, v), q, k, v)
        assert_matches(headlong.attention(q, k, torch._neg_view(v)), q, k, -v)
        with torch.autocast("cuda", torch.float16):
            assert headlong.attention(q, k, v).dtype == torch.float16


def test_a_repeat_is_refused_what_the_first_call_would_be(backend, monkeypatch):
    q, end = draw(0), indices([70, 71], "cuda")
    monkeypatch.delenv("HEADLONG_CHECK", raising=False)
    for _ in range(3):  # by which the layouts have a guard
        headlong.attention(q, q, q, causal=True, key_end=end)
    with pytest.raises(TypeError, match="causal has type int"):
        headlong.attention(q, q, q, causal=1, key_end=end)
    with pytest.raises(ValueError, match="key_end is on cpu"):
        headlong.attention(q, q, q, causal=True, key_end=end.cpu())
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    with pytest.raises(ValueError, match=r"key_end\[1\] is 71"):
        headlong.attention(q, q, q, causal=True, key_end=end)


def test_autograd_sees_a_repeat(backend):
    q = draw(0).requires_grad_()
    with torch.no_grad():
        headlong.attention(q, q, q)
    assert headlong.attention(q, q, q).grad_fn is not None


def gradients_of(dout, *inputs, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(headlong.attention(*leaves, **options), leaves, dout)


def test_each_part_of_a_backward_pass_s_signature_counts(backend):
    for seed in (0, 4):
        dout, q, k, v = (draw(seed + number) for number in range(4))
        calls = [((dout, q, k, v), options) for options in ({}, {"causal": True}, {"scale": 0.5}, {"window": 5})]
        for layout in ("transposed", "unaligned", "padded"):
            calls += [((relayout(dout, layout), q, k, v), {}), ((dout, q, relayout(k, layout), v), {})]
        calls += [
            ((dout[:, :1].expand_as(dout), q, k, v), {}),
            ((dout, q, k, k), {}),
            ((dout, q, k[:, 1:], v[:, 1:]), {}),
        ]
        for tensors, options in calls:
            assert_gradients_match(gradients_of(*tensors, **options), *tensors, **options)


@pytest.mark.parametrize("name", ["dropout_p", "sinks", "key_end", "out_dtype"])
def test_recorded_repeats_give_the_bits_of_a_call_that_is_planned(backend, name):
    def results(seed):
        torch.manual_seed(seed)
        values = 0.5, randn(2, device="cuda", seed=seed), indices([70, 9 + seed], "cuda"), torch.float32
        options = {name: dict(zip(("dropout_p", "sinks", "key_end", "out_dtype"), values, strict=True))[name]}
        leaves = [draw(3 * seed + number).requires_grad_() for number in range(3)]
        out = headlong.attention(*leaves, **options, deterministic=True)
        return out, *torch.autograd.grad(out, leaves, out.detach().clone())

    for seed, repeated in enumerate([results(seed) for seed in range(4)]):
        launch_cache.clear()
        torch.testing.assert_close(repeated, results(seed), rtol=0, atol=0)


def test_threads_repeat_both_passes_on_their_own_streams(backend):
    layers = [[draw(4 * layer + number, 300) for number in range(4)] for layer in range(4)]
    expected = [gradients_of(*tensors, deterministic=True) for tensors in layers]
    torch.cuda.synchronize()

    def train(first):
        order = [(first + step) % len(layers) for step in range(40)]
        with torch.cuda.stream(torch.cuda.Stream()), headlong.use_backend("cuda"):
            found = [gradients_of(*layers[layer], deterministic=True) for layer in order]
            torch.testing.assert_close(found, [expected[layer] for layer in order], rtol=0, atol=0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))


def test_a_repeat_s_memory_is_that_of_the_current_stream_and_pool(backend):
    """PyTorch's allocator could otherwise hand it out again while the kernel runs."""
    q, stream, pool = draw(0), torch.cuda.Stream(), torch.cuda.MemPool()
    headlong.attention(q, q, q)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        out = headlong.attention(q, q, q)
    stream.synchronize()
    (segment,) = (each for each in pool.snapshot() if 0 <= out.data_ptr() - each["address"] < each["total_size"])
    assert segment["stream"] == stream.cuda_stream
