"""The calls on a cache as PyTorch ops: `opcheck`, compilers, autograd and `Quantized`."""

import pytest
import torch

import headlong
from headlong._backends.torch import store
from tests.inputs import randn
from tests.ops.test_library import ops_called
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_inputs import E4M3, PagedCase, check_store, new_pools, with_scales

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SMALL = {"heads": (4, 2), "dims": (8, 6), "page_size": 3, "dtype": torch.float32}
OPTIONS = {"window": 6, "softcap": 8.0, "sinks": (4,), "alibi_slopes": (2, 4), "key_start": [1, 0], "max_seqlen_q": 5}
PLAIN = PagedCase("plain", [9, 7], 2, **SMALL)
FULL = PagedCase(
    "full", [9, 7], [5, 3], OPTIONS | {"return_lse": True}, cache_dtype=E4M3, scales=("head", "sequence"), **SMALL
)
K, V, SLOTS = randn(7, 3, 10), randn(7, 3, 10, seed=1), torch.arange(7) + 3


def test_opcheck_paged_attention():
    # opcheck takes an input with NaN in it to have been changed.
    arguments = {name: x.nan_to_num() for name, x in PLAIN.build().items()}
    ((operator, values),) = ops_called(lambda: headlong.paged_attention(**arguments, return_lse=True))
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


def test_opcheck_store():
    pools = [torch.zeros(9, 4, 3, 10) for _ in range(2)]
    ((operator, values),) = ops_called(lambda: headlong.store_kv(K, V, *pools, SLOTS))
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


def test_every_option_compiles_into_one_graph():
    arguments = FULL.build()
    expected = headlong.paged_attention(**arguments)
    out = torch.zeros_like(expected[0])
    compiled = torch.compile(headlong.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(**arguments, out=out), expected)
    assert_same_bits(out, expected[0])


@pytest.mark.parametrize("scales", ["number", "head"])
def test_a_quantized_store_compiles(scales):
    def layer(k, v, k_cache, v_cache, slots):
        headlong.store_kv(k, v, k_cache, headlong.Quantized(v_cache.data, v_cache.scale), slots)

    caches = with_scales(new_pools(9, 4, 3, (10, 10), E4M3, "cpu"), scales, 1, torch.Generator().manual_seed(0))
    check_store(K, V, *caches, SLOTS, store=torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"))


@pytest.mark.parametrize(
    ("shape", "views", "mode", "dynamic"),
    [
        ((9, 2, 4, 3, 10), lambda pool: (pool[:, 0], pool[:, 1]), torch.enable_grad, True),
        ((5, 2, 9, 3, 4, 10), lambda pool: pool[3].transpose(2, 3).unbind(), torch.inference_mode, False),
    ],
    ids=["halves", "one_layer_head_major"],
)
def test_views_taken_inside_inductor_are_written_in_place(monkeypatch, shape, views, mode, dynamic):
    def layer(k, v, pool, slots):
        headlong.store_kv(k, v, *views(pool), slots)

    addresses = []
    monkeypatch.setattr(
        store, "run", lambda call, run=store.run: addresses.append(call.cache.v.data_ptr()) or run(call)
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    with mode():
        actual, expected = torch.zeros(4, *shape), torch.zeros(4, *shape)
        for index in (2, 0, 3):  # the pool that is passed in is a view too
            layer(K, V, expected[index], SLOTS)
            compiled(K, V, actual[index], SLOTS)
            assert_same_bits(actual, expected)
            assert addresses[-1] == views(actual[index])[1].data_ptr()


def test_a_pool_of_another_shape_does_not_reuse_a_view_s_offset():
    def layer(k, v, pool, slots):
        headlong.store_kv(k, v, pool[0], pool[1], slots)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for pages in (9, 11):
        pool = torch.zeros(2, pages, 4, 3, 10)
        check_store(K, V, *pool, SLOTS, store=lambda k, v, *_, pool=pool: compiled(k, v, pool, SLOTS))


def test_a_cache_reinterpreted_inside_a_compiled_function_is_refused():
    def layer(pool):
        headlong.store_kv(K, V, *pool.view(E4M3).unbind(), SLOTS)

    with pytest.raises(Exception, match="viewed as another dtype inside a compiled function"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.zeros(2, 9, 4, 3, 10, dtype=torch.uint8))


def write_by_store(k_cache, v_cache):
    headlong.store_kv(K, V, k_cache, v_cache, SLOTS)


def write_by_step(k_cache, v_cache):
    headlong.attention_step(K[None], K[None], V[None], k_cache, v_cache, torch.tensor([7]), torch.tensor([[5, 2]]))


@pytest.mark.parametrize("write", [write_by_store, write_by_step])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_halves_that_enter_a_compiled_function_apart_are_written_in_place_or_refused(write, mode, dynamic):
    compiled = torch.compile(write, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with mode():
        actual, expected = torch.zeros(3, 2, 9, 4, 3, 10), torch.zeros(3, 2, 9, 4, 3, 10)
        for layer in (1, 0, 2):
            write(*expected[layer])
            compiled(*actual[layer])
            assert_same_bits(actual, expected)
        interleaved, head_major = torch.zeros(9, 2, 4, 3, 10), torch.zeros(2, 9, 3, 4, 10)
        overlapping = torch.zeros(9, 4, 3, 10).expand(2, -1, -1, -1, -1)
        for pool in (interleaved.transpose(0, 1), head_major.transpose(2, 3), overlapping):
            torch.compiler.reset()
            with pytest.raises(Exception, match="as strided or overlapping views of one tensor"):
                compiled(*pool)
            assert not pool.any()


def test_no_gradient_is_recorded():
    arguments = FULL.build()
    expected = headlong.paged_attention(**arguments)
    arguments["sinks"] = torch.nn.Parameter(arguments["sinks"])
    result = headlong.paged_attention(**arguments)
    with torch.no_grad():
        again = headlong.paged_attention(**arguments | {"q": torch.nn.Parameter(arguments["q"])})
    for pair in (result, again):
        assert not any(tensor.requires_grad for tensor in pair)
        assert_same_bits(pair, expected)


def test_autograd_notices_a_store_to_a_tensor_that_it_saved():
    pool, weight = torch.zeros(9, 4, 3, 10), torch.ones((), requires_grad=True)
    loss = (pool * weight).sum()
    headlong.store_kv(K, V, pool.clone(), pool, SLOTS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cache_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        pools = [torch.zeros(9, 4, 3, 10) for _ in range(2)]
    check_store(K, V, *pools, SLOTS)


def test_meta_tensors_give_shapes_and_dtypes():
    arguments = {name: tensor.to("meta") for name, tensor in PLAIN.build().items()}
    out, lse = headlong.paged_attention(**arguments, out_dtype=torch.float16, return_lse=True)
    assert (out.is_meta, out.shape, out.dtype, lse.shape) == (True, (2, 2, 4, 6), torch.float16, (2, 4, 2))
    pool = torch.empty(9, 4, 3, 10, device="meta")
    assert headlong.store_kv(K.to("meta"), V.to("meta"), pool, pool, SLOTS.to("meta")) is None


def test_default_dtypes_and_devices_change_nothing():
    arguments = FULL.build()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            result = headlong.paged_attention(**arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_paged_matches(result, **arguments)


def test_dequantize():
    data = torch.tensor([1.0, -448.0]).expand(2, 5, 3, 2).to(E4M3)
    per_head = torch.tensor([[1.0], [2.0], [3.0]])
    for scale, corner in (
        (0.5, 0.5),
        (torch.tensor([[[[[3.0]]]]]), 3),
        (per_head, 3),
        (per_head.repeat(2, 1, 1, 1), 3),
    ):
        result = headlong.Quantized(data, scale).dequantize()
        assert (result.shape, result.dtype) == (data.shape, torch.float32)
        assert result[1, 4, 2].tolist() == [corner, -448 * corner]
    for scale in (torch.ones(2), torch.ones(4, 1, 3, 1)):  # the first would broadcast over the head dim
        with pytest.raises(ValueError, match=r"scale has shape .* and data has \[2, 5, 3, 2\]"):
            headlong.Quantized(data, scale).dequantize()
