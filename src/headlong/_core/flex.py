"""FlexAttention's `BlockMask` and `score_mod`, as parts of a `Spec`: plain tensors, numbers and text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._core import checks
from headlong._core.functions.graph import BATCH, HEAD, Graph, Node
from headlong._core.functions.lowering import lower
from headlong._core.functions.tracing import IDENTITY, trace
from headlong._core.limits import BLOCK_MULTIPLE, INDEX_DTYPES, MAX_LENGTH, lse_dtype
from headlong._core.records import check_data

HIDDEN, PARTIAL, FULL = range(3)  # a block's states

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class Blocks(NamedTuple):
    """A `BlockMask`, or with the defaults none. B and H may be 1.

    Full blocks are seen, `mask_mod` decides in partial ones, and the others are hidden. A count is clamped to its row
    of indices, an index that names no block is skipped, and a block in both lists is full.
    """

    partial_counts: Tensor | None = None  # [B, H, rows of blocks]
    partial_indices: Tensor | None = None  # [B, H, rows of blocks, any]
    full_counts: Tensor | None = None  # likewise, or both None
    full_indices: Tensor | None = None
    queries: int | None = None  # in a block
    keys: int | None = None
    mask_mod: str | None = None  # traced

    @classmethod
    def checked(cls, traced: tuple[Any, ...], q: Tensor, k: Tensor) -> "Blocks":
        *lists, sizes, lengths, mask_mod = traced
        if len(sizes) != 2 or not all(size > 0 and size % BLOCK_MULTIPLE == 0 for size in sizes):
            raise ValueError(f"mask has blocks of {sizes}; both sides must be multiples of {BLOCK_MULTIPLE}")
        (batch, queries, heads, _), keys = q.shape, k.shape[1]
        if lengths[0] != queries or lengths[1] != keys:
            raise ValueError(
                f"mask was made for {lengths[0]} queries and {lengths[1]} keys; q has {queries} and k has {keys}"
            )
        rows = (queries + sizes[0] - 1) // sizes[0]
        for place in (0,) if lists[2] is None and lists[3] is None else (0, 2):
            counts, indices = (
                checks.check_tensor(f"mask.{_LISTS[each]}", lists[each], INDEX_DTYPES, q.device)
                for each in (place, place + 1)
            )
            meaning = "[batch, heads, rows of blocks]"
            checks.check_broadcast(f"mask.{_LISTS[place]}", counts, meaning, (batch, heads, rows))
            if counts.dim() == 0 or counts.shape[-1] != rows or indices.shape[:-1] != counts.shape:
                raise ValueError(
                    f"mask.{_LISTS[place]} and mask.{_LISTS[place + 1]} have shapes {list(counts.shape)} and "
                    f"{list(indices.shape)}; they must be {meaning}, with {rows} rows, and that with one more dimension"
                )
            if counts.dim() < 3:
                lists[place : place + 2] = [x[(None,) * (3 - counts.dim())] for x in (counts, indices)]
        return cls(*lists, min(sizes[0], MAX_LENGTH), min(sizes[1], MAX_LENGTH), mask_mod)  # type: ignore[call-arg]

    @property
    def given(self) -> bool:
        return self.partial_counts is not None

    @property
    def function(self) -> Graph | None:
        """The `mask_mod`, unless it keeps every key, as FlexAttention's default does."""
        graph = None if self.mask_mod is None else lower(self.mask_mod)
        return None if graph is None or graph.nodes[graph.result] == Node("constant", "bool", value=1) else graph

    def lists(self) -> list[tuple[Tensor, Tensor]]:
        """Return the counts and indices of the partial blocks, and then of any full ones."""
        pairs = (self.partial_counts, self.partial_indices), (self.full_counts, self.full_indices)
        return [(counts, indices) for counts, indices in pairs if counts is not None and indices is not None]

    def shape(self, keys: int) -> tuple[int, int, int, int]:
        """Return that of `states`."""
        assert self.keys is not None
        batch, heads, rows = map(max, zip(*(counts.shape for counts, _ in self.lists()), strict=True))
        return batch, heads, rows, -(-keys // self.keys)

    def varies(self) -> tuple[bool, bool]:
        """Say whether sequences may have different masks, and whether heads may."""
        function = self.function
        batch, heads = (
            any(counts.shape[axis] > 1 for counts, _ in self.lists())
            or (function is not None and function.reads(index))
            for axis, index in enumerate((BATCH, HEAD))
        )
        return batch, heads

    def states(self, keys: int) -> Tensor:
        """Return each block's state, uint8 [B, H, rows of blocks, columns of blocks]."""
        *leading, columns = self.shape(keys)
        states = self.lists()[0][0].new_full((*leading, columns + 1), HIDDEN, dtype=torch.uint8)  # with a spare column
        for state, (counts, indices) in enumerate(self.lists(), PARTIAL):
            counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            named = indices.where(counted & (indices >= 0) & (indices < columns), columns)
            states.scatter_(3, named.long().expand(*leading, -1), state)
        return states[..., :columns]


class Captured(NamedTuple):
    """The tensors that a call's functions read, by number. Each has a field, since autograd sees into no list."""

    tensor0: Tensor | None = None
    tensor1: Tensor | None = None
    tensor2: Tensor | None = None
    tensor3: Tensor | None = None
    tensor4: Tensor | None = None
    tensor5: Tensor | None = None
    tensor6: Tensor | None = None
    tensor7: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def spans(self, wanted: int) -> dict[int, slice]:
        """Say where the gradient of each tensor whose bit is set lies in a vector of them all."""
        spans, start = {}, 0
        for number, tensor in enumerate(self):
            if tensor is not None and wanted >> number & 1:
                spans[number] = slice(start, start := start + tensor.numel())
        return spans


NO_BLOCKS, NOTHING_CAPTURED = Blocks(), Captured()


def traced(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace any `BlockMask` and `score_mod` with the argument `traced`, of types that the launch cache knows.

    That is what `Blocks.checked` takes or None, the `score_mod` as text or None, and the captured tensors.
    """
    mask, score_mod = arguments.get("mask"), arguments.get("score_mod")
    if score_mod is None and (mask is None or isinstance(mask, Tensor)):
        return arguments
    q, blocks = check_data("q", arguments["q"]), None
    captured: list[Tensor] = []
    if score_mod is not None:
        score_mod = trace("score_mod", score_mod, lse_dtype(q.dtype), q.device, captured, (q, arguments["k"]))
        if score_mod == IDENTITY:  # which transformers passes for a model that needs none
            score_mod = None
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import BlockMask  # slow to import, unless the caller has one

        if not isinstance(mask, BlockMask):
            raise checks.wrong_type("mask", mask, "a tensor or a BlockMask")
        mask_mod = trace("mask_mod", mask.mask_mod, lse_dtype(q.dtype), q.device, captured)
        sizes = tuple(mask.BLOCK_SIZE), tuple(mask.seq_lengths)
        blocks, mask = (*(getattr(mask, name) for name in _LISTS), *sizes, mask_mod), None
    return {**arguments, "mask": mask, "score_mod": None, "traced": (blocks, score_mod, tuple(captured))}
