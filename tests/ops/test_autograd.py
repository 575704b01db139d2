"""What autograd records, saves and refuses, eagerly and under a compiler."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import headlong
from headlong._backends.torch import backward
from tests.gradients import check_backward, directly, through_autograd, trainable, upstream
from tests.inputs import Case, attend, randn
from tests.ops.test_library import CASES, OPTIONS, RANGES, SMALL, ops_called
from tests.oracle import assert_gradients_match, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

PLAIN, DENSE, PACKED = CASES
DROPOUT = Case("dropout", 5, 9, {"dropout_p": 0.5}, **SMALL)
each_route = pytest.mark.parametrize("route", ["function", "op"])


def by_route(route):
    """`attend`, as a plain eager call or as one that a mode watches."""

    def watched(**arguments):
        results = []
        assert ops_called(lambda: results.append(attend(**arguments)))
        return results[0]

    return attend if route == "function" else watched


def finite(case):
    return {name: x.nan_to_num() if torch.is_tensor(x) else x for name, x in case.build().items()}


@pytest.fixture
def backward_calls(monkeypatch):
    calls, run = [], backward.run
    monkeypatch.setattr(backward, "run", lambda call, gradients: (calls.append(call), run(call, gradients))[1])
    return calls


TINY = {"dims": (3, 2), "dtype": torch.float64, "narrow": True}


@pytest.mark.parametrize(
    "case",
    [
        Case("more_queries", 4, 3, {"causal": True}, batch=1, heads=(2, 1), **TINY),
        Case("dense", 3, 9, OPTIONS | RANGES | {"mask": (3, 9), "bias": (4, 1, 9)}, **TINY),
        Case("packed", [3, 2], [9, 7], OPTIONS | RANGES, margins=(1, 1), **TINY),
        Case("dropout", 3, 4, {"dropout_p": 0.4, "softcap": 1.0, "bias": ()}, batch=1, heads=(2, 1), **TINY),
    ],
    ids=lambda case: case.name,
)
def test_gradcheck(case):
    arguments = finite(case)
    leaves = {name: leaf.detach().clone().requires_grad_() for name, leaf in trainable(arguments).items()}

    def function(*tensors):
        torch.manual_seed(0)
        out, lse = attend(**arguments | dict(zip(leaves, tensors, strict=True)), return_lse=True)
        return out, lse.clamp(min=-1e9)

    assert torch.autograd.gradcheck(function, tuple(leaves.values()))


def test_gradcheck_merge():
    outs = [randn(3, 2, 4, dtype=torch.float64, seed=seed).requires_grad_() for seed in range(3)]
    lses = [randn(2, 3, dtype=torch.float64, seed=seed).requires_grad_() for seed in range(3, 6)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *parts: headlong.merge_states(parts[:3], parts[3:]), (*outs, *lses))


@each_route
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_any_one_input_may_need_the_gradient(route, name, backward_calls):
    arguments = DENSE.build() | {"return_lse": False}
    dout, _ = upstream(arguments)
    leaf = trainable(arguments)[name]
    by_route(route)(**arguments | {name: leaf}).backward(dout)
    assert_gradients_match({name: leaf.grad}, dout, **arguments)
    (call,) = backward_calls
    assert call.wants_dbias == (name == "bias")
    assert call.dlse is None


@each_route
def test_deterministic_follows_pytorch_unless_it_is_given(route, backward_calls):
    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    for setting in (False, True):
        torch.use_deterministic_algorithms(setting)
        try:
            for wish in (None, False, True):
                through_autograd(arguments | {"deterministic": wish}, dout, function=by_route(route))
                directly(arguments, dout, deterministic=wish)
                assert [call.deterministic for call in backward_calls[-2:]] == [setting if wish is None else wish] * 2
        finally:
            torch.use_deterministic_algorithms(False)


@each_route
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "alibi_slopes", "mask", "key_end", "out", "lse"])
def test_a_change_to_a_saved_tensor_is_caught(route, name):
    arguments = DENSE.build()
    out, lse = by_route(route)(**arguments | trainable(arguments))
    (arguments | {"out": out, "lse": lse})[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_route
def test_the_graph_holds_tensors_only_where_autograd_can_drop_them(route):
    made = []

    def layer(x):
        q, k, v = x + 1, x + 2, x + 3
        out, lse = by_route(route)(q=q, k=k, v=v, return_lse=True)
        made.extend(weakref.ref(tensor.untyped_storage()) for tensor in (q, k, v, out, lse))
        return out.sum()

    x = randn(1, 5, 2, 8).requires_grad_()
    loss = checkpoint(layer, x, use_reentrant=False)
    if route == "op":
        gc.collect()  # the recorder of ops holds their arguments in a cycle
    assert [reference() for reference in made] == [None] * 5
    loss.backward()
    assert x.grad.any()


@each_route
@pytest.mark.parametrize("name", ["q", "sinks"])
def test_a_second_derivative_is_refused_and_never_zero(route, name):
    arguments = DENSE.build()
    leaf = trainable(arguments)[name]
    out, _ = by_route(route)(**arguments | {name: leaf})
    (gradient,) = torch.autograd.grad(out.sum(), leaf, create_graph=True)
    assert_gradients_match({name: gradient.detach()}, torch.ones_like(out), **arguments)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (leaf.sum() + gradient.square().sum()).backward()


def test_attention_backward_records_nothing():
    arguments = DENSE.build()
    dout, _ = upstream(arguments)
    out, lse = attend(**arguments | trainable(arguments))
    del arguments["return_lse"]
    slopes = {"alibi_slopes": arguments["alibi_slopes"].clone().requires_grad_()}
    gradients = headlong.attention_backward(dout, out=out, lse=lse, **arguments | trainable(arguments) | slopes)
    assert not any(gradient.requires_grad for gradient in gradients)
    assert_gradients_match(gradients, dout, **arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_attention_backward_takes_and_gives_other_dtypes(dtype):
    arguments = Case("dtypes", 20, 30, {"out_dtype": torch.float16}, dtype=torch.bfloat16).build()
    check_backward(arguments, with_dlse=True, grad_dtype=dtype)


def test_attention_backward_under_autocast():
    arguments = PLAIN.build()
    rounded = {name: tensor.bfloat16() for name, tensor in arguments.items()}
    dout, _ = upstream(rounded)
    with torch.autocast("cpu", torch.bfloat16):
        gradients = directly(arguments, dout)
    assert_same_bits(gradients, directly(rounded, dout))


def test_batched_gradients_and_vmap():
    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    q, k, v = arguments.values()
    expected = through_autograd(arguments, dout)[1]["q"]
    leaf = q.clone().requires_grad_()
    (batch,) = torch.autograd.grad(attend(leaf, k, v), leaf, torch.stack([dout, -dout]), is_grads_batched=True)
    assert_same_bits(batch.unbind(), (expected, -expected))
    leaf = torch.stack([q, q]).requires_grad_()
    torch.vmap(lambda q: attend(q, k, v))(leaf).backward(torch.stack([dout, -dout]))
    assert_same_bits(leaf.grad.unbind(), (expected, -expected))


def test_meta_tensors_give_shapes_and_dtypes():
    arguments = DENSE.build("meta")
    leaves = trainable(arguments)
    attend(**arguments | leaves)[0].sum().backward()
    assert all((leaf.grad.is_meta, leaf.grad.shape) == (True, leaf.shape) for leaf in leaves.values())


@pytest.mark.parametrize("case", [DENSE, PACKED, DROPOUT], ids=lambda case: case.name)
def test_opcheck(case):
    arguments = finite(case)  # opcheck takes an input with NaN in it to have been changed
    forward, second = ops_called(lambda: through_autograd(arguments, *upstream(arguments, with_dlse=True)))
    assert second[0] is torch.ops.headlong.attention_backward.default
    for (operator, values), trained in ((forward, True), (second, False)):
        values = [x.detach().requires_grad_(trained and x.requires_grad) if torch.is_tensor(x) else x for x in values]
        assert set(torch.library.opcheck(operator, tuple(values)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", [DENSE, PACKED, DROPOUT], ids=lambda case: case.name)
def test_every_option_trains_in_one_graph(case):
    arguments = case.build() | {"return_lse": True}
    results = []
    for function in (attend, torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(through_autograd(arguments, *upstream(arguments, with_dlse=True), function))
    assert_same_bits(*results)


def test_attention_backward_compiles():
    arguments = PACKED.build()
    dout, dlse = upstream(arguments, with_dlse=True)
    compiled = torch.compile(directly, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(arguments, dout, dlse), directly(arguments, dout, dlse))


def test_attention_backward_compiles_inside_a_function_s_backward_pass():
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            out, lse = headlong.attention(q, k, v, return_lse=True)
            context.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(context, dout):
            return headlong.attention_backward(dout, *context.saved_tensors)

    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    compiled = torch.compile(lambda q, k, v: Attention.apply(q, k, v), fullgraph=True, backend="aot_eager")
    assert_gradients_match(through_autograd(arguments, dout, function=compiled)[1], dout, **arguments)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_checkpoint_with_dropout_under_autocast(reentrant, backward_calls):
    def layer(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(partial(attend, dropout_p=0.5), q, k, v, use_reentrant=reentrant)

    arguments, dout = PLAIN.build(), randn(2, 5, 4, 6).bfloat16()
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        leaves = trainable(arguments)
        function(**leaves).backward(dout)
        results.append([leaf.grad for leaf in leaves.values()])
    assert_same_bits(*results)
    assert [call.dlse for call in backward_calls] == [None, None]


def test_inductor():
    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    _, gradients = through_autograd(arguments, dout, function=torch.compile(attend, fullgraph=True, dynamic=True))
    assert_gradients_match(gradients, dout, **arguments)


def test_a_merge_trains_in_one_graph():
    def layer(q, k, v):
        halves = [attend(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(4), slice(4, None))]
        return headlong.merge_states(*zip(*halves, strict=True))[0]

    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_gradients_match(through_autograd(arguments, dout, function=compiled)[1], dout, **arguments)


def test_a_graph_exported_for_inference_can_be_trained():
    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, q, k, v: attend(q, k, v, causal=True)})()
    exported = torch.export.export(module, (), arguments).module()
    assert_gradients_match(through_autograd(arguments, dout, function=exported)[1], dout, **arguments, causal=True)


def test_a_graph_exported_with_a_coarse_output_trains_as_accurately_as_eager_code():
    def layer(self, q, k, v):
        return attend(q, k, v, out_dtype=torch.bfloat16, return_lse=True)

    arguments = PLAIN.build()
    dout, dlse = upstream(arguments | {"out_dtype": torch.bfloat16}, with_dlse=True)
    exported = torch.export.export(type("Layer", (torch.nn.Module,), {"forward": layer})(), (), arguments).module()
    _, gradients = through_autograd(arguments, dout, dlse, lambda q, k, v, return_lse: exported(q=q, k=k, v=v))
    assert_gradients_match(gradients, dout, **arguments, dlse=dlse)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")
def test_a_layer_with_weights_can_be_traced():
    """`torch.jit.trace` runs it again without gradients, and requires the same graph."""
    arguments = PLAIN.build()
    dout, _ = upstream(arguments)
    traced = torch.jit.trace(lambda q, k, v: attend(q, k, v), tuple(trainable(arguments).values()))
    assert_gradients_match(through_autograd(arguments, dout, function=traced)[1], dout, **arguments)
