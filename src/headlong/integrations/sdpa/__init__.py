"""Headlong in place of, or underneath, `torch.nn.functional.scaled_dot_product_attention`."""

from torch.nn import attention as _attention

from headlong.integrations.sdpa import _operators
from headlong.integrations.sdpa._function import scaled_dot_product_attention

__all__ = ["register", "scaled_dot_product_attention"]


def register() -> None:
    """Make `torch.nn.attention.activate_flash_attention_impl("headlong")` work. Nothing changes until that is called.

    On Hopper PyTorch prefers cuDNN to any flash attention, so also call `torch.backends.cuda.enable_cudnn_sdp(False)`.
    """
    _attention.register_flash_attention_impl("headlong", register_fn=lambda: _operators.Override("CUDA"))
