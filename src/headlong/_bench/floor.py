"""The floor of a decode: reading its cache, or a model's weights, once in address order, and doing nothing else."""

from collections.abc import Callable

import torch
from torch import Tensor

from headlong._bench.candidates import Bound, Unavailable, import_any
from headlong._bench.paged_candidates import rotating
from headlong._bench.problems import PagedInputs, PagedProblem
from headlong._bench.reference import WrongOutput

_PASSES = 8


def bind_floor(problem: PagedProblem, inputs: PagedInputs) -> Bound:
    """Bind a call that adds up the cache as 32-bit words. A right checksum shows that it reads them all."""
    if problem.window:
        raise Unavailable("a window reads only part of the cache")
    if problem.latent:  # the values are among the keys
        inputs = inputs._replace(caches=[k.view(2, -1).unbind() for k, _ in inputs.caches])
    return _checked(rotating(inputs, _reader(inputs.q.device)), *inputs.caches[0])


def bind_weight_floor(size: int, device: torch.device) -> Bound:
    """Read `size` bytes as a few passes over one buffer, which spares memory and on a GPU is still far past any L2."""
    read, generator = _reader(device), torch.Generator(device).manual_seed(0)
    words = size // (32 * _PASSES) * 4  # in each half; a whole number of 16-byte loads
    first, second = torch.empty(2, words, dtype=torch.int32, device=device).random_(generator=generator)
    return _checked(Bound(lambda: [read(first, second) for _ in range(_PASSES)][-1]), first, second)


def _reader(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    if device.type != "cuda":
        return _add_words
    import_any(("triton",))
    from headlong._bench.floor_kernel import add_words

    return add_words


def _checked(bound: Bound, first: Tensor, second: Tensor) -> Bound:
    if bound.call().sum(dtype=torch.int32) != _add_words(first, second):
        raise WrongOutput("its checksum is not that of the bytes")
    return bound


def _add_words(k: Tensor, v: Tensor) -> Tensor:
    return k.view(torch.int32).sum(dtype=torch.int32) + v.view(torch.int32).sum(dtype=torch.int32)
