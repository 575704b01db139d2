"""The mask function. It runs once a forward pass, and puts the mask in the terms that the fastest kernels take."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from headlong._core import torch_compat
from headlong.integrations.transformers._deferred import to_host
from headlong.integrations.transformers._pattern import Pattern, recognise

_OPAQUE = (
    'attn_implementation="headlong" cannot serve this model, which computes with attention_mask in code of its own; '
    'use "sdpa" or "eager"'
)


class ForwardPass:
    """The packed documents in the arguments of a model's `forward`."""

    def __init__(self, config: object, length: int, cross: bool) -> None:
        self.config, self.length = config, length
        self.cross = cross  # whether its bidirectional masks may be for cross-attention
        self.positions: Tensor | None = None
        self.starts: Tensor | None = None  # which tokens after the first of a row start a document, [B or 1, S - 1]
        self.offsets: tuple[Tensor, Tensor | None] | None = None  # `cu_seq_lens_q` and `cu_seq_lens_k`
        self.packed: bool | Tensor = False  # whether a row has several documents; a tensor where it cannot be read
        self.separated = False  # whether a mask has taken them in


# `forward_pass` is the innermost model's. The compiler can trace this, but not a `ContextVar`.
running = threading.local()
running.forward_pass = None  # or a compiled function would guard on its absence, and compile again


class Mask:
    """Travels through the model in place of the 4-D mask, and holds the arguments of `headlong.attention`.

    It is no tensor, even when it holds a dense mask: a model with attention code of its own would add a boolean tensor
    to its scores without complaint. Such a model gets an error instead.
    """

    ndim = 4

    def __init__(self, batch: int, queries: int, keys: int) -> None:
        self.shape = (batch, 1, queries, keys)
        self.window: tuple[int | None, int | None] = (None, None)
        self.q_offset: int | Tensor = 0
        self.key_start: Tensor | None = None
        self.key_end: Tensor | None = None
        self.dense: Tensor | None = None  # boolean, broadcasts to `shape`
        self.documents: Tensor | None = None  # offsets into the B * S tokens, where no other tensor above is set
        self.offsets: tuple[Tensor, Tensor | None] | None = None  # `cu_seq_lens_q` and `_k`, for layers that get none
        self.padding: Tensor | None = None  # the 2-D mask that this was made from
        self.bidirectional = False
        self.chunked = False  # whether the documents are cut into chunks, which `cu_seq_lens_q` would undo
        self.separated = False  # whether it was made or changed for the documents of a `ForwardPass`
        self.may_hold_documents = False  # until the model or its first layer has looked at the position ids
        self.offsets_checked = False  # whether a layer has looked at `cu_seq_lens_q`
        # In a compiled graph, on the CPU: how many of `documents` count, or else whether `dense` is needed. If it
        # is not, the window and the key range say the same.
        self.host_value: Tensor | None = None

    def unpadded_copy(self) -> "Mask":
        copy = Mask(self.shape[0], self.shape[2], self.shape[3])
        copy.window, copy.q_offset, copy.dense = self.window, self.q_offset, self.dense
        return copy

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_OPAQUE} (it asked for attention_mask.{name})")

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(_OPAQUE)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise ValueError(_OPAQUE)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse
    __getitem__ = __invert__ = __and__ = __or__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    # `mask == 0` would otherwise be False, and mask nothing.
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **others: Any,
) -> Mask:
    """The offsets are the positions, in the whole sequence, of the first query and key that the layers will get."""
    if isinstance(attention_mask, Mask):  # `generate` made it already, ahead of a compiled forward pass
        return attention_mask
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; it must have 2 or 4 dimensions")

    mask = Mask(batch_size, q_length, kv_length)
    mask.may_hold_documents = attention_mask is None and q_length > 1
    # The difference is a new tensor, which matters: a static cache moves its own on before the first layer attends.
    offset = q_offset - kv_offset
    mask.q_offset = offset.to(torch.int32).expand(batch_size).contiguous() if isinstance(offset, Tensor) else offset

    mask.padding, mask.bidirectional = attention_mask, "allow_is_bidirectional_skip" in others
    forward_pass = getattr(running, "forward_pass", None)
    starts = None if forward_pass is None else _take_documents(mask, forward_pass)

    pattern = recognise(mask_function)
    uncached = isinstance(q_offset, int) and not q_offset and not kv_offset
    if pattern is not None and (pattern.documents or pattern.positions):
        whole = attention_mask is None and q_length == kv_length and uncached
        # transformers asks for vmap whenever a model adds parts of its own.
        stock = others.get("use_vmap") is False
        found = _document_starts(pattern, (batch_size, q_length), stock) if whole else None
        if found is None:
            pattern = None
        else:
            starts = found if starts is None else found | starts.to(found.device)
    if pattern is not None and pattern.chunks:
        if starts is None or not uncached:
            pattern = None
        else:
            starts, mask.chunked = _chunk_starts(starts, pattern), True

    if pattern is None:
        others.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        sizes: dict[str, Any] = {"q_offset": q_offset, "kv_offset": kv_offset, **others}
        mask.dense = sdpa_mask(
            batch_size, q_length, kv_length, mask_function=mask_function, attention_mask=attention_mask, **sizes
        )
    else:
        mask.window = (min(pattern.lefts) if pattern.lefts else None, min(pattern.rights) if pattern.rights else None)
        if (padding := prepare_padding_mask(attention_mask, kv_length, kv_offset)) is not None:
            _set_padding(mask, padding[:, kv_offset : kv_offset + kv_length].bool())
    if starts is not None:
        _split(mask, starts.to(others.get("device") or starts.device))
    return mask


def separate(mask: Mask, forward_pass: ForwardPass) -> None:
    """Keep apart the documents of a pass, in a mask that was made before it."""
    if mask.separated:
        forward_pass.separated = True
    elif (starts := _take_documents(mask, forward_pass)) is not None:
        _split(mask, starts)


def _take_documents(mask: Mask, forward_pass: ForwardPass) -> Tensor | None:
    """If the mask is for the pass's self-attention, give it the offsets, or return the starts to split it at."""
    batch, _, queries, keys = mask.shape
    starts = forward_pass.starts
    if queries != forward_pass.length or (mask.bidirectional and (forward_pass.cross or keys != queries)):
        return None
    if starts is not None and starts.shape[0] not in (1, batch):
        return None
    mask.offsets, mask.may_hold_documents = forward_pass.offsets, False
    mask.separated = forward_pass.separated = forward_pass.packed is not False
    return None if starts is None else starts.expand(batch, -1)


def _chunk_starts(starts: Tensor, pattern: Pattern) -> Tensor:
    """Return `starts` with every chunk as a document. Chunks count from their document's first token."""
    places = torch.arange(1, starts.shape[1] + 1, device=starts.device)
    firsts = (starts * places).cummax(1).values
    for size, left_padding in pattern.chunks:
        starts = starts | ((places - firsts.maximum(left_padding[:, None].to(starts.device))) % size == 0)
    return starts


def can_read(tensor: Tensor) -> bool:
    """Return whether the host may wait for the tensor's values, and branch on them."""
    if torch.compiler.is_compiling() or torch_compat.is_jit_tracing() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _set_padding(mask: Mask, kept: Tensor) -> None:
    """`kept` is [B, Sk]. It becomes a key range unless it has holes, or might have."""
    start = (kept.cumsum(1) == 0).sum(1, dtype=torch.int32)
    end = start + kept.sum(1, dtype=torch.int32)
    any_hole = (kept & (torch.arange(kept.shape[1], device=kept.device) >= end[:, None])).any()
    if can_read(kept):
        full, holes = torch.stack([kept.all(), any_hole]).tolist()
        if not holes:
            # A static cache keeps its range to the last step, so that a compiled step need not compile again.
            if not full or isinstance(mask.q_offset, Tensor):
                mask.key_start, mask.key_end = start, end
            return
    elif torch.compiler.is_dynamo_compiling() and mask.shape[2] > 1:  # a decoding step gains more from a CUDA graph
        mask.key_start, mask.key_end, mask.host_value = start, end, to_host(any_hole, 1)
    mask.dense = kept[:, None, None, :]


def _document_starts(pattern: Pattern, shape: tuple[int, int], stock: bool) -> Tensor | None:
    """Mark the tokens after a row's first that start a document, [B, S - 1]; None if offsets cannot say the same."""
    if len(pattern.documents) != 1 or any(tensor.shape != shape for tensor in pattern.documents + pattern.positions):
        return None
    steps = pattern.documents[0].long().diff()
    if stock:  # numbered by transformers, which starts a document wherever the position does not rise by 1
        return steps > 0
    if not can_read(steps):
        return None
    regular = steps >= 0  # so each document is one run
    for positions in pattern.positions:
        regular &= (steps > 0) | (positions.diff() == 1)
    return steps > 0 if regular.all() else None


def _set_documents(mask: Mask, starts: Tensor) -> None:
    """Set offsets into the B * S tokens of the rows laid end to end, from `starts`, [B, S - 1]."""
    edges = torch.cat([torch.nn.functional.pad(starts, (1, 0), value=True).flatten(), starts.new_ones(1)])
    if can_read(edges):
        mask.documents = edges.nonzero()[:, 0].to(torch.int32)
        return
    # Their number is unknown, so there is one for every token, and the spare documents are empty.
    places = torch.arange(edges.shape[0], dtype=torch.int32, device=edges.device)
    mask.documents = torch.where(edges, places, edges.shape[0] - 1).sort().values
    if torch.compiler.is_dynamo_compiling():
        mask.host_value = to_host(edges.sum(), edges.shape[0])


def split_documents(mask: Mask, position_ids: Tensor) -> None:
    """Keep apart the documents that start at position 0, for a layer whose model did not get them as an argument."""
    mask.may_hold_documents = False
    batch, _, queries, _ = mask.shape
    if position_ids.dim() != 2 or position_ids.shape[0] not in (1, batch) or position_ids.shape[1] != queries:
        return
    starts = (position_ids[:, 1:] == 0).expand(batch, -1)
    if not can_read(starts) or starts.any():
        _split(mask, starts)


def _split(mask: Mask, starts: Tensor) -> None:
    """Keep apart the documents that begin at `starts`, [B, S - 1]."""
    mask.may_hold_documents = False
    batch, _, queries, keys = mask.shape
    if mask.documents is not None:  # transformers found some too
        edges = starts.new_zeros(batch * queries + 1).index_fill(0, mask.documents.long(), True)
        starts = starts | edges[:-1].view(batch, queries)[:, 1:]
    plain = mask.dense is None and mask.key_end is None
    if plain and queries == keys and isinstance(mask.q_offset, int) and not mask.q_offset:
        _set_documents(mask, starts)
        return
    numbers = torch.nn.functional.pad(starts.cumsum(1), (1, 0))  # [B, Sq]; cached keys belong to document 0
    offset = mask.q_offset[:, None] if isinstance(mask.q_offset, Tensor) else mask.q_offset
    own_query = (torch.arange(keys, device=starts.device) - offset).clamp(0, queries - 1).expand(batch, -1)
    same = numbers[:, None, :, None] == numbers.gather(1, own_query)[:, None, None, :]
    if mask.dense is None and torch.compiler.is_dynamo_compiling():
        mask.host_value = to_host(starts.any(), 1)
    elif mask.dense is None and mask.key_start is not None and mask.key_end is not None:
        # A layer takes a dense mask in place of the key range.
        places = torch.arange(keys, device=starts.device)
        mask.dense = ((mask.key_start[:, None] <= places) & (places < mask.key_end[:, None]))[:, None, None, :]
    mask.dense = same if mask.dense is None else same & mask.dense
