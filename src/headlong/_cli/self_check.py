"""A short check of one back end against attention in fp64, for `headlong doctor`."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import headlong

_LENGTH, _HEADS, _HEAD_DIM = 200, (4, 2, 2, 4), 64  # the heads of q, k, v and the output's gradient
_LAST_PLACES = 4  # of a 16-bit dtype; in fp32, the same as in fp16, which allows TF32


class WrongResultError(Exception):
    pass


def check(backend: Any, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error of the output, the gradients and a decode, as a share of that tensor's largest value."""
    generator = torch.Generator().manual_seed(0)
    *inputs, dout = (torch.randn(2, _LENGTH, heads, _HEAD_DIM, generator=generator).to(dtype) for heads in _HEADS)

    exact = [x.double().requires_grad_() for x in inputs]
    q, k, v = (x.transpose(1, 2) for x in exact)
    out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    expected = out, *torch.autograd.grad(out, exact, dout.double()), out[:, -1:]

    q, k, v = (x.to(device).requires_grad_() for x in inputs)
    with headlong.use_backend(backend):
        out = headlong.attention(q, k, v, causal=True)
        gradients = torch.autograd.grad(out, (q, k, v), dout.to(device))
        lengths = torch.full((2,), _LENGTH, device=device)
        decoded = headlong.paged_attention(q.detach()[:, -1:], k.detach(), v.detach(), lengths)

    limit, errors = _LAST_PLACES * max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps), []
    names = "the output", "dq", "dk", "dv", "a decode"
    for name, found, wanted in zip(names, (out, *gradients, decoded), expected, strict=True):
        errors.append(((found.cpu().double() - wanted).abs().max() / wanted.abs().max()).item())
        if not errors[-1] <= limit:
            raise WrongResultError(f"{name} is off by {errors[-1]:.1e}, and the limit is {limit:.1e}")
    return max(errors)
