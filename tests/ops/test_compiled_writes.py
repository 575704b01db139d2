"""A compiled function's writes to views land where the eager ones do, or the function is refused."""

import pytest
import torch

import headlong
from tests.inputs import randn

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


def test_a_latent_cache():
    def layer(latent, rotated, pool):
        k = torch.cat([latent, rotated], -1)
        headlong.store_kv(k, k[..., :6], pool, pool[..., :6], SLOTS)

    latent, rotated, pool = randn(1, 4, 2, 6), randn(1, 4, 2, 2, seed=1), tokens(0)
    compiled(layer)(latent, rotated, pool)
    assert pool.equal(torch.cat([latent, rotated], -1))


def test_one_tensor_as_both_caches_is_refused():
    pool = tokens(0)
    with pytest.raises(ValueError, match="k_cache and v_cache overlap"):
        compiled(lambda x, pool: headlong.store_kv(x, -x, pool, pool, SLOTS))(tokens(1), pool)
    assert not pool.any()
