"""FlashAttention-2's and -3's functions that take no cache."""

import math

import pytest
import torch

from headlong.integrations import flash_attn as fa2
from headlong.integrations import flash_attn_3 as fa3
from headlong.integrations.flash_attn import flash_attn_interface as interface
from tests.integrations.flash_reference import E4M3, Draw, assert_accurate, assert_lse, attend

pytestmark = pytest.mark.only_on("torch-cpu", "cuda-gpu")

QUERIES, KEYS = [7, 0, 20, 3, 9], [12, 4, 20, 0, 5]
MASKS = [{}, {"causal": True}, {"window_size": (3, -1)}, {"window_size": [-1, 2]}]
CAPPED = {"causal": True, "window_size": (4, 9), "softcap": 2.0, "softmax_scale": 0.3}


def check(function, inputs, sequences, empty_lse, **options):
    """`function(**inputs)` gives `(out, lse)`. `sequences` has each one's rows among the flattened queries and keys."""
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    out, lse, *_ = function(**inputs)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    ours = out.detach(), *torch.autograd.grad(out, list(inputs.values()), dout.to(out.device))
    slopes = options.pop("alibi_slopes", None)

    def reference(dtype):
        leaves = {name: tensor.detach().cpu().to(dtype).requires_grad_() for name, tensor in inputs.items()}
        expected = torch.zeros(out.shape, dtype=dtype).flatten(0, -3)
        expected_lse = torch.full((out.shape[-2], len(expected)), -math.inf, dtype=dtype)
        for index, (queries, keys) in enumerate(sequences):
            own = {name: leaf.flatten(0, -3)[queries if name[0] == "q" else keys] for name, leaf in leaves.items()}
            if slopes is not None:
                own["alibi_slopes"] = slopes.cpu().double().expand(len(sequences), -1)[index]
            expected[queries], expected_lse[:, queries] = attend(**own, **options)
        expected = expected.view(out.shape)
        return expected_lse, expected.detach(), *torch.autograd.grad(expected, list(leaves.values()), dout.to(dtype))

    (exact_lse, *exact), (_, *plain) = reference(torch.float64), reference(out.dtype)
    for results in zip(ours, exact, plain, strict=True):
        assert_accurate(*results)
    assert lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3])
    assert_lse(
        lse.detach().movedim(-2, 0).flatten(1), exact_lse, empty_lse, 1e-10 if out.dtype == torch.float64 else 4e-3
    )


def rows(queries, keys, used_queries=None, used_keys=None):
    def spans(lengths, used):
        return [
            slice(sum(lengths[:index]), sum(lengths[:index]) + count) for index, count in enumerate(used or lengths)
        ]

    return list(zip(spans(queries, used_queries), spans(keys, used_keys), strict=True))


def tokens(draw, queries, keys, **others):
    return {"q": draw(*queries, 4, 64), "k": draw(*keys, 2, 64), "v": draw(*keys, 2, 64), **others}


@pytest.mark.parametrize("options", [*MASKS, CAPPED], ids=str)
@pytest.mark.parametrize(("module", "empty_lse"), [(fa2, math.inf), (fa3, -math.inf)], ids=["2", "3"])
def test_dense_and_varlen(backend, module, empty_lse, options):
    draw = Draw(backend)
    for queries, keys in ((9, 14), (14, 9)):
        check(
            lambda **inputs: module.flash_attn_func(**inputs, **options, return_attn_probs=True),
            *(tokens(draw, (2, queries), (2, keys)), rows([queries] * 2, [keys] * 2), empty_lse),
            **options,
        )
    offsets = draw.offsets(QUERIES), draw.offsets(KEYS), 20, 20
    check(
        lambda q, k, v: module.flash_attn_varlen_func(q, k, v, *offsets, **options, return_attn_probs=True),
        *(tokens(draw, [sum(QUERIES)], [sum(KEYS)]), rows(QUERIES, KEYS), empty_lse),
        **options,
    )
    assert backend.runs == ["forward", "backward"] * 3


@pytest.mark.parametrize(("queries", "form"), [(14, "dense"), (14, "transposed"), (4, "transposed"), (0, "packed")])
def test_the_two_passes_apart(backend, queries, form):
    """With 4 queries and 4 heads, only its strides tell a transposed LSE from the other."""
    draw, scoring = Draw(backend), (0.0, 0.3, True, 4, 9, 2.0, None)
    forward, backward = interface._wrapped_flash_attn_forward, interface._wrapped_flash_attn_backward
    inputs, sequences, packing = tokens(draw, (2, queries), (2, 9)), rows([queries] * 2, [9] * 2), ()
    if form == "packed":
        forward, backward = interface._flash_attn_varlen_forward, interface._flash_attn_varlen_backward
        inputs, sequences = tokens(draw, [sum(QUERIES)], [sum(KEYS)]), rows(QUERIES, KEYS)
        packing = draw.offsets(QUERIES), draw.offsets(KEYS), 20, 20

    class Passes(torch.autograd.Function):
        @staticmethod
        def forward(context, *qkv):
            out, lse, _, context.state = forward(*qkv, *packing, *scoring, False)
            context.save_for_backward(*qkv, out, lse.mT if form == "transposed" else lse)
            return out, lse

        @staticmethod
        def backward(context, dout, _):
            gradients = tuple(torch.full_like(tensor, math.nan) for tensor in context.saved_tensors[:3])
            backward(dout, *context.saved_tensors, *gradients, *packing, *scoring, False, context.state)
            return gradients

    check(lambda q, k, v: Passes.apply(q, k, v), inputs, sequences, math.inf, **CAPPED)
    assert backend.runs == ["forward", "backward"]


def test_the_packed_forward_pass_takes_a_range_of_keys():
    q, k, v = torch.zeros(1, 1, 1), torch.zeros(6, 1, 1), torch.arange(6.0).view(6, 1, 1)
    packing = torch.tensor([0, 1]), torch.tensor([0, 6]), 1, 6
    ranges = {"leftpad_k": torch.tensor([2]), "seqused_k": torch.tensor([5])}
    assert interface._flash_attn_varlen_forward(q, k, v, *packing, 0.0, 1.0, True, **ranges)[0].item() == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fa2.flash_attn_func(x, x, x),
        lambda x: fa2.flash_attn_varlen_func(x[0], x[0], x[0], OFFSETS, OFFSETS, 4, 4),
        lambda x: fa2.flash_attn_varlen_func(x[0], x, x, OFFSETS, OFFSETS, 4, 4, block_table=OFFSETS[None, :1]),
        lambda x: fa2.flash_attn_with_kvcache(x, x.clone(), x.clone(), x, x, cache_seqlens=0),
        lambda x: interface._flash_attn_forward(x, x, x, 0.0, 1.0, False, -1, -1, 0.0, None, False)[0],
        lambda x: fa3.flash_attn_func(x, x, x),
        lambda x: fa3.flash_attn_with_kvcache(x[:, :1], x.clone(), x.clone(), x, x, cache_seqlens=0),
    ],
)
def test_autocast_casts_only_what_flash_attention_refuses(function):
    with torch.autocast("cpu", torch.float16):
        out = function(X.bfloat16() * 2**17)  # too large for fp16
        assert function(X).dtype == torch.float16
    assert out.dtype == torch.bfloat16
    assert (out == 2**17).all()


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(backend, shape):
    draw = Draw(backend)
    options = {"alibi_slopes": draw.positive(*shape) / 4, "causal": len(shape) == 1}
    check(
        lambda **inputs: fa2.flash_attn_func(**inputs, **options, return_attn_probs=True),
        *(tokens(draw, (2, 9), (2, 14)), rows([9] * 2, [14] * 2), math.inf),
        **options,
    )


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (-1, 0)}, {"window_size": (3, 0)}], ids=str)
def test_the_lse_under_alibi_is_the_kernels(backend, options):
    draw = Draw(backend)
    options = {**options, "alibi_slopes": draw.positive(5, 4) / 4}
    offsets = draw.offsets(QUERIES), draw.offsets(KEYS), 20, 20
    check(
        lambda q, k, v: fa2.flash_attn_varlen_func(q, k, v, *offsets, **options, return_attn_probs=True),
        *(tokens(draw, [sum(QUERIES)], [sum(KEYS)]), rows(QUERIES, KEYS), math.inf),
        **options,
    )


def test_stacked_inputs_give_what_separate_ones_do(backend):
    draw = Draw(backend)
    qkv, offsets = draw(2, 6, 3, 2, 64).requires_grad_(), draw.offsets([6, 6])
    flat, (q, k, v) = qkv.flatten(0, 1), qkv.unbind(2)
    positional = 0.0, 0.3, True, (4, 9), 2.0, None, True
    # Version 3 is batch-invariant by default, which may choose another kernel, and so round `out` otherwise.
    second, third = (version.flash_attn_func(q, k, v, **CAPPED) for version in (fa2, fa3))
    torch.testing.assert_close(third, second)
    for out, expected in (
        (fa2.flash_attn_qkvpacked_func(qkv, *positional), second),
        (fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *positional), second),
        (fa2.flash_attn_varlen_qkvpacked_func(flat, offsets, 6, *positional), second),
        (fa2.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 6, 6, *positional), second),
        (fa3.flash_attn_qkvpacked_func(qkv, **CAPPED), third),
        (fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), **CAPPED, num_heads_q=2), third),
    ):
        torch.testing.assert_close(out.view_as(expected), expected)
        gradients = [torch.autograd.grad(result.sum(), qkv, retain_graph=True) for result in (out, expected)]
        torch.testing.assert_close(*gradients)
    q, k, v = qkv.flatten(2, 3).split([4, 1, 1], 2)
    torch.testing.assert_close(
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=4), fa3.flash_attn_func(q, k, v)
    )


@pytest.mark.parametrize("chunk", [0, 2, 5, 50])
@pytest.mark.parametrize("options", MASKS[:3], ids=str)
@pytest.mark.parametrize("used", ["", "q", "k", "qk"])
def test_chunks_and_used_lengths(backend, chunk, options, used):
    draw = Draw(backend)
    queries, keys = [5, 0, 11, 3, 0] if "q" in used else None, [9, 4, 7, 0, 2] if "k" in used else None
    sequences, inputs = rows(QUERIES, KEYS, queries, keys), tokens(draw, [sum(QUERIES)], [sum(KEYS)])
    for name, tensor in inputs.items():
        unused = torch.ones(len(tensor), dtype=torch.bool)
        for spans in sequences:
            unused[spans[name != "q"]] = False
        tensor[unused] = math.nan
    lengths = (
        draw.offsets(QUERIES),
        draw.offsets(KEYS),
        20,
        20,
        queries and draw.integers(queries),
        keys and draw.integers(keys),
    )
    options = {**options, "attention_chunk": chunk}
    check(
        lambda q, k, v: fa3.flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True),
        *(inputs, sequences, -math.inf),
        **options,
    )


@pytest.mark.parametrize(("packed_q", "packed_k"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("chunk", "queries"), [(0, None), (0, [2, 6]), (3, None)])
def test_a_side_without_offsets_is_dense(backend, packed_q, packed_k, chunk, queries):
    draw, options = Draw(backend), {"causal": True, "attention_chunk": chunk}
    offsets = draw.offsets([6, 6]) if packed_q else None, draw.offsets([8, 8]) if packed_k else None, 6, 8
    used = queries and draw.integers(queries), draw.integers([8, 5])
    check(
        lambda q, k, v: fa3.flash_attn_varlen_func(q, k, v, *offsets, *used, **options, return_attn_probs=True),
        tokens(draw, [12] if packed_q else [2, 6], [16] if packed_k else [2, 8]),
        *(rows([6, 6], [8, 8], queries, [8, 5]), -math.inf),
        **options,
    )


def test_qv(backend):
    draw = Draw(backend)
    check(
        lambda **inputs: fa3.flash_attn_func(**inputs, causal=True, return_attn_probs=True),
        *(tokens(draw, (2, 5), (2, 9), qv=draw(2, 5, 4, 64)), rows([5] * 2, [9] * 2), -math.inf),
        causal=True,
    )


@pytest.mark.parametrize(("packed", "chunk"), [(False, 0), (True, 0), (False, 16)])
def test_descales(backend, packed, chunk):
    draw = Draw(backend)
    inputs = [draw(2, 40, heads, 64, dtype=E4M3) for heads in (4, 2, 2)]
    descales = {f"{name}_descale": draw.positive(2, 2) for name in "qkv"}
    if packed:
        offsets = draw.offsets([40, 40])
        out = fa3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in inputs), offsets, offsets, 40, 40, **descales)
    else:
        out = fa3.flash_attn_func(*inputs, **descales, attention_chunk=chunk)
    real = [
        (x.cpu().double().unflatten(2, (2, -1)) * descale.cpu()[:, None, :, None, None]).flatten(2, 3)
        for x, descale in zip(inputs, descales.values(), strict=True)
    ]
    exact = torch.stack([attend(*own, attention_chunk=chunk)[0] for own in zip(*real, strict=True)])
    assert out.dtype == torch.bfloat16
    # docs/api.md allows the `cuda` back end 3% before the output is rounded.
    assert (out.cpu().view_as(exact) - exact).norm() / exact.norm() < 2**-8 + (0.03 if out.is_cuda else 0)


@pytest.mark.parametrize("used", [None, [30, 7]])
def test_fp8_tensors_that_need_a_gradient_run_forward(backend, used):
    draw = Draw(backend)
    inputs = [draw(80, heads, 64, dtype=E4M3) for heads in (4, 2, 2)]
    lengths = draw.offsets([40, 40]), draw.offsets([40, 40]), 40, 40, used and draw.integers(used)
    expected = fa3.flash_attn_varlen_func(*inputs, *lengths, return_attn_probs=True)
    results = fa3.flash_attn_varlen_func(*(x.requires_grad_() for x in inputs), *lengths, return_attn_probs=True)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert results[0][47:].any() == (used is None)
    for result in results:
        with pytest.raises(NotImplementedError, match="attention in FP8 has no gradient"):
            result.sum().backward(retain_graph=True)


def test_descales_leave_wider_tensors_alone(backend):
    draw = Draw(backend)
    inputs, descales = tokens(draw, (2, 5), (2, 9)), {f"{name}_descale": draw.positive(2, 2) for name in "qkv"}
    assert fa3.flash_attn_func(**inputs, **descales, num_splits=3, pack_gqa=True, sm_margin=8).equal(
        fa3.flash_attn_func(**inputs, num_splits=3)  # since 1 asks for batch invariance, and so other tiles
    )


def test_combine(backend):
    draw = Draw(backend)
    outs, lses = draw(3, 2, 5, 4, 64, dtype=torch.float32), draw(3, 2, 4, 5, dtype=torch.float32).mT
    lses[1:, 0] = lses[:, 1, 0] = -math.inf
    exact = (lses.double().softmax(0).nan_to_num()[..., None] * outs).sum(0)
    out, lse = fa3.flash_attn_combine(outs, lses)
    torch.testing.assert_close((out, lse), (exact.float(), lses.logsumexp(0)))
    assert fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)[0].equal(out.bfloat16())
    given = torch.empty_like(out, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses, given, torch.float16)[0] is given
    assert given.equal(out.half())


def test_combine_takes_version_2_s_empty_rows():
    q, k, v = torch.randn(3, 1, 6, 2, 8, generator=torch.Generator().manual_seed(0))
    last = fa2.flash_attn_func(q, k[:, 4:], v[:, 4:], causal=True, return_attn_probs=True)
    first = fa2.flash_attn_func(q, k[:, :4], v[:, :4], window_size=(-1, 2), return_attn_probs=True)
    assert last[1][..., :4].isposinf().all()
    out, _ = fa3.flash_attn_combine(torch.stack([first[0], last[0]]), torch.stack([first[1], last[1]]).mT)
    torch.testing.assert_close(out, fa2.flash_attn_func(q, k, v, causal=True))


@pytest.mark.parametrize("function", [fa2.flash_attn_func, lambda *qkv: fa3.flash_attn_func(*qkv, attention_chunk=4)])
def test_a_gradient_with_no_memory(backend, function):
    inputs = [tensor.requires_grad_() for tensor in tokens(Draw(backend), (2, 9), (2, 14)).values()]
    gradients = torch.autograd.grad(function(*inputs).sgn().sum(), inputs)
    assert not any(gradient.any() for gradient in gradients)


def test_dropout_keeps_the_mean_and_follows_the_seed():
    q, v = torch.zeros(1, 64, 2, 8), torch.ones(1, 64, 2, 8)
    outs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outs.append(fa2.flash_attn_func(q, q, v, 0.5))
    assert outs[0].equal(outs[1])
    assert not outs[0].equal(outs[2])
    assert abs(outs[0].mean() - 1) < 0.05
    assert 0.08 < outs[0].std() < 0.17  # 1 / sqrt(64)


@pytest.mark.parametrize("module", [fa2, fa3], ids=["2", "3"])
def test_deterministic_is_passed_on(module, calls):
    x = torch.ones(1, 3, 2, 8)
    module.flash_attn_func(x, x, x, deterministic=True)
    module.flash_attn_func(x, x, x)
    assert [call.deterministic for call in calls] == [True, None]


@pytest.mark.parametrize(("module", "extra"), [(fa2, {"dropout_p": 0.0}), (fa3, {"attention_chunk": 6})], ids="23")
def test_tensors_stand_for_numbers(module, extra):
    x, options = torch.randn(1, 9, 2, 8), CAPPED | extra
    tensors = {name: torch.tensor(value) for name, value in options.items()}
    for window in (tensors["window_size"], tensors["window_size"].unbind()):
        out = module.flash_attn_func(x, x, x, **tensors | {"window_size": window})
        torch.testing.assert_close(out, module.flash_attn_func(x, x, x, **options))


def test_what_return_attn_probs_adds():
    x = torch.ones(1, 3, 2, 8)
    assert [part.shape for part in fa2.flash_attn_func(x, x, x, return_attn_probs=True)] == [x.shape, (1, 2, 3), (0,)]
    assert [part.shape for part in fa3.flash_attn_func(x, x, x, return_attn_probs=True)] == [x.shape, (1, 2, 3)]


def test_an_empty_batch():
    x, offsets, none = torch.ones(0, 2, 8), torch.zeros(1, dtype=torch.int32), torch.zeros(0, dtype=torch.int32)
    assert fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0, none, none, attention_chunk=2).shape == x.shape


X, OFFSETS = torch.ones(1, 4, 2, 8), torch.tensor([0, 4])
FP8, LSE, PLAIN = X.to(E4M3), torch.ones(1, 2, 4), (1.0, False, -1, -1, 0.0, None)
SHIFTED = torch.zeros(X.numel() + 1).unfold(0, X.numel(), 1).view(2, *X.shape)  # by one element
REFUSED = {
    "return_attn_probs": lambda: fa2.flash_attn_func(X, X, X, 0.1, return_attn_probs=True),
    "window_size": lambda: fa2.flash_attn_func(X, X, X, window_size=4),
    "softmax_scale": lambda: fa2.flash_attn_func(X, X, X, softmax_scale="1"),
    "softcap needs": lambda: fa2.flash_attn_func(X, X, X, softcap=torch.ones((), requires_grad=True)),
    "qkv": lambda: fa2.flash_attn_qkvpacked_func(X[:, :, None]),
    "kv": lambda: fa2.flash_attn_varlen_kvpacked_func(X[0], X[0], OFFSETS, OFFSETS, 4, 4),
    "dropout_p": lambda: fa2.flash_attn_varlen_func(X[0], X, X, OFFSETS, OFFSETS, 4, 4, 0.1, block_table=OFFSETS[None]),
    "return_softmax": lambda: interface._flash_attn_forward(X, X, X, 0.0, *PLAIN, True),
    "rng_state": lambda: interface._flash_attn_backward(X, X, X, X, X, LSE, None, None, None, 0.1, *PLAIN, False),
    "cu_seqlens_k": lambda: fa2.flash_attn_varlen_func(X[0], X[0], X[0], OFFSETS, None, 4, 4),
    "cu_seqlens_k has": lambda: interface._flash_attn_varlen_forward(*[X[0]] * 3, OFFSETS, None, 4, 4, 0.0, *PLAIN),
    "dv lies where dk": lambda: interface._flash_attn_backward(*[X] * 5, LSE, None, X[:], X[:], 0.0, *PLAIN, False),
    "dk lies where dq": lambda: fa3._flash_attn_backward(X, X, X, X, X, LSE, dq=X, dk=X),
    "dv lies where dq": lambda: fa3._flash_attn_backward(*[X] * 5, LSE, dq=SHIFTED[0], dv=SHIFTED[1]),
    "dq is expanded,": lambda: fa3._flash_attn_backward(X, X, X, X, X, LSE, dq=torch.ones(8).expand_as(X)),
    "softmax_lse": lambda: fa3._flash_attn_backward(X, X, X, X, X, LSE.mT),
    "out": lambda: fa3._flash_attn_forward(X, X, X, out=X[0]),
    "seqused_q is": lambda: fa3._flash_attn_forward(X, X, X, seqused_q=OFFSETS[1:], kv_batch_idx=OFFSETS[:1]),
    "dk": lambda: interface._flash_attn_backward(X, X, X, X, X, X[..., 0].mT, None, X[0], None, 0.0, *PLAIN, False),
    "num_heads_q": lambda: fa3.flash_attn_qkvpacked_func(X),
    "attention_chunk": lambda: fa3.flash_attn_func(X, X, X, attention_chunk=-1),
    "qv": lambda: fa3.flash_attn_func(FP8, FP8, FP8, qv=FP8),
    "k_descale": lambda: fa3.flash_attn_func(FP8, FP8, FP8, k_descale=torch.ones(2)),
    "seqused_q": lambda: fa3.flash_attn_varlen_func(X[0], X[0], X[0], OFFSETS, OFFSETS, 4, 4, OFFSETS),
    "lse_partial": lambda: fa3.flash_attn_combine(X[None], torch.ones(1, 1, 2, 4)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_by_name(name):
    with pytest.raises((ValueError, TypeError), match=rf"^{name} "):
        REFUSED[name]()


def test_traces_whole(backend, fresh_compiler):
    draw = Draw(backend)

    def layers(q, k, v, offsets, used):
        out, lse, _ = fa2.flash_attn_varlen_func(q, k, v, offsets, offsets, 9, 9, causal=True, return_attn_probs=True)
        return fa3.flash_attn_varlen_func(out, k, v, offsets, offsets, 9, 9, used, used, attention_chunk=4), lse

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = *tokens(draw, [14], [14]).values(), draw.offsets([9, 0, 5]), draw.integers([7, 0, 5])
    with torch.autocast(draw.device, torch.float16):
        torch.testing.assert_close(compiled(*arguments), layers(*arguments))
