"""The tensors that a caller gives a pass to fill."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from headlong._core import checks, torch_compat
from headlong._core.limits import FLOAT_DTYPES


def check(name: str, destination: Tensor | None, meaning: str, shape: tuple[int, ...], device: torch.device) -> None:
    if destination is not None:
        checks.check_tensor(name, destination, FLOAT_DTYPES, device)
        checks.check_shape(name, destination, meaning, shape)
        checks.check_writable(name, destination)


def check_out(out: Tensor | None, q: Tensor, v: Tensor) -> None:
    if out is not None:
        check("out", out, "q's, with the head dim of v", (*q.shape[:-1], v.shape[-1]), q.device)


def check_gradients(destinations: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> None:
    """Those for dq, dk and dv, and q, k and v."""
    for name, destination, tensor in zip("qkv", destinations, inputs, strict=True):
        check(f"d{name}", destination, f"that of {name}", tensor.shape, tensor.device)
    for (first, a), (second, b) in combinations(zip(("dq", "dk", "dv"), destinations, strict=True), 2):
        if a is None or b is None or a.numel() == 0 or b.numel() == 0:
            continue
        if a is b or (
            not torch.compiler.is_compiling() and torch_compat.share_storage(a, b) and _start(a) == _start(b)
        ):
            raise ValueError(f"{second} lies where {first} does; each gradient must have its own memory")


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def fill(destination: Tensor | None, result: Tensor) -> Tensor:
    return result if destination is None else destination.copy_(result)
