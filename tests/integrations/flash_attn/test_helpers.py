"""`flash_attn.bert_padding` and `flash_attn.layers.rotary`."""

import pytest
import torch

from headlong.integrations.flash_attn import bert_padding
from headlong.integrations.flash_attn.layers import rotary
from tests.integrations.flash_reference import Draw, assert_accurate, turn

pytestmark = pytest.mark.only_on("torch-cpu", "cuda-gpu")


def test_unpad_and_pad():
    x = torch.arange(1.0, 25).view(3, 4, 2).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == (
        [1, 2, 8, 9, 10],
        [0, 2, 2, 5],
        3,
        [2, 0, 3],
    )
    assert (indices.dtype, offsets.dtype, type(longest), used.dtype) == (torch.int64, torch.int32, int, torch.int32)
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert padded.equal(x * mask[..., None])
    assert torch.autograd.grad(padded, x, x)[0].equal(padded)

    spare = torch.arange(4).expand(3, 4) == 3
    _, indices, offsets, longest, used = bert_padding.unpad_input(x, mask.bool(), spare)
    assert (len(indices), offsets.tolist(), longest, used.tolist()) == (8, [0, 3, 4, 8], 4, [2, 0, 3])
    with pytest.raises(ValueError, match=r"^attention_mask has shape \[3, 3\]"):
        bert_padding.unpad_input(x, mask[:, :3])


def test_unpad_rows_of_several_sequences():
    x, lengths = torch.arange(10).view(2, 5, 1), torch.tensor([[1, 3, 0, 0, 0], [2, 0, 0, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 3, 5, 6]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 4, 6], torch.int32, 3)


def test_index_with_a_residual():
    x = torch.arange(3.0)[:, None].requires_grad_()
    picked, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2, 0]))
    assert picked.tolist() == [[2], [0]]
    assert torch.autograd.grad(picked.sum() + 2 * residual.sum(), x)[0].tolist() == [[3], [2], [3]]


def check(function, reference, x):
    """Values and gradients. `function` may write to its argument."""
    x, dout = x.requires_grad_(), x.detach().flip(-1)
    leaf = x.detach().cpu().double().clone().requires_grad_()
    exact, out = reference(leaf), function(x * 1)
    pairs = (out, exact), (*torch.autograd.grad(out, x, dout), *torch.autograd.grad(exact, leaf, dout.cpu().double()))
    for ours, right in pairs:
        assert_accurate(ours.detach(), right.detach(), right.detach().to(x.dtype))


def turn_each(sequences, tables, starts, interleaved=False):
    starts = starts if isinstance(starts, list) else [starts] * len(sequences)
    pairs = zip(sequences, starts, strict=True)
    return torch.cat([turn(x, *tables, start + torch.arange(len(x)), interleaved) for x, start in pairs])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("starts", [0, 7, [3, 50, 0]], ids=str)
@pytest.mark.parametrize("lengths", [None, [5, 0, 7]], ids=["dense", "packed"])
def test_apply_rotary_emb(backend, interleaved, inplace, starts, lengths):
    draw = Draw(backend)
    x, tables = draw(*([12] if lengths else [3, 4]), 2, 64), draw.tables()
    packing = (draw.offsets(lengths), 7) if lengths else ()

    def function(x):
        before, offsets = x.clone(), draw.integers(starts) if isinstance(starts, list) else starts
        out = rotary.apply_rotary_emb(x, *tables, interleaved, inplace, offsets, *packing)
        assert out is x if inplace else x.equal(before)
        return out

    check(function, lambda x: turn_each(x.split(lengths) if lengths else x, tables, starts, interleaved).view_as(x), x)
    assert backend.runs == ["rotate", "rotate_backward"]


@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize(
    ("heads", "shape"), [((2, 2, 2), (3, 2)), ((4, 1, 1), (6,)), ((0, 2, 2), (2, 2))], ids=["qkv", "grouped", "kv"]
)
def test_stacked_layouts(backend, own_tables, heads, shape):
    draw, starts = Draw(backend), [3, 50]
    tables = draw.tables()
    k_tables = draw.tables() if own_tables else tables

    def function(x):
        offsets, given = draw.integers(starts), k_tables if own_tables else (None, None)
        if heads[0]:
            assert rotary.apply_rotary_emb_qkv_(x, *tables, *given, False, offsets, heads[0]) is x
        else:
            assert rotary.apply_rotary_emb_kv_(x, *k_tables, False, offsets) is x
        return x

    def reference(x):
        q, k, v = x.flatten(2, -2).split(heads, 2)
        return torch.cat([turn_each(q, tables, starts), turn_each(k, k_tables, starts), v.flatten(0, 1)], 1).view_as(x)

    check(function, reference, draw(2, 5, *shape, 64))


@pytest.mark.parametrize("take", [lambda x: x, lambda x: (x * 1).unbind()[0][None], lambda x: (x * 1).split(1)[0]])
def test_in_place_where_autograd_records_no_write(backend, take):
    draw = Draw(backend)
    x, tables = draw(1, 5, 2, 64).requires_grad_(), draw.tables()
    expected, given = rotary.apply_rotary_emb(x, *tables), take(x)
    out = rotary.apply_rotary_emb(given, *tables, inplace=True)
    assert given.equal(expected)
    assert out.equal(expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (out, expected)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_pytorch_version(interleaved):
    x, angles = torch.randn(2, 5, 3, 10, dtype=torch.float64), torch.arange(15.0).view(5, 3)
    tables = angles.cos(), angles.sin()
    for given in (tables, [table.expand(2, 5, 3) for table in tables]):
        out = rotary.apply_rotary_emb_torch(x, *given, interleaved)
        torch.testing.assert_close(out, turn_each(x, tables, 0, interleaved).view_as(x))


@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "kv", "tensor"])
def test_the_module(scale_base, form):
    module, qkv = rotary.RotaryEmbedding(8, 100, True, scale_base), torch.randn(2, 5, 3, 2, 12)
    assert not module.state_dict()
    with torch.inference_mode():
        module(qkv[:, :2].clone())  # tables that are too short
    positions, pairs = torch.arange(9.0)[:, None].double(), torch.arange(0.0, 8, 2).double()
    angles = positions * 100 ** (-pairs / 8)
    growth = 1 if scale_base is None else ((pairs / 8 + 0.4) / 1.4) ** ((positions - 4) / scale_base)
    expected = qkv.clone()
    for part, factor in enumerate((growth, 1 / growth)):
        turned = turn_each(qkv[:, :, part], (angles.cos() * factor, angles.sin() * factor), 4, True)
        expected[:, :, part] = turned.unflatten(0, (2, 5))
    if form == "kv":
        q, kv = module(qkv[:, :, 0], qkv[:, :, 1:], 4)
        torch.testing.assert_close((q, kv), (expected[:, :, 0], expected[:, :, 1:]))
    else:
        assert module(qkv, None, *((4,) if form == "qkv" else (torch.tensor([4, 4]), 9))) is qkv
    torch.testing.assert_close(qkv, expected)


def test_the_module_trains_after_inference_and_keeps_fp32_angles():
    module, qkv = rotary.RotaryEmbedding(4, 7).bfloat16(), torch.ones(1, 1, 3, 1, 4, requires_grad=True)
    with torch.inference_mode():
        module(qkv.clone(), seqlen_offset=1001)
    with torch.autocast("cpu"):
        out = module(qkv * 1, seqlen_offset=1001)
    out.sum().backward()
    angles = 1001 * torch.tensor([1, 7**-0.5])
    expected = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()])
    torch.testing.assert_close(out[0, 0, 0, 0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("infers", "trains", "offset"),
    [("eager", "compiled", 3), ("compiled", "compiled", 3), ("compiled", "eager", torch.tensor([3, 3]))],
)
def test_the_module_trains_after_inference_when_compiled(fresh_compiler, infers, trains, offset):
    module, fresh = (rotary.RotaryEmbedding(8, scale_base=8) for _ in range(2))
    qkv = torch.randn(2, 5, 3, 2, 8, requires_grad=True)

    def step(qkv, *max_seqlen):
        return module(qkv * 1, None, offset, *max_seqlen)

    forms = {"eager": step, "compiled": torch.compile(step, fullgraph=True, backend="aot_eager")}
    with torch.inference_mode():
        forms[infers](qkv.detach(), 20)
    outs = forms[trains](qkv), fresh(qkv * 1, None, offset, 20)  # XPos centres its scales on the longer tables
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), qkv)) for out in outs))


def test_rotary_refuses_by_name():
    x, table = torch.ones(2, 3, 1, 4), torch.ones(4, 2)
    for offsets in (2, -1, torch.tensor([0])):
        with pytest.raises(ValueError, match=r"^seqlen_offsets "):
            rotary.apply_rotary_emb(x, table, table, seqlen_offsets=offsets)
    with pytest.raises(ValueError, match=r"^max_seqlen "):
        rotary.RotaryEmbedding(4)(x, seqlen_offset=torch.tensor([0, 0]))


def test_rotary_traces_whole(backend, fresh_compiler):
    draw = Draw(backend)
    module, qkv = rotary.RotaryEmbedding(32, device=draw.device), draw(2, 5, 3, 2, 64).requires_grad_()

    def function(qkv):
        return module(qkv * 1, seqlen_offset=3)

    outs = torch.compile(function, fullgraph=True, backend="aot_eager")(qkv), function(qkv)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), qkv)) for out in outs))
