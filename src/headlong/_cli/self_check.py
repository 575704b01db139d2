"""A short check of one back end against attention in fp64, for `headlong doctor`."""

from typing import Any

import torch

import headlong
from headlong._bench.problems import Problem
from headlong._bench.reference import GradientReference, Reference, WrongOutput

_PROBLEM = Problem((200, 200), heads=4, kv_heads=2, head_dim=64)


class WrongResultError(Exception):
    pass


def check(backend: Any, device: torch.device, dtype: torch.dtype) -> float:
    """Return the relative L2 error of the worst row of the output, the gradients and a decode."""
    inputs = _PROBLEM.draw(torch.device("cpu"), dtype)
    dout = torch.randn(inputs.q.shape, generator=torch.Generator().manual_seed(1)).to(dtype)

    q, k, v = (x.to(device).detach().requires_grad_() for x in inputs[:3])
    with headlong.use_backend(backend):
        out: Any = headlong.attention(q, k, v, causal=True)
        gradients = [x.cpu() for x in torch.autograd.grad(out, (q, k, v), dout.to(device))]
        lengths = torch.tensor(_PROBLEM.lengths, device=device)
        decoded: Any = headlong.paged_attention(q.detach()[:, -1:], k.detach(), v.detach(), lengths)

    precision = torch.float16 if dtype == torch.float32 else dtype  # which allows TF32
    reference, out = Reference(_PROBLEM, inputs), out.detach().cpu()
    try:
        return max(
            reference.check(out, precision),
            GradientReference(_PROBLEM, inputs, dout).check(gradients, precision),
            reference.check(torch.cat([out[:, :-1], decoded.cpu()], 1), precision, name="a decode"),
        )
    except WrongOutput as error:
        raise WrongResultError(str(error)) from None
