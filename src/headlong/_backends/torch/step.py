"""A step as its three parts in turn, with no look at lengths or tables from the host."""

import torch
from torch import Tensor

from headlong._backends.torch import paged, rotate, store
from headlong._core.calls import Plan, StepCall, StoreCall
from headlong._core.spec import Scales, Spec


def decline(call: StepCall) -> str | None:
    return None


def plan(call: StepCall) -> Plan:
    attention = paged.plan(call.attention)
    return attention._replace(kernel=f"PyTorch's elementwise operations and indexing, then {attention.kernel}")


def run(call: StepCall, out: Tensor, lse: Tensor | None) -> None:
    attention, rotation = call.attention, call.rotation
    if attention.batch == 0:  # packed rows, all outside the offsets
        paged.run(attention, out, lse)
        return
    sequence, place = call.places()  # [T]
    q, k, v = (tensor.flatten(0, -3) for tensor in (attention.q, call.k, call.v))
    lengths, cos_sin, placed = attention.seq_lens, None, place >= 0
    if rotation.cos is not None:
        (cos, sin), out_of_range = rotate.look_up(rotation, call.positions(place), q.dtype)
        cos_sin = cos.where(placed[:, None, None], 1), sin.where(placed[:, None, None], 0)
        # Attention answers a negative length with NaN.
        misses = sequence.new_zeros(attention.batch).index_add_(0, sequence, (out_of_range & placed).long())
        lengths = lengths.where(misses == 0, -1)
    q = rotate.transform(q, rotation.q_weight, rotation, cos_sin).to(q.dtype)
    k = rotate.transform(k, rotation.k_weight, rotation, cos_sin).to(k.dtype)

    if attention.kv.capacity:
        # Each token is stored as a sequence of its own, so that it can take its sequence's scale.
        scales = Scales(k=call.scales.k.select(sequence), v=call.scales.v.select(sequence))
        slots = _slots(attention, sequence, place)[:, None]
        store.run(StoreCall(k[:, None], v[:, None], call.cache, scales, slots, call.backend))
    paged.run(attention._replace(q=q.view(attention.q.shape)).with_sequences(key_end=lengths), out, lse)


def _slots(call: Spec, sequence: Tensor, place: Tensor) -> Tensor:
    """Return each token's slot, or -1 for one that is skipped."""
    pages, page_size = call.k.shape[:2]
    key = place.clamp(0, call.kv.capacity - 1)
    page = sequence if call.kv.block_table is None else call.kv.block_table[sequence, key // page_size].long()
    return torch.where((key == place) & (page >= 0) & (page < pages), page * page_size + key % page_size, -1)
