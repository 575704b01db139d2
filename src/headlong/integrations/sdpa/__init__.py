"""Headlong in place of, or underneath, `torch.nn.functional.scaled_dot_product_attention`."""

from torch.nn.attention import register_flash_attention_impl

from headlong.integrations.sdpa._function import scaled_dot_product_attention
from headlong.integrations.sdpa._operators import Override

__all__ = ["register", "scaled_dot_product_attention"]


def register() -> None:
    """Make `torch.nn.attention.activate_flash_attention_impl("headlong")` work. Nothing changes until that is called.

    On Hopper PyTorch prefers cuDNN to any flash attention, so also call `torch.backends.cuda.enable_cudnn_sdp(False)`.
    """
    register_flash_attention_impl("headlong", register_fn=lambda: Override("CUDA"))
