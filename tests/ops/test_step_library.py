"""`qk_norm_rope` and `attention_step` as PyTorch ops: `opcheck`, compilers, autograd and odd tensors. And `Rope`."""

import dataclasses
import math

import pytest
import torch

import headlong
from headlong._backends.torch import step
from tests.inputs import randn
from tests.ops.test_library import ops_called
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3
from tests.step_inputs import RotateCase, StepCase, check_rotate, check_rotate_gradients, check_step

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

SMALL = {"heads": (4, 2), "dims": (8, 6), "page_size": 3, "dtype": torch.float32}
OPTIONS = {"window": 6, "softcap": 8.0, "sinks": (4,), "alibi_slopes": (2, 4), "key_start": [1, 0], "max_seqlen_q": 5}
PLAIN = StepCase("plain", [9, 7], 2, **SMALL)
FULL = StepCase(
    "full", [9, 7], [5, 3], OPTIONS, cache_dtype=E4M3, scales=("head", "sequence"), positions="token", **SMALL
)
ROTATION = RotateCase("small", (2, 3), (2, 1), 6, torch.float32, rotary_dim=4, positions="column", weight_offset=1.0)


def test_opcheck_step():
    # opcheck takes an input with NaN in it to have been changed.
    arguments = {name: x.nan_to_num() if torch.is_tensor(x) else x for name, x in PLAIN.build().items()}
    ((operator, values),) = ops_called(lambda: headlong.attention_step(**arguments, return_lse=True))
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


@pytest.mark.parametrize("norm", [True, False], ids=["both", "rope_alone"])
def test_opcheck_rotation(norm):
    arguments = dataclasses.replace(ROTATION, norm=norm).build()
    arguments["q"].requires_grad_()
    forward, backward = ops_called(lambda: headlong.qk_norm_rope(**arguments)[0].sum().backward())
    assert set(torch.library.opcheck(*forward).values()) == {"SUCCESS"}
    values = [value.detach() if torch.is_tensor(value) else value for value in backward[1]]
    checks = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(backward[0], values, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("changes", [{}, {"norm": False, "interleaved": True}, {"rotary_dim": 0}], ids=str)
def test_gradcheck(changes):
    arguments = dataclasses.replace(ROTATION, dtype=torch.float64, **changes).build()
    q, k, norm = arguments.pop("q"), arguments.pop("k"), arguments.pop("norm", None)

    def function(q, k, *weights):
        return headlong.qk_norm_rope(q, k, **arguments, norm=norm and headlong.QKNorm(*weights, 0.1, 1.0))

    inputs = [tensor.requires_grad_() for tensor in (q, k, *([norm.q_weight, norm.k_weight] if norm else []))]
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)


def test_a_second_derivative_is_refused():
    arguments = ROTATION.build()
    q = arguments["q"].requires_grad_()
    (dq,) = torch.autograd.grad(headlong.qk_norm_rope(**arguments)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_only_a_norm_s_backward_pass_reads_the_inputs():
    arguments = ROTATION.build()
    q = arguments["q"].requires_grad_()
    with_norm, without = (headlong.qk_norm_rope(**arguments | changes)[0].sum() for changes in ({}, {"norm": None}))
    arguments["k"].zero_()
    without.backward()
    assert q.grad.all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        with_norm.backward()


def test_neither_a_norm_nor_a_rope_gives_the_inputs():
    q, k = randn(3, 4, 8), randn(3, 2, 8)
    assert [id(out) for out in headlong.qk_norm_rope(q, k, torch.arange(3))] == [id(q), id(k)]
    assert "kernel: none" in str(headlong.explain(headlong.qk_norm_rope, q, k))


def test_every_option_compiles_into_one_graph():
    def layer(norm, rope, **arguments):
        norm, rope = headlong.QKNorm(norm.q_weight, norm.k_weight), headlong.Rope(rope.cos, rope.sin)
        return headlong.attention_step(**arguments, norm=norm, rope=rope)

    out, arguments = torch.zeros(8, 4, 6), FULL.build()
    arguments["norm"].q_weight.requires_grad_()  # as a model's parameter does
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert check_step(compiled, **arguments, out=out)[0] is out
    assert not out.requires_grad


def test_views_taken_inside_inductor_are_written_in_place(monkeypatch):
    arguments = StepCase("halves", [9, 7], 2, **SMALL | {"dims": (8, 8)}, pool="halves").build()
    pool = torch.stack([arguments.pop("k_cache"), arguments.pop("v_cache")], 1)
    addresses = []
    monkeypatch.setattr(
        step, "run", lambda call, *outs, run=step.run: addresses.append(call.attention.v.data_ptr()) or run(call, *outs)
    )

    def layer(pool):
        return headlong.attention_step(**arguments, k_cache=pool[:, 0], v_cache=pool[:, 1], return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    check_step(lambda **_: compiled(pool), **arguments, k_cache=pool[:, 0], v_cache=pool[:, 1])
    assert addresses == [pool[:, 1].data_ptr()]


def test_a_compiled_step_whose_output_is_unused_still_stores():
    arguments = PLAIN.build()
    torch.compile(lambda: [headlong.attention_step(**arguments), None][1], fullgraph=True, backend="aot_eager")()
    stored = [arguments[name].clone() for name in ("k_cache", "v_cache")]
    check_step(**arguments)
    torch.testing.assert_close(stored, [arguments["k_cache"], arguments["v_cache"]], rtol=0, atol=0, equal_nan=True)


def test_a_step_records_no_gradient():
    arguments = PLAIN.build()
    arguments["norm"] = headlong.QKNorm(*(torch.nn.Parameter(torch.ones(8)) for _ in range(2)))
    result = check_step(**arguments)
    with torch.no_grad():
        again = headlong.attention_step(**arguments | {"k": torch.nn.Parameter(arguments["k"])}, return_lse=True)
    assert not any(tensor.requires_grad for tensor in (*result, *again, arguments["k_cache"]))
    assert_same_bits(again, result)


def test_a_cache_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        arguments = PLAIN.build()
        check_step(**arguments)
    arguments["k"] = -arguments["k"]
    check_step(**arguments)


def test_meta_tensors_give_shapes_and_dtypes():
    with torch.device("meta"):
        q, k, pool = torch.empty(2, 3, 4, 8), torch.empty(2, 3, 2, 8), torch.empty(2, 9, 2, 8)
        rope, lengths = headlong.Rope.build(8, 9), torch.empty(2, dtype=torch.int32)
    out, lse = headlong.attention_step(q, k, k, pool, pool, lengths, rope=rope, out_dtype=torch.half, return_lse=True)
    assert (out.is_meta, out.shape, out.dtype, lse.shape) == (True, q.shape, torch.float16, (2, 4, 3))
    assert [(out.is_meta, out.shape) for out in headlong.qk_norm_rope(q, k, rope=rope)] == [
        (True, x.shape) for x in (q, k)
    ]


def test_default_dtypes_and_devices_change_nothing():
    def under_other_defaults(function):
        def call(**arguments):
            torch.set_default_dtype(torch.float16)
            try:
                with torch.device("meta"):
                    return function(**arguments)
            finally:
                torch.set_default_dtype(torch.float32)

        return call

    check_step(under_other_defaults(headlong.attention_step), **FULL.build())
    check_rotate(under_other_defaults(headlong.qk_norm_rope), **ROTATION.build() | {"positions": None})
    check_rotate_gradients(ROTATION.build(), function=under_other_defaults(headlong.qk_norm_rope))
    rope = under_other_defaults(headlong.Rope.build)(rotary_dim=8, max_positions=9, device="cpu")
    assert_same_bits(rope.sin, headlong.Rope.build(8, 9).sin)


def test_rope_build():
    rope = headlong.Rope.build(6, 200001, 500000.0, interleaved=True)
    assert (rope.cos.shape, rope.interleaved) == ((200001, 3), True)
    for position in (0, 1, 200000):
        angles = [position * 500000.0 ** (-2 * i / 6) for i in range(3)]
        expected = [torch.tensor([function(angle) for angle in angles]) for function in (math.cos, math.sin)]
        assert_same_bits([rope.cos[position], rope.sin[position]], expected)


def test_tables_built_in_inference_mode_can_be_trained_with():
    with torch.inference_mode():
        rope = headlong.Rope.build(8, 3)
    q = randn(3, 2, 8).requires_grad_()
    headlong.qk_norm_rope(q, q, rope=rope)[0].square().sum().backward()
    torch.testing.assert_close(q.grad, 2 * q.detach())  # a rotation keeps lengths


def test_rope_build_traces():
    compiled = torch.compile(lambda: headlong.Rope.build(8, 9, device="cpu").sin, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(), headlong.Rope.build(8, 9).sin)
