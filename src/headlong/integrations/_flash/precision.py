"""FlashAttention's kernels ignore autocast, so bf16 under the default fp16 autocast keeps its range."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def own_precision(q: Tensor, *others: Tensor) -> AbstractContextManager[Any]:
    """Leaves to autocast only what FlashAttention would refuse: fp32, and a mix of dtypes."""
    if all(isinstance(tensor, Tensor) and tensor.dtype == q.dtype != torch.float32 for tensor in (q, *others)):
        return without_autocast(q)
    return nullcontext()
