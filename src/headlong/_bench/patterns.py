"""Masks that are more than a causal window, each as a function and, where they can say it, as ranges of keys."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Form = Literal["blocks", "ranges", "dense"]


class Pattern(NamedTuple):
    """The reference reads only `sees`, so it checks `ranges` too."""

    sees: Callable[[Tensor, Tensor], Tensor]  # whether query i sees key j
    ranges: Callable[[Tensor], Sequence[tuple[Tensor | int, Tensor | int]]] | None = None  # of query i

    def options(self, form: Form, length: int, device: torch.device) -> dict[str, Any]:
        """Return the keyword of `attention` that gives the mask in this form."""
        if form == "blocks":
            from torch.nn.attention.flex_attention import create_block_mask  # slow to import

            sees = self.sees
            return {"mask": create_block_mask(lambda b, h, i, j: sees(i, j), None, None, length, length, device)}
        places = torch.arange(length, dtype=torch.int32, device=device)
        if form == "dense":
            return {"mask": self.sees(places[:, None], places)[None, None]}
        assert self.ranges is not None
        sides = [torch.zeros_like(places) + side for pair in self.ranges(places) for side in pair]
        return {"key_ranges": torch.stack(sides, 1).view(1, length, -1, 2)}


CAUSAL = Pattern(lambda i, j: j <= i, lambda i: [(0, i + 1)])


def prefix_lm(prefix: int) -> Pattern:
    return Pattern(lambda i, j: (j <= i) | (j < prefix), lambda i: [(0, (i + 1).clamp(min=prefix))])


def shared_prompt(prompt: int, answer: int) -> Pattern:
    """Causal answers of one length, which see the prompt and not each other."""
    return Pattern(
        lambda i, j: (j <= i) & ((j < prompt) | (i // answer == j // answer)),
        lambda i: [(0, (i + 1).clamp(max=prompt)), (i // answer * answer, i + 1)],
    )


def block_diffusion(half: int, size: int) -> Pattern:
    """Noisy tokens, and then their clean copies. Each sees its own block, and the clean blocks before that."""

    def sees(i: Tensor, j: Tensor) -> Tensor:
        return (i // size == j // size) | ((j >= half) & (j % half // size < i % half // size))

    return Pattern(
        sees, lambda i: [(i // size * size, i // size * size + size), (half, half + i % half // size * size)]
    )


def neighbourhood(width: int, reach: int) -> Pattern:
    """A square around each pixel of an image, which takes a range for each of its rows."""
    return Pattern(lambda i, j: ((i // width - j // width).abs() <= reach) & ((i % width - j % width).abs() <= reach))
