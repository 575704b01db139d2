"""Of FlashAttention-2's layers, the rotary embedding."""

from headlong.integrations.flash_attn.layers import rotary

__all__ = ["rotary"]
