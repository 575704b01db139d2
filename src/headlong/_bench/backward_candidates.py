"""Each implementation's backward pass. All run the same way: through autograd, from one forward pass that is kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import (
    CANDIDATES,
    DETERMINISTIC,
    OURS,
    Bound,
    bind_flash_attention,
    bind_headlong,
    explain_on,
)
from headlong._bench.problems import Inputs, Problem
from headlong._core import torch_compat

Forward = Callable[[Problem, Inputs], Bound]

FORWARDS: dict[str, Forward] = {
    **CANDIDATES,
    f"cuda{DETERMINISTIC}": partial(bind_headlong, "cuda", deterministic=True),
    "fa3": partial(bind_flash_attention, ("flash_attn_interface",)),  # the `fa3-fwd` package has no backward
}


def bind_backward(bind_forward: Forward, problem: Problem, inputs: Inputs, dout: Tensor) -> Bound:
    """The call gives `(dq, dk, dv)`. Autograd runs it on the stream that is current now."""
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    forward = bind_forward(problem, Inputs(q, k, v, inputs.offsets))

    @contextmanager
    def context() -> Iterator[None]:
        config = torch_compat.partitioner_config()
        # A compiled backward must leave its saved tensors for the next call, and take `dout` without a copy.
        compiled = config.patch(donated_buffer=False, guess_tangent_strides_as_outputs=True)
        # Settings belong to a thread, so the backward stays on this one.
        with forward.context(), compiled, torch.autograd.set_multithreading_enabled(False):
            yield

    with context():
        out = forward.output(forward.call())
    return Bound(partial(torch.autograd.grad, out, (q, k, v), dout, retain_graph=True), context)


def explain_backward(name: str, problem: Problem, inputs: Inputs, dout: Tensor) -> str | None:
    """How one of ours runs the backward pass, unless it declines. None for a peer."""
    if (backend := name.removesuffix(DETERMINISTIC)) not in OURS:
        return None
    lse = torch.empty_like(dout[..., 0].mT, dtype=torch.float32, memory_format=torch.contiguous_format)
    call = partial(headlong.attention_backward, dout, *inputs[:3], dout, lse, cu_seqlens_q=inputs.offsets)
    return explain_on(
        backend, partial(call, causal=problem.causal, window=problem.window, deterministic=name != backend)
    )
