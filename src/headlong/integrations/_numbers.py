"""PyTorch's operators, and so FlashAttention's, take a tensor wherever they want a number."""

from typing import Any

import torch
from torch import Tensor


def on_host(name: str, value: Any) -> Any:
    """A tensor's one number or its list of them, and anything else as it is."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, and it is read as a plain number; detach it")
    return value.item() if value.numel() == 1 else value.tolist()
