"""`sparse_attention`, q as a pair and stores of latent rows, as PyTorch functions: autograd, compilers and `out`."""

import gc
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import headlong
from headlong._backends.torch import sparse, sparse_backward
from tests import sparse_oracle
from tests.inputs import randn
from tests.ops.test_library import ops_called
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3, PagedCase, check_store, new_pools, with_scales
from tests.sparse_inputs import SparseCase, check_latent_store, check_sparse_gradients, new_latent_cache

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

SMALL = {"entries": 5, "rows": 9, "heads": (2, 1), "dims": (8, 6), "dtype": torch.float32}
CASE = SparseCase("small", **SMALL, options={"sinks": (2,)}, layout="pair", counts="random")
Q, K, LISTS = randn(3, 2, 8), randn(9, 1, 8, seed=1), torch.tensor([[0, 1, 2], [2, 2, -1], [8, 4, 5]])


@pytest.fixture
def folds(monkeypatch):
    """`folds_dv` of each backward pass."""
    seen, original = [], sparse_backward.run
    monkeypatch.setattr(sparse_backward, "run", lambda call, *more: seen.append(call.folds_dv) or original(call, *more))
    return seen


def apart():
    """The gradients of k and of v = k[..., :6], each alone."""
    k, v = K.clone().requires_grad_(), K[..., :6].clone().requires_grad_()
    return torch.autograd.grad(headlong.sparse_attention(Q, k, v, LISTS).sum(), (k, v))


def together():
    dk, dv = apart()
    return dk + torch.nn.functional.pad(dv, (0, 2))


@pytest.mark.parametrize("how", ["leaf", "result", "split", "checkpoint", "compiled", "autocast"])
def test_the_gradient_of_a_slice_is_folded_into_the_keys(folds, how):
    def loss(k):
        k = k if how == "leaf" else (k * 1).flatten().view_as(k)
        with torch.autocast("cpu", enabled=how == "autocast"):
            return headlong.sparse_attention(Q, k, k.split(6, -1)[0] if how == "split" else k[..., :6], LISTS).sum()

    k = K.clone().requires_grad_()
    if how == "checkpoint":
        checkpoint(loss, k, use_reentrant=False).backward()
    else:
        (torch.compile(loss, fullgraph=True, backend="aot_eager") if how == "compiled" else loss)(k).backward()
    assert folds == [True]
    torch.testing.assert_close(k.grad, together(), **({"atol": 0.05, "rtol": 0} if how == "autocast" else {}))


def test_the_keys_as_values_are_folded_even_under_autograd_grad(folds):
    k, v = K.clone().requires_grad_(), K.clone().requires_grad_()
    (found,) = torch.autograd.grad(headlong.sparse_attention(Q, k, k, LISTS).sum(), k)
    torch.testing.assert_close(found, sum(torch.autograd.grad(headlong.sparse_attention(Q, k, v, LISTS).sum(), (k, v))))
    assert folds == [True, False]


@pytest.mark.parametrize("watcher", ["grad", "inputs", "retain", "hook", "late_hook", "node_hook", "node_prehook"])
def test_whoever_asks_gets_the_values_own_gradient(folds, watcher):
    k, seen = K.clone().requires_grad_(), []
    v = k[..., :6]
    if watcher == "hook":
        v.register_hook(seen.append)
    loss = headlong.sparse_attention(Q, k, v, LISTS).sum()
    if watcher == "grad":
        k.grad, seen[:] = (found := torch.autograd.grad(loss, (k, v)))[0], found[1:]
    elif watcher in ("inputs", "retain"):
        v.retain_grad() if watcher == "retain" else None
        loss.backward(inputs=(k, v) if watcher == "inputs" else None)
        seen.append(v.grad)
    else:
        if watcher == "late_hook":
            v.register_hook(seen.append)
        elif watcher == "node_hook":
            v.grad_fn.register_hook(lambda _, given: seen.append(given[0]))
        elif watcher == "node_prehook":
            v.grad_fn.register_prehook(lambda given: seen.append(given[0]))
        del v
        loss.backward()
    assert folds == [False]
    torch.testing.assert_close((k.grad, seen), (together(), [apart()[1]]))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_values_that_only_share_the_keys_memory_are_not_folded(folds, compiled):
    def loss(k, v):
        return headlong.sparse_attention(Q, k, k.detach()[..., :6] if v is None else v, LISTS).sum()

    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    k = K.clone().requires_grad_()
    function(k, None).backward()
    torch.testing.assert_close(k.grad, apart()[0])
    k.grad, v = None, k.detach()[..., :6].requires_grad_()
    function(k, v).backward()
    torch.testing.assert_close((k.grad, v.grad), apart())
    assert not any(folds)


def test_other_columns_are_not_folded(folds):
    k = K.clone().requires_grad_()
    headlong.sparse_attention(Q, k, k[..., 2:], LISTS).sum().backward()
    assert folds == [False]


def test_a_checkpoint_drops_the_keys():
    def loss(k):
        held.append(weakref.ref((k := 2 * k).untyped_storage()))
        return headlong.sparse_attention(Q, k, k[..., :6], LISTS).sum()

    held = []
    result = checkpoint(loss, K.clone().requires_grad_(), use_reentrant=False)
    gc.collect()
    assert held[0]() is None
    assert result.requires_grad


def test_gradcheck_and_func_grad():
    def attend(latent, rope, k, sinks):
        return headlong.sparse_attention((latent, rope), k, k[..., :2], LISTS % 3, sinks=sinks, return_lse=True)

    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in ((3, 1, 2), (3, 1, 1), (3, 1, 3), (1,))]
    assert torch.autograd.gradcheck(attend, inputs)
    found = torch.func.grad(lambda k: headlong.sparse_attention(Q, k, k[..., :6], LISTS).sum())(K)
    torch.testing.assert_close(found, together())


def test_opcheck():
    k = K.clone().requires_grad_()
    calls = ops_called(lambda: headlong.sparse_attention(Q, k, -k, LISTS).sum().backward())
    assert [operator.name() for operator, _ in calls] == [f"headlong::sparse_attention{x}" for x in ("", "_backward")]
    for operator, values in calls:
        values = [value.detach() if torch.is_tensor(value) else value for value in values]
        torch.library.opcheck(operator, values, test_utils=("test_schema", "test_faketensor"))


def test_training_compiles_into_one_graph_for_any_token_count():
    compiled = torch.compile(headlong.sparse_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    check_sparse_gradients(CASE.build(), with_dlse=True, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_sparse_gradients(SparseCase(**vars(CASE) | {"queries": 4}).build(), with_dlse=True, function=compiled)


def test_a_program_that_was_exported_for_inference_can_be_trained():
    class Layer(torch.nn.Module):
        def forward(self, q, k, lists):
            return headlong.sparse_attention(q, k, k[..., :6], lists)

    k = K.clone().requires_grad_()
    torch.export.export(Layer(), (Q, K, LISTS)).module()(Q, k, LISTS).sum().backward()
    torch.testing.assert_close(k.grad, together())


def test_values_that_a_compiler_copies_return_to_the_keys(monkeypatch):
    def copy_values(graph, inputs):
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.headlong.sparse_attention.default)
        with graph.graph.inserting_before(node):
            node.update_arg(3, graph.graph.call_function(torch.clone, (node.args[3],)))
        graph.recompile()
        return make_boxed_func(graph)

    calls, original = [], sparse.run
    monkeypatch.setattr(sparse, "run", lambda call, *more: calls.append(call) or original(call, *more))
    for first in (0, 2):

        def attend(k, first=first):
            return headlong.sparse_attention(Q, k := 2 * k, k[..., first : first + 6], LISTS)

        assert_same_bits(torch.compile(attend, backend=aot_autograd(fw_compiler=copy_values))(K), attend(K))
    assert [call.v.data_ptr() == call.k.data_ptr() for call in calls[::2]] == [True, False]


def test_a_latent_step_compiles_into_one_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(k, v, cache, v_cache, slots):
        headlong.store_kv(k, v, cache, v_cache, slots)
        headlong.sparse_attention((q[..., :512], q[..., 512:]), cache, cache, slots[None], out=out)

    q, out, cache = randn(1, 2, 576), torch.empty(1, 2, 512), new_latent_cache(2, 2, 656, "cpu", padding=16)
    check_latent_store(randn(2, 1, 576, seed=1), cache, slots := torch.tensor([3, 0]), store=step)
    sparse_oracle.assert_matches(out, q, cache, cache, slots[None])


@pytest.mark.parametrize("scales", ["one", "dynamic"])
def test_a_store_of_keys_and_a_pair_compile(scales):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(k, v, cache, v_cache, slots):
        headlong.store_kv(k, v, cache, v_cache, slots)
        found.copy_(attend((Q[None, ..., :6], Q[None, ..., 6:]), cache))

    def attend(q, cache):
        values = headlong.Quantized(cache.data[..., :6], cache.scale, cache.dynamic)
        return headlong.paged_attention(q, cache, values, torch.tensor([3]))

    cache, _ = with_scales(new_pools(1, 4, 1, (8, 8), E4M3, "cpu"), scales, 0, torch.Generator().manual_seed(0))
    found = torch.empty(1, 3, 2, 6)
    check_store(K[:3], None, cache, None, torch.arange(3), store=step)
    assert_same_bits(found, attend(Q[None], cache))


def test_autocast_keeps_the_values_in_the_keys(monkeypatch):
    calls, original = [], sparse.run
    monkeypatch.setattr(sparse, "run", lambda call, *more: calls.append(call) or original(call, *more))
    with torch.autocast("cpu", torch.bfloat16):
        out = headlong.sparse_attention((Q[..., :6], Q[..., 6:].half()), K, K[..., :6], LISTS)
        text = repr(headlong.explain(headlong.sparse_attention, (Q[..., :6], Q[..., 6:]), K, K[..., :6], LISTS))
    (call,) = calls
    assert call.v.data_ptr() == call.k.data_ptr()
    assert call.k.dtype == call.q_rope.dtype == out.dtype == torch.bfloat16
    assert "copies: q, cast by autocast; k, cast by autocast" in text


def test_out_may_be_strided_or_overlap_an_input():
    right = headlong.sparse_attention(Q, K, K[..., :6], LISTS)
    latent, rope = Q[..., :6].clone(), Q[..., 6:]
    for out in (torch.empty(3, 2, 6), torch.empty(3, 2, 12)[..., ::2], latent):
        assert headlong.sparse_attention((latent, rope), K, K[..., :6], LISTS, out=out) is out
        assert_same_bits(out, right)

    arguments = PagedCase("pair", [5], heads=(2, 1), dims=(12, 6), layout="pair").build()
    right = headlong.paged_attention(**arguments)
    assert "out, through a temporary" in repr(
        headlong.explain(headlong.paged_attention, **arguments, out=arguments["q"][1])
    )
    assert_same_bits(headlong.paged_attention(**arguments, out=arguments["q"][1]), right)


def test_record_and_explain():
    with headlong.record() as calls:
        check_sparse_gradients(CASE.build())
    assert [(each.function, each.backend) for each in calls] == [
        ("sparse_attention", "torch"),
        ("sparse_attention_backward", "torch"),
    ]
    arguments = SparseCase("mla", layout="pair", latent=656, page_size=64, entries=2).build()
    assert headlong.explain(headlong.sparse_attention, **arguments, target="sm_90").backend == "cuda"
    pytest.importorskip("triton")
    explanation = headlong.explain(headlong.sparse_attention, **arguments, target="sm_80")
    assert explanation.backend == "triton"
    assert "copies: q, to join its two parts" in repr(explanation)


def test_meta_tensors_give_shapes():
    out, lse = headlong.sparse_attention(*(x.to("meta") for x in (Q, K, K[..., :6], LISTS)), return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((3, 2, 6), (2, 3), True)
