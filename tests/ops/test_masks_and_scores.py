"""`key_ranges`, a `BlockMask` and `score_mod` at the public functions: refusals, compilers and transforms."""

import re

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint

import headlong
from headlong._backends.cuda.jit.program import dry_run
from tests.gradients import through_autograd, upstream
from tests.inputs import Case, attend
from tests.oracle import assert_same_bits
from tests.patterns import causal

OPTIONS = {"key_ranges": "shared_prompt", "mask": "documents/64", "score_mod": "relative"}
DENSE = Case("dense", 70, None, OPTIONS, heads=(2, 1), dims=(8, 8), dtype=torch.float32)
X, OFFSETS = torch.zeros(2, 70, 4, 8), torch.tensor([0, 70, 140])


def ranges(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def blocks(batch=None, heads=None, queries=70, size=128):
    return create_block_mask(causal, batch, heads, queries, 70, "cpu", size)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"key_ranges": ranges(2, 70, 1, 2).float()}, TypeError, "key_ranges has dtype torch.float32"),
        ({"key_ranges": [[0, 1]]}, TypeError, "key_ranges has type list"),
        *(
            ({"key_ranges": ranges(*shape)}, ValueError, f"key_ranges has shape {list(shape)}; it must be [batch or 1,")
            for shape in [(2, 70, 2), (3, 70, 1, 2), (2, 1, 1, 2), (2, 70, 5, 2), (2, 70, 0, 2), (2, 70, 1, 3), ()]
        ),
        ({"mask": causal}, TypeError, "mask has type function; it must be a tensor or a BlockMask"),
        ({"mask": blocks(size=32)}, ValueError, "mask has blocks of (32, 32); both sides must be multiples of 64"),
        ({"mask": blocks(queries=71)}, ValueError, "mask was made for 71 queries and 70 keys; q has 70"),
        ({"mask": blocks(batch=3)}, ValueError, "mask.kv_num_blocks has shape [3, 1, 1]; it must broadcast"),
        ({"mask": blocks(heads=2)}, ValueError, "mask.kv_num_blocks has shape [1, 2, 1]; it must broadcast"),
        ({"mask": blocks().to("meta")}, ValueError, "mask.kv_num_blocks is on meta"),
        (
            {
                "mask": BlockMask.from_kv_blocks(
                    ranges(1, 1, 1), ranges(1, 1, 1, 2), BLOCK_SIZE=64, seq_lengths=(70, 70)
                )
            },
            ValueError,
            "have shapes [1, 1, 1] and [1, 1, 1, 2]; they must be [batch, heads, rows of blocks], with 2 rows",
        ),
        ({"score_mod": X}, TypeError, "score_mod has type torch.Tensor; it must be a function"),
        ({"score_mod": lambda s, *_: s.digamma()}, NotImplementedError, "score_mod uses digamma"),
    ],
)
def test_refusals(options, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        headlong.attention(X, X, X, **options)


def test_packed_calls_have_their_own_shapes():
    x = X.flatten(0, 1)
    with pytest.raises(ValueError, match=re.escape("[2, 70, 1, 2]; it must be [tokens, ranges, 2]")):
        headlong.varlen_attention(x, x, x, OFFSETS, key_ranges=ranges(2, 70, 1, 2))
    with pytest.raises(ValueError, match="mask is given; with cu_seqlens_q it must be None"):
        headlong.attention_backward(x, x, x, x, x, x[..., 0].T, cu_seqlens_q=OFFSETS, mask=blocks())


def test_a_call_that_records_nothing_refuses_a_captured_parameter():
    x, table = X.flatten(0, 1), torch.zeros(4, requires_grad=True)
    with pytest.raises(ValueError, match="a tensor that score_mod captures needs a gradient, and calls with out"):
        headlong.varlen_attention(x, x, x, OFFSETS, score_mod=lambda s, b, h, i, j: s + table[h], out=x.clone())


def test_a_captured_tensor_alone_may_need_a_gradient_and_must_not_change():
    arguments = DENSE.build()
    dout, table = upstream(arguments)[0], arguments["score_mod"].table
    expected = through_autograd(arguments, dout)[1]["score_mod"]
    table.requires_grad_()
    assert_same_bits(torch.autograd.grad(attend(**arguments), table, dout)[0], expected)
    out = attend(**arguments)
    table.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(dout)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", ["inductor", "dynamic", "checkpoint"])
def test_compiled_and_recomputed_calls_give_the_same_bits(wrap):
    function = {
        "inductor": torch.compile(attend, fullgraph=True),
        "dynamic": torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager"),
        "checkpoint": lambda **arguments: checkpoint(attend, **arguments, use_reentrant=False),
    }[wrap]
    arguments = DENSE.build()
    dout, _ = upstream(arguments)
    assert_same_bits(through_autograd(arguments, dout, function=function), through_autograd(arguments, dout))


def test_torch_func_reaches_a_captured_tensor():
    arguments = DENSE.build()
    dout, score_mod = upstream(arguments)[0], arguments["score_mod"]

    def loss(table):
        return (attend(**arguments | {"score_mod": score_mod.with_table(table)}) * dout).sum()

    assert_same_bits(torch.func.grad(loss)(score_mod.table), through_autograd(arguments, dout)[1]["score_mod"])


def test_new_lambdas_tensors_and_numbers_need_no_new_kernel():
    def kernels(length, cap, size):
        x, table = torch.zeros(1, length, 2, 64, dtype=torch.bfloat16), torch.zeros(size)
        mask = create_block_mask(lambda b, h, i, j: i - j < size, None, None, length, length, "cpu")
        with dry_run() as sources, headlong.use_backend("cuda"):
            headlong.attention(x, x, x, mask=mask, score_mod=lambda s, b, h, i, j: cap * (s / cap).tanh() + table[j])
        return {source.fingerprint("sm_90") for source in sources}

    assert len(first := kernels(200, 50.0, 7)) == 3
    assert kernels(300, 30.0, 99) == first


@pytest.mark.parametrize("name", [*OPTIONS, "bias", "dropout_p"])
def test_the_tuned_kernels_are_the_default(name):
    options = {name: (OPTIONS | {"bias": (70, 70), "dropout_p": 0.5})[name]}
    arguments = Case("default", 70, None, options).build()
    for target, backend in (("sm_90", "cuda"), ("sm_80", "triton")):
        assert headlong.explain(headlong.attention, **arguments, target=target).backend == backend


def test_a_score_mod_that_changes_nothing_runs_the_plain_kernels():
    arguments = Case("identity", 70).build()
    plain, found = (
        headlong.explain(headlong.attention, **arguments, **options, target="sm_90")
        for options in ({}, {"score_mod": lambda s, *_: s})
    )
    assert repr(found) == repr(plain)
    assert_same_bits(attend(**arguments, score_mod=lambda s, *_: s), attend(**arguments))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "inner", [StraightThrough.apply, torch.no_grad()(lambda s: s.round())], ids=["function", "no_grad"]
)
def test_a_derivative_that_tracing_cannot_see_is_refused(inner):
    x = torch.randn(1, 5, 1, 8, requires_grad=True)

    def call(x):
        return headlong.attention(x, x, x, score_mod=lambda s, *_: inner(s), return_lse=True)

    for function in (call, torch.compile(call, backend="aot_eager")):
        with pytest.raises(NotImplementedError, match="no_grad or an autograd"):
            function(x)
    with torch.no_grad():
        out, lse = call(x)
        with pytest.raises(NotImplementedError, match="no_grad or an autograd"):
            headlong.attention_backward(out, x, x, x, out, lse, score_mod=lambda s, *_: inner(s))
