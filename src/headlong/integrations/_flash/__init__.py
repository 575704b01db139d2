"""What FlashAttention-2's and -3's interfaces share."""
