"""What FlashAttention's documentation says its functions compute, one sequence at a time. Shares no code with src."""

import math

import torch

from tests.oracle import unit_in_last_place

E4M3 = torch.float8_e4m3fn


def attend(q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, attention_chunk=0, **extra):
    """`[Sq, H, D]` over `[Sk, Hkv, D]`, in their dtype. Gives the output, and the LSE with `-inf` for an empty row."""
    qv, slopes = extra.pop("qv", None), extra.pop("alibi_slopes", None)
    assert not extra
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores, width = torch.einsum("ihd,jhd->hij", q, k), q.shape[2]
    if qv is not None:
        scores, width = scores + torch.einsum("ihd,jhd->hij", qv, v), width + qv.shape[2]
    scores = scores * (width**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    plain, i, j = scores, torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * (i - j).abs()).to(scores.dtype)
    hidden = (j > i) & causal
    if window_size[0] >= 0:
        hidden = hidden | (j < i - window_size[0])
    if window_size[1] >= 0:
        hidden = hidden | (j > i + window_size[1])
    if attention_chunk:
        hidden = hidden | (i // attention_chunk != j // attention_chunk)
    empty = hidden.all(1, keepdim=True)
    p = scores.masked_fill(hidden & ~empty, -math.inf).softmax(-1).masked_fill(empty, 0)
    if slopes is not None and (causal or window_size[1] == 0) and window_size[0] < 0:
        scores = plain + slopes[:, None, None] * j  # version 2's causal kernel, in which only the LSE shows it
    return torch.einsum("hij,jhd->ihd", p, v), scores.detach().masked_fill(hidden, -math.inf).logsumexp(-1)


def turn(x, cos, sin, positions, interleaved):
    """RoPE of `[S, H, D]` as a product of complex numbers."""
    half = cos.shape[1]
    pairs = torch.arange(2 * half).view(half, 2).T if interleaved else torch.arange(2 * half).view(2, half)
    factors = torch.complex(cos.cpu().double(), sin.cpu().double())[positions, None]
    product = torch.complex(x[..., pairs[0]].double(), x[..., pairs[1]].double()) * factors
    turned = x.clone()
    turned[..., pairs[0]], turned[..., pairs[1]] = product.real.to(x.dtype), product.imag.to(x.dtype)
    return turned


def assert_accurate(ours, exact, plain):
    """The promise in docs/api.md, where `plain` is the reference in the inputs' dtype."""
    assert ours.shape == exact.shape
    assert ours.dtype == plain.dtype
    largest = exact.abs().max().item()
    error = 2**-44 * largest if ours.dtype == torch.float64 else (plain.double() - exact).abs().max().item()
    bound = 3 * error + 4 * unit_in_last_place(largest, ours.dtype)
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=0, atol=bound)


def assert_lse(ours, exact, empty, tolerance):
    assert ours.dtype in (torch.float32, torch.float64)
    torch.testing.assert_close(
        ours.cpu().double(), exact.masked_fill(exact == -math.inf, empty), rtol=0, atol=tolerance
    )


class Draw:
    """Seeded inputs for a back end: in fp64 on the CPU, so that the smallest slip shows, and in bf16 on a GPU."""

    def __init__(self, backend):
        self.device, self.generator = backend.device, torch.Generator().manual_seed(0)
        self.dtype = torch.float64 if self.device == "cpu" else torch.bfloat16

    def __call__(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(dtype or self.dtype).to(self.device)

    def positive(self, *shape):
        return (0.25 + torch.rand(shape, generator=self.generator)).to(self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.integers([0, *lengths]).cumsum(0, dtype=torch.int32)

    def tables(self, positions=64, rotary_dim=32, dtype=None):
        angles = 3 * self(positions, rotary_dim // 2, dtype=torch.float32)
        return angles.cos().to(dtype or self.dtype), angles.sin().to(dtype or self.dtype)
