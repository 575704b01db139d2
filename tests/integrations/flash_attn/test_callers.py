"""What other packages import after `install()`, called in the forms that they use.

Those are the forms of xformers 0.0.35, Megatron Core 0.21, Transformer Engine 2.21, yunchang 0.6.4 and OpenRLHF 0.11.
"""

import inspect
import math
import sys
import types
from importlib import import_module

import pytest
import torch
from torch._functorch import config as partitioner
from torch.utils.checkpoint import checkpoint

from headlong.integrations import flash_attn as fa2
from headlong.integrations import flash_attn_3 as fa3
from tests.integrations.flash_attn.test_attention import CAPPED, KEYS, QUERIES, check, rows, tokens
from tests.integrations.flash_reference import Draw, assert_accurate, attend, turn

pytestmark = pytest.mark.only_on("torch-cpu", "cuda-gpu")


@pytest.fixture(autouse=True)
def _installed(aliases_undone):
    fa2.install()
    fa3.install()


def extension():
    found = import_module("flash_attn.flash_attn_interface").flash_attn_gpu
    assert found is import_module("flash_attn_2_cuda")  # where Transformer Engine looks
    return found


def joined(forward, backward):
    """A differentiable `(out, lse)` from `forward(q, k, v)`, and `backward(dout, q, k, v, out, lse, last, buffers)`."""

    class Passes(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            out, lse, _, last = forward(q, k, v)
            context.save_for_backward(q, k, v, out, lse, last)
            return out, lse

        @staticmethod
        def backward(context, dout, _):
            saved = context.saved_tensors
            buffers = tuple(torch.full_like(tensor, math.nan) for tensor in saved[:3])
            backward(dout, *saved, buffers)
            return buffers

    return lambda q, k, v: Passes.apply(q, k, v)


def as_xformers(offsets=None, dropout_p=0.0, scoring=(0.3, True, 4, 9, 2.0), slopes=None):
    gpu, (scale, *mask) = extension(), scoring
    if offsets is None:
        return joined(
            lambda *qkv: gpu.fwd(*qkv, None, slopes, dropout_p, scale, *mask, False, None),
            lambda *saved: gpu.bwd(*saved[:6], *saved[7], slopes, dropout_p, scale, *mask, False, None, saved[6]),
        )
    shared = slopes, 20, 20, dropout_p, scale, False, *mask, False, None
    return joined(
        lambda *qkv: gpu.varlen_fwd(*qkv, None, *offsets, None, None, None, *shared),
        lambda *saved: gpu.varlen_bwd(*saved[:6], *saved[7], *offsets, *shared, saved[6]),
    )


@pytest.mark.parametrize("alibi", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_xformers_trains(backend, packed, alibi):
    draw, options, given = Draw(backend), CAPPED, {}
    if alibi:  # whose LSE the backward pass must read as the forward pass wrote it
        options = {"softmax_scale": 0.3, "causal": True, "alibi_slopes": draw.positive(4) / 4}
        given = {"scoring": (0.3, True, -1, -1, 0.0), "slopes": options["alibi_slopes"]}
    if packed:
        function = as_xformers((draw.offsets(QUERIES), draw.offsets(KEYS)), **given)
        check(function, tokens(draw, [sum(QUERIES)], [sum(KEYS)]), rows(QUERIES, KEYS), math.inf, **options)
    else:
        check(as_xformers(**given), tokens(draw, (2, 14), (2, 9)), rows([14] * 2, [9] * 2), math.inf, **options)
    assert backend.runs == ["forward", "backward"]


def assert_one_pattern(function, *batch, device="cpu", dtype=torch.float32):
    """With uniform P and the identity for v, the output is the dropout mask, and dv is its column sums."""
    q, k = (torch.zeros(*batch, 32, 1, 32, device=device, dtype=dtype) for _ in "qk")
    v = torch.eye(32).to(q)[:, None].expand_as(q).clone().requires_grad_()
    out = function(q, k, v)
    out.sum().backward()
    assert 0.4 < (out != 0).float().mean() < 0.6
    torch.testing.assert_close(v.grad[..., 0, 0], out.detach().sum(-3)[..., 0, :], rtol=0, atol=0)
    assert not function(q, k, v).equal(out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_xformers_uses_the_same_dropout_mask_in_both_passes(device):
    scoring, offsets = (1.0, False, -1, -1, 0.0), [torch.tensor([0, 32], dtype=torch.int32, device=device)] * 2
    assert_one_pattern(lambda *qkv: as_xformers(None, 0.5, scoring)(*qkv)[0], 1, device=device, dtype=torch.bfloat16)
    assert_one_pattern(lambda *qkv: as_xformers(offsets, 0.5, scoring)(*qkv)[0], device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("form", ["function", "passes"])
@pytest.mark.parametrize("how", ["checkpoint", "compiled", "compiled checkpoint"])
def test_recomputation_uses_the_same_dropout_mask(fresh_compiler, form, how):
    passes = as_xformers(None, 0.5, (1.0, False, -1, -1, 0.0))

    def layer(q, k, v):
        return 1 * (passes(q, k, v)[0] if form == "passes" else fa2.flash_attn_func(q, k, v, 0.5))

    def checkpointed(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=False)

    function = checkpointed if "checkpoint" in how else layer
    if "compiled" in how:
        function = torch.compile(function, fullgraph=True, backend="aot_eager_decomp_partition")
    with partitioner.patch(activation_memory_budget=0.3):
        assert_one_pattern(function, 1)


def test_a_generator_seeds_the_dropout_mask():
    x, gpu = torch.ones(1, 16, 2, 8), extension()
    outs = [
        gpu.fwd(x, x, x, None, None, 0.5, 1.0, False, -1, -1, 0.0, False, torch.Generator().manual_seed(seed))[0]
        for seed in (0, 0, 1)
    ]
    assert outs[0].equal(outs[1])
    assert not outs[0].equal(outs[2])


def assert_attends(out, q, k, v, sequences):
    for queries, keys in sequences:
        own = q[queries].cpu(), k[keys].cpu(), v[keys].cpu()
        exact, plain = (attend(*(x.to(dtype) for x in own), causal=True)[0] for dtype in (torch.float64, q.dtype))
        assert_accurate(out[queries], exact, plain)


@pytest.mark.parametrize("keys", ["padded", "with gaps", "paged"])
def test_xformers_decodes(backend, keys):
    """Under its masks with gaps, sequences may share keys and lie in any order, and the last offset means nothing."""
    draw = Draw(backend)
    q, k, v = tokens(draw, [5], [48]).values()
    starts = [30, 0, 0] if keys == "with gaps" else [0, 24, 48]
    own = [torch.arange(start, start + used) for start, used in zip(starts, (9, 20), strict=False)]
    pools, table = (k, v), None
    if keys == "paged":
        pools, table = [x.unflatten(0, (-1, 8)).flip(0) for x in pools], draw.integers([[5, 4, 3], [2, 1, 0]])
    given, lengths = torch.empty_like(q), (draw.offsets([1, 4]), draw.integers(starts), draw.integers([9, 20]))
    out, *_ = extension().varlen_fwd(
        q, *pools, given, *lengths, None, table, None, 4, 20, 0.0, 64**-0.5, False, True, -1, -1, 0.0, False, None
    )
    assert out is given
    assert_attends(out, q, k, v, zip((slice(1), slice(1, 5)), own, strict=True))


def test_zero_tensors_gives_the_rows_of_no_sequence_an_empty_lse():
    x, offsets = torch.zeros(4, 1, 8), (torch.tensor([0, 1, 3]), torch.tensor([0, 1, 1]))
    forward = import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_forward
    out, lse, *_ = forward(x, x, x + 1, *offsets, 2, 1, 0.0, 1.0, False, zero_tensors=True)
    assert (out[:, 0, 0].tolist(), lse.tolist()) == ([1, 0, 0, 0], [[0, math.inf, math.inf, -math.inf]])


def test_the_extension_appends_to_a_cache():
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    caches = [torch.nn.functional.pad(x[:, :5], (0, 0, 0, 0, 0, 3)) for x in (k, v)]
    new = k[:, 5:], v[:, 5:], torch.tensor([5])
    out, lse = extension().fwd_kvcache(q[:, 5:], *caches, *new, *[None] * 7, 0.3, True, -1, -1, 0.0, True, 0)
    torch.testing.assert_close((out[0], lse[0]), attend(q[0, 5:], k[0], v[0], softmax_scale=0.3))


def test_megatron_prefills_into_pages(backend):
    """It passes by keyword whichever names of any release the signature has."""
    draw, forward = Draw(backend), import_module("flash_attn_3.flash_attn_interface")._flash_attn_forward
    q, k, v = tokens(draw, [5], [48]).values()
    assert inspect.isfunction(forward)
    keywords = dict.fromkeys(inspect.signature(forward).parameters) | {
        "q": q, "k": k.unflatten(0, (-1, 8)), "v": v.unflatten(0, (-1, 8)), "cu_seqlens_q": draw.offsets([1, 4]),
        "seqused_k": draw.integers([9, 20]), "max_seqlen_q": 4, "max_seqlen_k": 20, "softmax_scale": 64**-0.5,
        "page_table": draw.integers([[0, 1, 2], [3, 4, 5]]), "causal": True, "attention_chunk": 0, "softcap": 0.0,
        "window_size": (-1, -1), "window_size_left": -1, "window_size_right": -1, "rotary_interleaved": True,
        "num_splits": 1, "sm_margin": 0,
    }  # fmt: skip
    out, lse, *_ = forward(**keywords)
    assert lse.shape == (4, 5)
    assert_attends(out, q, k, v, [(slice(1), slice(9)), (slice(1, 5), slice(24, 44))])
    assert backend.runs == ["paged"]


def test_yunchang_trains_with_the_earlier_names(backend):
    interface = import_module("flash_attn_interface")
    function = joined(
        lambda q, k, v: interface._flash_attn_forward(q=q, k=k, v=v, out=None, **CAPPED, num_splits=0),
        lambda *saved: interface._flash_attn_backward(
            *saved[:6], sequed_q=None, sequed_k=None, dq=saved[7][0], dk=saved[7][1], dv=saved[7][2], **CAPPED
        ),
    )
    check(function, tokens(Draw(backend), (2, 14), (2, 9)), rows([14] * 2, [9] * 2), -math.inf, **CAPPED)


@pytest.mark.parametrize("used", ["", "k", "qk"])
@pytest.mark.parametrize("packed", [False, True])
def test_transformer_engine_trains_with_the_later_names(backend, packed, used):
    draw, interface = Draw(backend), import_module("flash_attn_interface")
    queries, keys = ([7, 20], [12, 20]) if packed else ([14, 14], [14, 14])
    used_queries, used_keys = [5, 11] if "q" in used else None, [9, 7] if "k" in used else None
    offsets = (draw.offsets(queries), draw.offsets(keys)) if packed else (None, None)
    lengths = used_queries and draw.integers(used_queries), used_keys and draw.integers(used_keys), 20, 20
    shared = {"softmax_scale": 0.3, "window_size_left": 4, "window_size_right": 9, "softcap": 2.0}
    function = joined(
        lambda *qkv: interface._flash_attn_forward(
            *qkv, *[None] * 4, *offsets, None, *lengths, *[None] * 9, causal=True, **shared
        ),
        lambda *saved: interface._flash_attn_backward(
            *saved[:6], *offsets, *lengths, *saved[7], is_causal=True, deterministic=False, **shared
        ),
    )
    inputs = tokens(draw, [27], [32]) if packed else tokens(draw, (2, 14), (2, 14))
    if used_queries:
        inputs["q"].flatten(0, -3)[5:7] = math.nan
    check(function, inputs, rows(queries, keys, used_queries, used_keys), -math.inf, **CAPPED)


def test_the_rotary_kernel_s_function(backend):
    """Models call it from their own `autograd.Function`: in place, and conjugated in the backward pass."""
    apply_rotary, draw = import_module("flash_attn.ops.triton.rotary").apply_rotary, Draw(backend)
    x, (cos, sin) = draw(12, 2, 64), draw.tables()
    keywords = {"seqlen_offsets": 2, "cu_seqlens": draw.offsets([5, 7]), "max_seqlen": 7, "interleaved": False}
    positions = 2 + torch.cat([torch.arange(5), torch.arange(7)])
    for conjugate in (False, True):
        exact, given = turn(x.cpu().double(), cos, -sin if conjugate else sin, positions, False), x.clone()
        assert apply_rotary(given, cos, sin, **keywords, inplace=True, conjugate=conjugate) is given
        assert_accurate(given, exact, exact.to(x.dtype))


def test_bert_padding_passes_on_einops(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", einops := types.SimpleNamespace(rearrange=object(), repeat=object()))
    from flash_attn.bert_padding import rearrange, repeat

    assert (rearrange, repeat) == (einops.rearrange, einops.repeat)
    assert not hasattr(import_module("flash_attn.bert_padding"), "einsum")
