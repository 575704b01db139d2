"""`scaled_dot_product_attention` against PyTorch's."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from headlong.integrations.sdpa import scaled_dot_product_attention
from tests.inputs import randn
from tests.oracle import assert_gradients_match, assert_matches

pytestmark = pytest.mark.usefixtures("one_thread")


def tensors(*shapes, dtype=torch.float64, device="cpu"):
    return [randn(*shape, dtype=dtype, device=device, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]


def pytorch(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **keywords)


def results(function, *arguments, **keywords):
    out = function(*arguments, **keywords)
    leaves = [x for x in arguments if type(x) is torch.Tensor and x.requires_grad]
    return out, *torch.autograd.grad(out, leaves, randn(*out.shape, dtype=out.dtype, device=out.device, seed=9))


def assert_as_pytorch(*arguments, function=scaled_dot_product_attention, **keywords):
    ours, theirs = results(function, *arguments, **keywords), results(pytorch, *arguments, **keywords)
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    assert [
        (name, each.kind == each.KEYWORD_ONLY, None if each.default is each.empty else each.default)
        for name, each in inspect.signature(scaled_dot_product_attention).parameters.items()
    ] == [(each.name, each.kwarg_only, each.default_value) for each in schema.arguments]


@st.composite
def calls_that_broadcast(draw):
    leading = draw(st.lists(st.integers(1, 3), max_size=4))
    queries, keys, value_dim = draw(st.integers(1, 5)), draw(st.integers(1, 5)), draw(st.sampled_from([4, 3]))

    def part_of(shape):
        sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
        return sizes[draw(st.sampled_from([0, 0, 0, 1, len(sizes)])) :]

    shapes = [[*part_of(leading), *last] for last in ((queries, 4), (keys, 4), (keys, value_dim))]
    if enable_gqa := min(map(len, shapes)) > 2 and draw(st.booleans()):
        shapes[0][-3], shapes[1][-3], shapes[2][-3] = 6, *(draw(st.sampled_from([1, 2, 3, 6])) for _ in "kv")
    q, k, v = tensors(*shapes)
    if q.dim() > 2 and draw(st.booleans()):
        q = q.transpose(-3, -2).contiguous().transpose(-3, -2)
    scores = torch.broadcast_shapes(q.shape[:-2], (*k.shape[:-3], 1) if enable_gqa else k.shape[:-2])
    mask = randn(*part_of([*scores, queries, keys]), dtype=torch.float64, seed=5)
    mask = draw(st.sampled_from([None, mask > -0.5, mask.masked_fill(mask < -1, -math.inf).requires_grad_()]))
    is_causal = mask is None and draw(st.booleans())
    return (q, k, v, mask, 0.0, is_causal), {"enable_gqa": enable_gqa, "scale": draw(st.sampled_from([None, 0.7]))}


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(calls_that_broadcast())
def test_random_calls_match(call):
    assert_as_pytorch(*call[0], **call[1])


@pytest.mark.parametrize("lengths", [(3, 7), (7, 3), (5, 5)])
def test_causal_masks(lengths):
    q, k, v = tensors((2, 2, lengths[0], 4), *[(2, 2, lengths[1], 4)] * 2)
    assert_as_pytorch(q, k, v, is_causal=True)
    assert_as_pytorch(q, k, v, causal_upper_left(*lengths))
    if lengths[0] <= lengths[1]:
        assert_as_pytorch(q, k, v, causal_lower_right(*lengths))
    mask = randn(*lengths) > -1
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, mask, 0.0, True), pytorch(q, k, v, mask.tril()))


def test_tensors_stand_for_numbers():
    assert_as_pytorch(*tensors(*[(2, 3, 4)] * 3), dropout_p=torch.tensor(0.0), scale=torch.tensor(0.25))


def test_a_fully_masked_row_gives_zero():
    q, k, v = tensors(*[(1, 2, 3, 4)] * 3)
    keep = torch.tensor([True, False, True])[:, None].expand(3, 3)
    for mask in (keep, torch.zeros(3, 3).double().masked_fill(~keep, -math.inf).requires_grad_()):
        assert not scaled_dot_product_attention(q, k, v, mask)[:, :, 1].any()
        assert_as_pytorch(q, k, v, mask)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("leading", "queries", "keys"),
    [((0, 2), 3, 3), ((2, 0), 3, 3), ((0,), 3, 3), ((2, 0, 2), 3, 3), ((2, 2), 0, 3), ((2, 2), 3, 0)],
)
def test_empty_tensors(leading, queries, keys, masked):
    q, k, v = tensors((*leading, queries, 4), (*leading, keys, 4), (*leading, keys, 5))
    mask = torch.ones(leading[0], *[1] * len(leading), keys, dtype=torch.bool) if masked else None
    out, *gradients = results(scaled_dot_product_attention, q, k, v, mask)
    assert out.shape == (*leading, queries, 5)
    assert not any(tensor.any() for tensor in (out, *gradients))


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("shape", "count"),
    [((5,), 1), ((4, 5, 5), 1), ((1, 1, 1, 5, 5), 1), ((2, 3, 1, 1, 5), 1), ((2, 1, 4, 5, 5), 2), ((3, 1, 1, 5), 2)],
)
def test_masks_are_neither_copied_nor_expanded(calls, shape, count):
    q, k, v, bias = tensors(*[(2, 3, 4, 5, 8)] * 3, shape)
    assert_as_pytorch(q, k, v, bias)
    assert len(calls) == count
    assert all(memory(call.score.bias) == memory(bias) and call.score.bias.numel() <= bias.numel() for call in calls)


@pytest.mark.parametrize("kv_shape", [(2, 4, 5, 8), (2, 2, 5, 8), (1, 1, 5, 8), (1, 4, 5, 8)])
@pytest.mark.parametrize("heads_first", [True, False])
def test_inputs_are_not_copied_and_the_output_has_the_querys_layout(calls, kv_shape, heads_first):
    q, k, v = tensors((2, 4, 5, 8), kv_shape, kv_shape)
    q = q if heads_first else q.transpose(1, 2).contiguous().transpose(1, 2)
    assert scaled_dot_product_attention(q, k, v, enable_gqa=True).stride() == q.stride()
    (call,) = calls
    assert [memory(x) for x in (call.q, call.k, call.v)] == [memory(x) for x in (q, k, v)]
    # With one head a sequence, the kernel itself writes `[B, H, S, D]`.
    assert (call.q.shape[2] == 1) == (heads_first and kv_shape == q.shape)


def test_dropout_follows_the_seed_and_its_gradients_match():
    q, k, v = tensors(*[(2, 3, 16, 16)] * 3)

    def seeded(q, k, v):
        torch.manual_seed(1)
        return scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    keep = seeded(q, k, torch.eye(16).double().expand_as(v).contiguous()) != 0
    assert 0.7 < keep.double().mean() < 0.8
    expected = results(lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * keep / 0.75) @ v, q, k, v)
    torch.testing.assert_close(results(seeded, q, k, v), expected)


def test_autocast():
    q, k, v, bias = tensors(*[(2, 2, 5, 8)] * 3, (5, 5), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = results(scaled_dot_product_attention, q, k, v.bfloat16(), bias)
    assert [x.dtype for x in gradients] == [torch.float32, torch.float32, torch.bfloat16, torch.float32]
    assert_matches(out.transpose(1, 2), *(x.bfloat16().transpose(1, 2) for x in (q, k, v)), bias=bias.bfloat16())


def test_autocast_casts_a_mask_as_pytorch_does(calls):
    q, k, v = tensors(*[(2, 2, 3, 8)] * 3, dtype=torch.float32)
    mask = torch.tensor([0, torch.finfo(torch.float32).min, 0])[:, None].expand(2, 2, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = scaled_dot_product_attention(q, k, v, mask), pytorch(q, k, v, mask)
    assert ours.any(-1).equal(theirs.any(-1))
    assert not ours[:, :, 1].any()
    assert calls[0].score.bias.untyped_storage().nbytes() == 6


def test_compiles_whole_with_dynamic_shapes(fresh_compiler):
    compiled = torch.compile(scaled_dot_product_attention, backend="eager", fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_as_pytorch(*tensors(*[(2, 4, length, 8)] * 3), function=compiled, is_causal=True)
            grouped = tensors((2, 3, 4, length, 8), *[(2, 3, 2, length, 8)] * 2, (2, 1, 1, length, length))
            assert_as_pytorch(*grouped, function=compiled, enable_gqa=True)


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(is_causal):
    q, k, v = tensors((9, 4, 8), (12, 2, 8), (12, 2, 6))
    rows, keys = torch.tensor([0, 2, 9]), torch.tensor([0, 5, 12])
    options = {"is_causal": is_causal, "enable_gqa": True}

    def nested(q, k, v):
        query = jagged(q, rows)
        out = scaled_dot_product_attention(query, jagged(k, keys), jagged(v, keys), **options)
        assert out.shape[:3] == query.shape[:3]
        return out.transpose(1, 2).values()

    def apart(q, k, v):
        parts = zip(
            *(x.transpose(0, 1).split(sizes, 1) for x, sizes in ((q, [2, 7]), (k, [5, 7]), (v, [5, 7]))), strict=True
        )
        masks = [torch.ones(2, 5).tril(3).bool(), torch.ones(7, 7).tril().bool()] if is_causal else [None, None]
        outs = [pytorch(*part, mask, enable_gqa=True) for part, mask in zip(parts, masks, strict=True)]
        return torch.cat(outs, 1).transpose(0, 1)

    torch.testing.assert_close(results(nested, q, k, v), results(apart, q, k, v))


@pytest.mark.only_on("cuda-gpu")
def test_a_jagged_causal_mask_is_that_of_pytorchs_flash_attention(backend):
    q, k, v = (x.detach() for x in tensors((9, 2, 64), (30, 2, 64), (30, 2, 64), dtype=torch.bfloat16, device="cuda"))
    rows, keys = torch.tensor([0, 2, 9], device="cuda"), torch.tensor([0, 12, 30], device="cuda")
    nested = jagged(q, rows), jagged(k, keys), jagged(v, keys)
    ours = scaled_dot_product_attention(*nested, is_causal=True)
    assert_matches(ours.transpose(1, 2).values(), q, k, v, rows, keys, causal=True)
    # The operator that PyTorch gives jagged tensors to
    theirs = torch.ops.aten._flash_attention_forward(q, k, v, rows.int(), keys.int(), 7, 18, 0.0, True, False)[0]
    assert (ours.transpose(1, 2).values() - theirs).norm() < 2**-7 * theirs.norm()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_other_nested_tensors_are_refused():
    values, offsets = torch.zeros(9, 2, 8), torch.tensor([0, 2, 9])
    x, grouped = jagged(values, offsets), jagged(torch.zeros(9, 4, 8), offsets)
    gaps = torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor([1, 3])).transpose(1, 2)
    for arguments, error, message in (
        ((torch.nested.nested_tensor([values]), x, x), TypeError, "query is not a nested tensor with layout"),
        ((x, values, x), TypeError, "key is not a nested tensor"),
        ((x, x, x, torch.ones(1)), ValueError, "attn_mask is given"),
        ((x.transpose(1, 2), x, x), ValueError, "query has shape"),
        ((x, gaps, gaps), ValueError, "key is a nested tensor with gaps"),
        ((x, x, jagged(values, torch.tensor([0, 3, 9]))), ValueError, "the same tensor of offsets"),
        ((grouped, x, x), ValueError, "needs enable_gqa=True"),
    ):
        with pytest.raises(error, match=message):
            scaled_dot_product_attention(*arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query has type NoneType"),
        ({"query": torch.zeros(8)}, ValueError, r"query has shape \[8\]"),
        ({"key": torch.zeros(2, 4, 5, 8).to(torch.float8_e4m3fn)}, TypeError, "key has dtype"),
        ({"key": torch.zeros(2, 4, 5, 8).half()}, TypeError, "they must have the same one"),
        ({"key": torch.zeros(2, 4, 5, 7)}, ValueError, "key has head dim 7"),
        ({"value": torch.zeros(2, 4, 6, 8)}, ValueError, "value has length 6"),
        ({"key": torch.zeros(2, 2, 5, 8)}, ValueError, "unless enable_gqa is True"),
        ({"key": torch.zeros(3, 4, 5, 8)}, ValueError, "must broadcast$"),
        ({"value": torch.zeros(2, 3, 5, 8), "enable_gqa": True}, ValueError, "query has 4 heads and value has 3"),
        ({"attn_mask": torch.zeros(5, 5).long()}, TypeError, "attn_mask has dtype torch.int64"),
        ({"attn_mask": torch.zeros(2, 5, 5)}, ValueError, r"attn_mask has shape \[2, 5, 5\]"),
        ({"attn_mask": causal_lower_right(4, 5)}, ValueError, "causal bias for 4 queries and 5 keys"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, ValueError, "is_causal is True"),
        ({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale needs a gradient"),
        ({"is_causal": 1}, TypeError, "is_causal has type int"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 5, 8)) | change)


@pytest.mark.only_on("cuda-gpu", "torch-cpu")
@pytest.mark.parametrize(("kv_shape", "lower_right"), [((2, 4), False), ((2, 2), True), ((1, 1), False)])
def test_the_tuned_kernels_serve_calls_without_a_mask(backend, kv_shape, lower_right):
    q, k, v = tensors((2, 4, 150, 64), *[(*kv_shape, 200, 64)] * 2, dtype=torch.bfloat16, device=backend.device)
    causal = {"attn_mask": causal_lower_right(150, 200)} if lower_right else {"is_causal": True}
    k, v = k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1)
    found = results(scaled_dot_product_attention, q, k, v, enable_gqa=True, **causal)
    assert backend.runs == ["forward", "backward"]
    dout = randn(*q.shape, dtype=q.dtype, device=q.device, seed=9)
    dout, q, k, v, out, *gradients = (x.detach().transpose(1, 2) for x in (dout, q, k, v, *found))
    options = {"causal": True, "q_offset": None if lower_right else 0}
    assert_matches(out, q, k, v, **options)
    assert_gradients_match(gradients, dout, q, k, v, **options)
