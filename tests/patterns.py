"""Masks and score functions that people write, by name, for the tables of cases."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, or_masks


def _documents(length, generator):
    """The start and end of each token's document, of which there are about five."""
    cuts = torch.cat([torch.tensor([0, length]), torch.randint(length + 1, (4,), generator=generator)]).sort().values
    own = torch.searchsorted(cuts, torch.arange(length), right=True)
    return cuts[own - 1], cuts[own]


def _ranges_of(name, queries, keys, generator):
    """[queries, R, 2]. The last query sits on the last key."""
    p = torch.arange(queries) + keys - queries
    if name == "documents":
        pairs = [tuple(side[p.clamp(min=0)] for side in _documents(max(keys, 1), generator))]
    elif name == "prefix":
        pairs = [(0, p.clamp(min=keys // 3) + 1)]
    elif name == "shared_prompt":
        pairs = [(p // 50 * 50, p + 1), (0, (p + 1).clamp(max=keys // 5))]
    elif name == "first_and_window":
        pairs = [(0, 4), (p - 40, p + 1)]
    elif name == "few":  # most queries see nothing, and most keys go unseen
        pairs = [(keys // 2, torch.where(p % 97 < 3, keys // 2 + 5, 0))]
    elif name == "halves":  # which meet inside a tile
        pairs = [(keys // 2 + 1, 2**31 - 1), (-(2**31), keys // 2 + 1)]
    else:  # empty, inverted, overlapping and outside the keys
        assert name == "random"
        starts = torch.randint(-30, keys + 30, (4, queries), generator=generator)
        pairs = zip(starts, starts + torch.randint(-20, 60, (4, queries), generator=generator), strict=True)
    sides = [torch.stack([torch.as_tensor(side).expand(queries) for side in pair], 1) for pair in pairs]
    return torch.stack(sides, 1)


def key_ranges(name, lengths, generator, margins=None):
    """For sequences of these (queries, keys): [B, Sq, R, 2], or with `margins` packed, with garbage in those rows."""
    parts = [_ranges_of(name, *each, generator) for each in lengths]
    if margins is None:
        return torch.stack(parts[:1] if name == "prefix" else parts)
    before, after = (torch.randint(-99, 999, (rows, *parts[0].shape[1:]), generator=generator) for rows in margins)
    return torch.cat([before, *parts, after])


def causal(b, h, i, j):
    return i >= j


def mask_mod(name, batch, length, generator, device):
    half = length // 2
    if name == "documents":
        document = torch.stack([_documents(length, generator)[0] for _ in range(batch)]).to(device)
        return and_masks(causal, lambda b, h, i, j: document[b, i] == document[b, j])
    if name == "prefix":
        prefix = torch.randint(length, (batch,), generator=generator).to(device)
        return or_masks(causal, lambda b, h, i, j: j < prefix[b])

    def block_diffusion(b, h, i, j):  # noisy tokens, then their clean copies
        own, other = i % half // 16, j % half // 16
        noisy = torch.where(j < half, own == other, own > other)
        return torch.where(i < half, noisy, (j >= half) & (own >= other))

    def video(b, h, i, j):
        near = [((i // size % count) - (j // size % count)).abs() <= 1 for size, count in ((1, 6), (6, 10), (60, 99))]
        return near[0] & near[1] & near[2]

    return {
        "causal": causal,
        "shared_prompt": lambda b, h, i, j: (j <= i) & ((j < length // 5) | (i // 50 == j // 50)),
        "block_diffusion": block_diffusion,
        "neighbourhood": lambda b, h, i, j: ((i // 20 - j // 20).abs() <= 2) & ((i % 20 - j % 20).abs() <= 3),
        "video": video,
        "dilation": lambda b, h, i, j: ((i - j) % 3 == 0) & (torch.abs(i - j) < 150),
        "by_head": lambda b, h, i, j: (j <= i) & (i - j < 20 << h % 4),
        "few": lambda b, h, i, j: (i % 197 < 2) & (j // 8 == 20 + h),
    }[name]


def block_mask(name, batch, heads, queries, keys, generator, device):
    """A name may end in the size of its blocks, as in "causal/64". "listed" ones are drawn, and not found."""
    name, _, size = name.partition("/")
    sizes = tuple(map(int, size.split("x"))) * (1 + ("x" not in size)) if size else (128, 128)
    if not name.startswith("listed"):
        function = mask_mod(name, batch, max(queries, keys), generator, device)
        own = batch if name in ("documents", "prefix") else None, heads if name in ("by_head", "few") else None
        return create_block_mask(function, *own, queries, keys, device=device, BLOCK_SIZE=sizes)

    # As sparse video attention lists its top-k blocks. Partial blocks then show whether `mask_mod` stays inside them.
    shape = batch, heads, -(-queries // sizes[0]), -(-keys // sizes[1])
    order = torch.rand(shape, generator=generator).argsort(3).int()
    lists = [torch.randint(shape[3] // 2 + 2, shape[:3], generator=generator).clamp(max=shape[3]).int(), order]
    function = None
    if name == "listed_with_function":
        lists += [(shape[3] - lists[0]).clamp(max=1), order.flip(3)]
        function = mask_mod("dilation", batch, keys, generator, device)
    options = {"BLOCK_SIZE": sizes, "mask_mod": function, "seq_lengths": (queries, keys)}
    return BlockMask.from_kv_blocks(*(each.to(device) for each in lists), **options)


@dataclass(frozen=True)
class ScoreMod:
    """A `score_mod` whose `table` may need a gradient."""

    formula: Any
    table: torch.Tensor | None

    def __call__(self, score, b, h, i, j):
        return self.formula(self.table, score, b, h, i, j)

    def with_table(self, table):
        return replace(self, table=table)


def _buckets(table, s, b, h, i, j):
    """T5's, but with no edge at which a rounding could choose the bucket."""
    distance = (i - j).abs()
    far = 4 + (torch.log(distance.clamp(min=4) / 3.9) / math.log(20) * 4).long()
    return s + table[torch.where(distance < 4, distance, far.clamp(max=7)) + 8 * (j > i), h]


def score_mod(name, batch, heads, generator, device):
    shape, formula = {
        "relative": ((heads, 65), lambda table, s, b, h, i, j: s + table[h, (i - j).clamp(-32, 32)]),
        "buckets": ((16, heads), _buckets),
        "gain": ((batch, heads), lambda table, s, b, h, i, j: s * (1 + table[b, h] / 8)),
        "of_keys": ((41,), lambda table, s, b, h, i, j: s + table[j % 41] * (table[i % 41] > 0)),
        "alibi": (None, lambda table, s, b, h, i, j: s - torch.exp2(-(h + 2.0)) * (i - j).abs()),
        "hiding": (None, lambda table, s, b, h, i, j: torch.where((i % 7 > 0) & (j % 5 > b), s, -math.inf)),
    }[name]
    return ScoreMod(formula, shape and torch.randn(shape, generator=generator).to(device))
