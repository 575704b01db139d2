"""Headlong as an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from headlong.integrations.transformers._layer import attend
from headlong.integrations.transformers._mask import make_mask

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="headlong"` work. Models that ask for another are untouched."""
    AttentionInterface.register("headlong", attend)
    # Without a mask function of the same name, transformers would drop the padding.
    AttentionMaskInterface.register("headlong", make_mask)
