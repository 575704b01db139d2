"""Headlong under PyTorch's flash attention operators. They have no kernels on the CPU, where ours stand in too."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as partitioner
from torch.nn import attention as pytorch
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from headlong.integrations.sdpa import register
from headlong.integrations.sdpa._operators import _KERNELS, Override
from tests.inputs import indices, randn
from tests.oracle import assert_gradients_match, assert_matches, assert_paged_matches

aten = torch.ops.aten
pytestmark = [pytest.mark.only_on("cuda-gpu", "torch-cpu"), pytest.mark.filterwarnings("ignore:Warning only once")]
has_pages = pytest.mark.skipif(
    not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch's operators take no pages and no output"
)


def activate():
    register()
    pytorch.activate_flash_attention_impl("headlong")


@pytest.fixture
def active(one_thread):
    """As the docs tell users to do it, and on the CPU as well."""
    cudnn, on_cpu = torch.backends.cuda.cudnn_sdp_enabled(), Override("CPU")
    activate()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    pytorch.restore_flash_attention_impl()
    on_cpu.remove()


def tensors(device, *shapes):
    return [
        randn(*shape, dtype=torch.bfloat16, device=device, seed=seed).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def check(function, q, k, v, *offsets, **options):
    """`function` takes and gives Headlong's layout, and must mean `options`."""
    out = function(q, k, v)
    dout = randn(*out.shape, dtype=out.dtype, device=out.device, seed=9)
    gradients = torch.autograd.grad(out, (q, k, v), dout)
    assert_matches(out.detach(), q, k, v, *offsets, **options)
    assert_gradients_match(gradients, dout, q, k, v, *offsets, **options)


def transposed(function, **keywords):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv), **keywords).transpose(1, 2)


def flash(q, k, v, **keywords):
    return aten._scaled_dot_product_flash_attention(q, k, v, **keywords)[0]


def flash_forward(q, k, v, offsets=(None, None), dropout_p=0.0, is_causal=False, **keywords):
    lengths = q.shape[-3], k.shape[-3]
    return aten._flash_attention_forward(q, k, v, *offsets, *lengths, dropout_p, is_causal, False, **keywords)


LAYOUTS = {
    "tokens-first": lambda x: x,
    "heads-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "length-first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "fused": lambda x: torch.stack([x, x], 2)[:, :, 1],
    "fused-heads-first": lambda x: torch.cat([x, x], 3).transpose(1, 2).contiguous().transpose(1, 2)[..., :64],
    "one-sequence-for-all": lambda x: x[:1].expand_as(x),
}


def test_activating_and_restoring_change_the_dispatcher():
    def overridden():
        names = [name for name in _KERNELS if hasattr(aten, name)]
        rows = [row for name in names for row in torch._C._dispatch_dump(f"aten::{name}").splitlines()]
        return sum(row.startswith("CUDA:") and ".cpp" not in row for row in rows), len(names)

    register()
    assert "headlong" in pytorch.list_flash_attention_impls()
    assert overridden()[0] == 0
    for _ in range(2):
        activate()
        activate()
        assert pytorch.current_flash_attention_impl() == "headlong"
        count, expected = overridden()
        assert count == expected >= 4
        pytorch.restore_flash_attention_impl()
        assert overridden()[0] == 0


@pytest.mark.parametrize("name", ["_flash_attention_forward", "_flash_attention_backward"])
def test_the_kernels_take_every_argument_of_the_schemas(name):
    names = [argument.name for argument in getattr(aten, name).default._schema.arguments]
    assert list(inspect.signature(_KERNELS[name]).parameters)[: len(names)] == names


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_dense_results_and_their_strides(active, backend, layout, kv_heads):
    q, k, v = map(LAYOUTS[layout], tensors(backend.device, (2, 40, 4, 64), *[(2, 70, kv_heads, 64)] * 2))
    check(transposed(flash, is_causal=True, scale=0.2), q, k, v, causal=True, scale=0.2)
    assert backend.runs == ["forward", "backward"]

    def heads_first(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, *saved, seed, offset, debug = aten._scaled_dot_product_flash_attention(q, k, v)
        backward = aten._scaled_dot_product_flash_attention_backward
        return out, *saved, seed, offset, debug, *backward(out, q, k, v, out, *saved, 0.0, False, seed, offset)

    def tokens_first(q, k, v):
        out, lse, *state, debug = flash_forward(q, k, v)
        gradients = aten._flash_attention_backward(out, q, k, v, out, lse, None, None, 40, 70, 0.0, False, *state)
        return out, lse, *state, debug, *gradients

    def metadata(results):
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    metas = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (q, k, v)]
    with torch.no_grad():
        for both_passes in (heads_first, tokens_first):
            assert metadata(both_passes(q, k, v)) == metadata(both_passes(*metas))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("sides", "window"), [((9, 3), (9, 3)), ((9, -1), (9, None)), ((None, 0), (None, 0))])
def test_windows(active, backend, packed, sides, window):
    batch = () if packed else (2,)
    q, k, v = tensors(backend.device, (*batch, 40, 4, 64), *[(*batch, 70, 2, 64)] * 2)
    offsets = [indices(x, backend.device) if packed else None for x in ([0, 25, 40], [0, 10, 70])]
    keywords = {"window_size_left": sides[0], "window_size_right": sides[1]}
    check(lambda *qkv: flash_forward(*qkv, offsets, **keywords)[0], q, k, v, *offsets, window=window)
    out, lse, *_ = flash_forward(q, k, v, offsets, **keywords)
    assert not lse.isneginf().any()
    assert_matches((out, lse.masked_fill(lse == math.inf, -math.inf)), q, k, v, *offsets, window=window)


def test_a_row_that_sees_no_key_has_pytorchs_lse(active, backend):
    q, k, v = tensors(backend.device, (2, 70, 4, 64), *[(2, 40, 2, 64)] * 2)
    check(lambda *qkv: flash_forward(*qkv, is_causal=True)[0], q, k, v, causal=True)
    lse = flash_forward(q, k, v, is_causal=True)[1]
    assert lse[..., :30].isposinf().all()
    assert lse[..., 30:].isfinite().all()


def test_a_gradient_with_no_memory(active, backend):
    backend.must_run = False  # PyTorch may tell that the gradients are zero
    inputs = tensors(backend.device, *[(2, 2, 40, 64)] * 3)
    assert not any(gradient.any() for gradient in torch.autograd.grad(flash(*inputs).sgn().sum(), inputs))


@pytest.mark.parametrize("dropout_p", [0.0, 1e-12], ids=["plain", "dropout_too_rare_to_show"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lse_s_gradient_counts(backend, layout, dropout_p):
    """The kernels are called directly, since only a recent PyTorch passes it."""
    q, k, v = (LAYOUTS[layout](x).detach() for x in tensors(backend.device, *[(2, 40, 4, 64)] * 3))
    shared = None, None, 40, 40, dropout_p, True
    out, lse, *state, _ = _KERNELS["_flash_attention_forward"](q, k, v, *shared, False)
    dout, dlse = (randn(*x.shape, dtype=x.dtype, device=x.device, seed=9) for x in (out, lse))
    gradients = _KERNELS["_flash_attention_backward"](dout, q, k, v, out, lse, *shared, *state, grad_logsumexp=dlse)
    assert_gradients_match(gradients, dout, q, k, v, causal=True, dlse=dlse)


def test_pytorchs_varlen_attn(active, backend):
    offsets = indices([0, 25, 70], backend.device)

    def attend(q, k, v):
        return varlen.varlen_attn(q, k, v, offsets, offsets, 45, 45, window_size=(9, 0))

    check(attend, *tensors(backend.device, *[(70, 2, 64)] * 3), offsets, window=(9, 0))
    assert backend.runs == ["forward", "backward"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_passes_use_the_same_dropout_mask(active, device):
    q, k, v = map(LAYOUTS["heads-first"], tensors(device, *[(2, 64, 2, 64)] * 3))
    identity = torch.eye(64).to(v)[:, None].expand_as(v).contiguous().requires_grad_()
    attend = transposed(flash, dropout_p=0.25)

    def seeded(q, k, v):
        torch.manual_seed(1)
        return attend(q, k, v)

    keep = seeded(q, k, identity) != 0
    assert 0.73 < keep.double().mean() < 0.77
    assert not torch.equal(attend(q, k, identity) != 0, keep)
    check(seeded, q, k, v, dropout_p=0.25, keep=keep.transpose(1, 2))


def test_dropout_over_packed_sequences(active):
    q, k, v = tensors("cpu", *[(32, 2, 16)] * 3)
    offsets = [indices([0, 16, 32])] * 2

    def seeded(q, k, v):
        torch.manual_seed(1)
        return flash_forward(q, k, v, offsets, 0.25)[0]

    keep = seeded(q, k, torch.eye(16).to(v).repeat(2, 1)[:, None].expand_as(v)) != 0
    check(seeded, q, k, v, *offsets, dropout_p=0.25, keep=keep.view(2, 16, 2, 16).transpose(1, 2))


def test_recomputation_uses_the_same_dropout_mask_or_is_refused(active, fresh_compiler):
    q, v = torch.zeros(1, 1, 32, 32), torch.eye(32)[None, None].clone().requires_grad_()

    def attend(q, v):
        return 1 * flash(q, q, v, dropout_p=0.5)

    out = checkpoint(attend, q, v, use_reentrant=False)
    assert torch.autograd.grad(out.sum(), v)[0][..., 0].equal(out.sum(2))
    with partitioner.patch(activation_memory_budget=0.0):
        out = torch.compile(attend, backend="aot_eager_decomp_partition")(q, v)
        with pytest.raises(ValueError, match="recomputed under an activation_memory_budget of 0"):
            out.sum().backward()


def test_arguments_for_inference(active):
    q, k, v = tensors("cpu", (9, 4, 16), *[(30, 2, 16)] * 2)
    offsets, used, slopes = (indices([0, 2, 9]), indices([0, 10, 30])), indices([4, 11]), randn(4).abs()
    with torch.no_grad():
        result = flash_forward(q, k, v, offsets, is_causal=True, seqused_k=used, alibi_slopes=slopes)
    assert_matches(result[:2], q, k, v, *offsets, causal=True, key_end=used, alibi_slopes=slopes)
    for name, value in (("seqused_k", used), ("alibi_slopes", slopes)):
        with pytest.raises(ValueError, match=f"{name} is given, and this operator has no gradients"):
            flash_forward(q, k, v, offsets, **{name: value})
    with pytest.raises(ValueError, match="return_debug_mask is True"):
        flash(q[None], q[None], q[None], return_debug_mask=True)


@torch.no_grad()
def test_ranges_of_keys_in_any_order(active, backend):
    q, k, v = tensors(backend.device, (9, 4, 64), *[(30, 2, 64)] * 2)
    rows, starts, used = (indices(x, backend.device) for x in ([0, 2, 9], [10, 0, 0], [15, 20]))
    out = flash_forward(q, k, v, (rows, starts), is_causal=True, seqused_k=used)[0]
    for queries, keys in ((slice(2), slice(10, 25)), (slice(2, 9), slice(20))):
        assert_matches(out[None, queries], q[None, queries], k[None, keys], v[None, keys], causal=True)


def test_offsets_are_not_assumed(active):
    q, offsets = torch.ones(4, 2, 16), indices([0, 1, 4])
    for given in ((offsets, None), (None, offsets)):
        with pytest.raises(ValueError, match="one of cum_seq_q and cum_seq_k is None"):
            flash_forward(q, q, q, given)


@has_pages
@torch.no_grad()
def test_pages_and_a_given_output(active):
    q, k, v = tensors("cpu", (9, 4, 16), *[(5, 8, 2, 16)] * 2)
    rows, used, table = indices([0, 2, 9]), indices([4, 11]), indices([[3, 0], [4, 1]])
    keywords = {"seqused_k": used, "block_table": table, "enable_gqa": True, "num_splits": 1}
    out = varlen.varlen_attn(q, k, v, rows, None, 7, 11, **keywords)
    assert_paged_matches(out, q, k, v, used, table, cu_seqlens_q=rows, causal=False)
    given = torch.empty_like(q)
    varlen.varlen_attn_out(given, q, k, v, rows, None, 7, 11, **keywords)
    assert torch.equal(given, out)
    with pytest.raises(ValueError, match=r"out is torch\.float32"):
        varlen.varlen_attn_out(given.float(), q, k, v, rows, None, 7, 11, **keywords)


def test_autocast_leaves_the_operators_alone(active):
    with torch.autocast("cpu", torch.float16):
        check(transposed(flash), *tensors("cpu", *[(1, 5, 2, 16)] * 3))


def test_compiled_operators(active, fresh_compiler):
    attend = torch.compile(transposed(flash, is_causal=True), backend="aot_eager", fullgraph=True)
    check(attend, *map(LAYOUTS["heads-first"], tensors("cpu", *[(2, 9, 2, 16)] * 3)), causal=True)


@pytest.mark.only_on("cuda-gpu")
class TestPyTorchsOwnCalls:
    """PyTorch reaches the operators by itself only on a GPU."""

    @pytest.mark.parametrize(
        ("layout", "kv_heads", "compiled"),
        [("heads-first", 4, False), ("tokens-first", 2, False), ("heads-first", 2, True)],
    )
    def test_sdpa(self, active, backend, fresh_compiler, layout, kv_heads, compiled):
        q, k, v = map(LAYOUTS[layout], tensors("cuda", (2, 300, 4, 64), *[(2, 300, kv_heads, 64)] * 2))
        attend = transposed(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        check(torch.compile(attend, fullgraph=True) if compiled else attend, q, k, v, causal=True)
        assert backend.runs == ["forward", "backward"]

    def test_a_lower_right_bias(self, active, backend):
        attend = transposed(F.scaled_dot_product_attention, attn_mask=causal_lower_right(100, 300))
        check(attend, *tensors("cuda", (2, 100, 4, 64), *[(2, 300, 4, 64)] * 2), causal=True)
        assert backend.runs == ["forward", "backward"]

    def test_jagged_tensors(self, active, backend):
        offsets = indices([0, 100, 300], "cuda", torch.int64)

        def attend(*qkv):
            nested = [torch.nested.nested_tensor_from_jagged(x, offsets, None, 1, 100, 200) for x in qkv]
            return transposed(F.scaled_dot_product_attention, is_causal=True)(*nested).values()

        check(attend, *tensors("cuda", *[(300, 4, 64)] * 3), offsets, causal=True)
        assert backend.runs == ["forward", "backward"]

    def test_restoring_brings_back_pytorchs_kernel(self, active, backend):
        q, k, v = tensors("cuda", *[(2, 300, 4, 64)] * 3)
        attend = transposed(F.scaled_dot_product_attention)
        check(attend, q, k, v)
        pytorch.restore_flash_attention_impl()
        assert_matches(attend(q, k, v).detach(), q, k, v)
        assert backend.runs == ["forward", "backward"]
