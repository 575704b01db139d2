"""A compiled function's writes to views land where the eager ones do, or the function is refused."""

import pytest
import torch

import headlong
from headlong.integrations import flash_attn_3
from tests.inputs import randn
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

SLOTS, LENGTHS = torch.arange(4).view(1, 4), torch.tensor([4])
SHARED = "and another input enter a compiled function as strided or overlapping views of one tensor"


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def store(x, k_cache, v_cache):
    headlong.store_kv(x, x, k_cache, v_cache, SLOTS)


def step(x, k_cache, v_cache):
    headlong.attention_step(x, x, x, k_cache, v_cache, LENGTHS)


def tokens(value):
    return torch.full((1, 4, 2, 8), float(value))


@pytest.mark.parametrize(("write", "dynamic"), [(store, True), (step, False)])
def test_strided_layers_that_enter_apart_are_refused(write, dynamic):
    def two_layers(x, first_k, second_k, first_v, second_v):
        write(x, first_k, first_v)
        write(x, second_k, second_v)

    keys, values = torch.zeros(2, 1, 4, 4, 2, 8).unbind()
    with pytest.raises(Exception, match=f"k_cache {SHARED}"):
        compiled(two_layers, dynamic=dynamic)(tokens(1), keys[:, :, 0], keys[:, :, 1], values[:, :, 0], values[:, :, 1])
    assert not keys.any()


def test_a_view_that_is_only_read_later_counts():
    def layer(x, k_cache, v_cache, other):
        store(x, k_cache, v_cache)
        return other.sum()

    pool = torch.zeros(1, 4, 2, 2, 8)
    with pytest.raises(Exception, match=f"v_cache {SHARED}"):
        compiled(layer)(tokens(1), tokens(0), pool[:, :, 0], pool[:, :, 1])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_view_that_pytorch_writes_first_counts(mode):
    def layer(x, k_cache, v_cache, other):
        k_cache.zero_()
        store(x, k_cache, v_cache)
        return other.sum()

    with mode():
        pool = torch.ones(1, 4, 2, 2, 8)
        with pytest.raises(Exception, match=f"k_cache {SHARED}"):
            compiled(layer)(tokens(1), pool[:, :, 0], tokens(0), pool[:, :, 1])
    assert pool.all()


def test_the_refusal_comes_before_any_compiler_or_its_cache():
    pool = torch.zeros(1, 4, 2, 2, 8)
    with pytest.raises(Exception, match=f"k_cache {SHARED}"):
        compiled(store, backend=lambda graph, inputs: graph)(tokens(1), pool[:, :, 0], pool[:, :, 1])


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_strided_view_of_each_tensor_follows_its_offset(compiler):
    keys, values = torch.zeros(1, 4, 4, 2, 8), torch.zeros(1, 4, 4, 2, 8)
    function = compiled(store, backend=compiler)
    for layer in (1, 0, 3):
        function(tokens(layer + 1), keys[:, :, layer], values[:, :, layer])
    for pool in (keys, values):
        assert pool.equal(torch.tensor([1.0, 2, 0, 4])[:, None, None].expand_as(pool))


def test_contiguous_layers_follow_their_offsets():
    def two_layers(x, caches):
        store(x, *caches[:2])
        step(x, *caches[2:])

    pool, function = torch.zeros(8, 1, 4, 2, 8), compiled(two_layers)
    function(tokens(1), pool[:4].unbind())
    function(tokens(3), pool[4:].unbind())
    assert pool.flatten(1).unique(dim=1).flatten().tolist() == [1] * 4 + [3] * 4


def attend(q, k, v, out):
    headlong.paged_attention(q, k, v, LENGTHS, out=out)


def attend_and_store(q, k, v, out):
    headlong.attention_step(q, q, q, k, v, LENGTHS, out=out)


@pytest.mark.parametrize("write", [attend, attend_and_store])
def test_an_out_that_enters_beside_a_view_of_its_buffer_is_refused(write):
    buffer = torch.zeros(1, 4, 2, 2, 8)
    with pytest.raises(Exception, match=f"out {SHARED}"):
        compiled(write)(buffer[:, :, 0], tokens(1), tokens(1), buffer[:, :, 1])


def test_so_are_a_drop_in_s_buffers_and_those_that_are_sliced_inside_are_filled():
    def backward(x, dk, dv):
        flash_attn_3._flash_attn_backward(x, x, x, x, x, torch.zeros(1, 2, 4), dk=dk, dv=dv)

    x, buffer, expected = randn(1, 4, 2, 8), *torch.zeros(2, 1, 4, 2, 2, 8).unbind()
    with pytest.raises(Exception, match=f"dk {SHARED}"):
        compiled(backward)(x, *buffer.unbind(2))
    compiled(lambda whole: backward(x, whole[:, :, 0], whole[:, :, 1]))(buffer)
    backward(x, *expected.unbind(2))
    assert expected.all()
    assert_same_bits(buffer, expected)


def test_an_out_that_is_one_strided_view_follows_its_offset():
    buffer, function = torch.zeros(1, 4, 3, 2, 8), compiled(attend)
    for layer in (2, 0):
        function(tokens(0), tokens(0), tokens(layer + 1), buffer[:, :, layer])
    assert buffer.equal(torch.tensor([1.0, 0, 3])[:, None, None].expand_as(buffer))


def test_an_out_inside_a_cache_is_refused_and_one_beside_it_is_not():
    def layer(pool, index):
        attend_and_store(tokens(5), pool[:, :, 0], pool[:, :, 1], pool[:, :, index])

    pool = torch.zeros(1, 4, 3, 2, 8)
    with pytest.raises(Exception, match="out overlaps v_cache"):
        compiled(layer, dynamic=False)(pool, 1)
    assert not pool.any()
    compiled(layer, dynamic=False)(pool, 2)
    torch.testing.assert_close(pool, torch.full_like(pool, 5))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {"backend": "inductor"}),
        ("autocast", {"dynamic": True}),
        ("fp8", {}),
        ("autocast", {"backend": "eager"}),
    ],
)
def test_a_latent_cache(kind, options):
    def layer(x, first, second):
        k = x * 2  # which Inductor would compute a second time for v
        v = k[..., 2:]
        if kind == "fp8":
            k = headlong.quantize(k)
            v = headlong.Quantized(k.data[..., 2:], k.scale)
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
            headlong.store_kv(k, v, first, first[..., 2:], SLOTS)
            return headlong.attention_step(x, k, v, second, second[..., 2:], LENGTHS)

    x, pools, expected = randn(1, 4, 2, 8), [tokens(0), tokens(0)], [tokens(0), tokens(0)]
    assert_same_bits([compiled(layer, **options)(x, *pools), *pools], [layer(x, *expected), *expected])
    torch.testing.assert_close(pools, [2 * x, 2 * x], rtol=0.07, atol=0.01)


def test_values_that_entered_as_the_keys_columns_are_read_in_the_next_call():
    def layer(k, v, k_cache, v_cache):
        with torch.autocast("cpu", torch.bfloat16):
            headlong.store_kv(k, v, k_cache, v_cache, SLOTS)

    function, k, v_cache = compiled(layer), tokens(1), torch.zeros(1, 4, 2, 6)
    for whole in (k, tokens(3)):
        function(k, whole[..., :6], tokens(0), v_cache)
        assert v_cache.equal(whole[..., :6])


def test_one_tensor_as_both_caches_is_refused():
    pool = tokens(0)
    with pytest.raises(ValueError, match="k_cache and v_cache overlap"):
        compiled(lambda x, pool: headlong.store_kv(x, -x, pool, pool, SLOTS))(tokens(1), pool)
    assert not pool.any()
