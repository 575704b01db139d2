"""The floor of a decode: reading its cache once, in address order, and doing nothing else."""

import torch
from torch import Tensor

from headlong._bench.candidates import Bound, import_any
from headlong._bench.paged_candidates import rotating
from headlong._bench.paged_problems import PagedInputs
from headlong._bench.reference import WrongOutput

FLOOR = "floor"


def bind_floor(inputs: PagedInputs) -> Bound:
    """Its call adds up the cache as 32-bit words, and a right total shows that it reads them all."""
    add_words = _add_words
    if inputs.q.is_cuda:
        import_any(("triton",))
        from headlong._bench.floor_kernel import add_words
    bound = rotating(inputs, add_words)
    if bound.call().sum(dtype=torch.int32) != _add_words(*inputs.caches[0]):
        raise WrongOutput("its checksum is not the cache's")
    return bound


def _add_words(k: Tensor, v: Tensor) -> Tensor:
    return k.view(torch.int32).sum(dtype=torch.int32) + v.view(torch.int32).sum(dtype=torch.int32)
