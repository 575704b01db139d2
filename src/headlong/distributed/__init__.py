"""Attention over a sequence that is split among the ranks of a `torch.distributed` group."""

from headlong.distributed._layout import shard, unshard
from headlong.distributed._ring import ring_attention
from headlong.distributed._ulysses import ulysses_attention

__all__ = ["ring_attention", "shard", "ulysses_attention", "unshard"]
