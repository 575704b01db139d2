"""The cases of test_small_weights.py and test_huge_values.py, on the other routes to unmasked attention."""

import pytest
import torch

import headlong
from tests import oracle
from tests.inputs import indices, randn
from tests.paged_inputs import E4M3

pytestmark = [pytest.mark.not_on("interpreter"), pytest.mark.slow_to_compile]


def dense(q, k, v, **options):
    return headlong.attention(q, k, v, **options)


def packed(q, k, v, **options):
    offsets = (torch.arange(len(x) + 1, device=x.device) * x.shape[1] for x in (q, k))
    return headlong.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, **options)


def ranges(q, k, v, **options):
    every_key = indices([[0, 7], [7, k.shape[1]]], q.device).expand(1, q.shape[1], 2, 2)
    return headlong.attention(q, k, v, key_ranges=every_key, **options)


def bias(q, k, v, **options):
    return headlong.attention(q, k, v, bias=q.new_zeros(q.shape[1], k.shape[1]), **options)


def sparse(q, k, v, **options):
    entries = torch.arange(k.shape[:2].numel(), device=q.device).view(len(k), -1).repeat_interleave(q.shape[1], 0)
    return headlong.sparse_attention(*(x.flatten(0, 1) for x in (q, k, v)), entries, **options)


def paged(q, k, v, **options):
    keys = getattr(k, "data", k).shape[1]
    return headlong.paged_attention(q, k, v, indices([keys] * len(q), q.device), causal=False, **options)


def dynamic_scales(q, k, v, **options):
    """A power of two for each row, so that the data stays exact."""
    scales = [torch.exp2(x.float().abs().amax(3, keepdim=True).clamp(min=1e-30).log2().ceil() - 8) for x in (k, v)]
    caches = [headlong.Quantized((x / scale).to(E4M3), scale, True) for x, scale in zip((k, v), scales, strict=True)]
    return paged(q, *caches, **options)


# The route; the sequences, queries, keys and heads on a GPU; and the head dims. Past 512, V is K's first columns.
TRAINED = {
    "short": (dense, (512, 16, 48, 2), (64, 64)),
    "short_packed": (packed, (2048, 16, 16, 2), (64, 64)),
    "wide": (dense, (2, 80, 1100, 2), (512, 512)),
    "ranges": (ranges, (2, 80, 1100, 2), (128, 128)),
    "bias": (bias, (2, 80, 1100, 2), (128, 128)),
    "sparse_latent": (sparse, (2, 6, 1100, 64), (576, 512)),
}
SERVED = {
    "sparse": (sparse, (2, 6, 1100, 16), (128, 128)),
    "latent": (paged, (2, 1, 1100, 128), (576, 512)),
    "latent_few_heads": (paged, (2, 1, 1100, 16), (576, 512)),
    "dynamic_decode": (dynamic_scales, (2, 1, 1100, 4), (128, 128)),
    "dynamic_prefill": (dynamic_scales, (2, 80, 1100, 4), (128, 128)),
}
ROUTES = TRAINED | SERVED
each_kind = pytest.mark.parametrize(
    ("dtype", "lead", "size"),
    [(torch.bfloat16, 40, 1), (torch.float16, 16, 1), (torch.bfloat16, 0, 2.0**118)],
    ids=["sink_bf16", "sink_fp16", "huge"],
)


def draw(backend, name, dtype, lead, size):
    """Numbers that E4M3 holds, times powers of two. Key 0 leads by `lead` nats, in a column that is no value."""
    _, sizes, (dim, value_dim) = ROUTES[name]
    batch, queries, keys, heads = sizes if backend.device == "cuda" else (2, min(sizes[1], 6), 40, 4)
    q, k = randn(batch, queries, heads, dim), randn(batch, keys, 1, dim, seed=1)
    v = k[..., :value_dim] if dim > value_dim else randn(batch, keys, 1, value_dim, seed=2)
    k[:, 0] = v[:, 0] = k[..., -1] = 0
    q[..., -1], k[:, 0, :, -1] = 16, lead * dim**0.5 / 16
    q, k, v = (x.to(E4M3).float() for x in (q, k, v))
    if dim > value_dim:
        q, k = q / size, k * size
    q, k, v = (x.to(backend.device, dtype) for x in (q, k, v * size))
    return q, k, k[..., :value_dim] if dim > value_dim else v


def worst_row(result, exact):
    return ((result.double().reshape(exact.shape) - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


@each_kind
@pytest.mark.parametrize("name", ROUTES)
def test_the_output(backend, name, dtype, lead, size):
    q, k, v = draw(backend, name, dtype, lead, size)
    out = ROUTES[name][0](q, k, v, out_dtype=torch.float32)
    assert worst_row(out, oracle.attention(q, k, v)[0]) < 0.006


@each_kind
@pytest.mark.parametrize("name", TRAINED)
def test_the_gradients_of_the_other_keys(backend, name, dtype, lead, size):
    """In fp16, loss scaling makes `dout` large. That keeps dS in range, but not P."""
    q, k, v = (x.detach().requires_grad_() for x in draw(backend, name, dtype, lead, size))
    out = ROUTES[name][0](q, k, v, out_dtype=torch.float32)
    dout = (4096 if lead else 2**-8) * randn(*q.shape[:3], v.shape[3], dtype=dtype, device=backend.device, seed=3)
    dk, dv = torch.autograd.grad(out, (k, v), dout.view_as(out).float())
    exact = oracle.gradients(dout, q, k, v)
    assert worst_row(dv[:, 1:], exact["v"][:, 1:]) < 0.01
    assert worst_row(dk[:, 1:, :, :-1], exact["k"][:, 1:, :, :-1]) < 0.01
