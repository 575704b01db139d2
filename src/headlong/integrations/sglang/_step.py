"""One forward pass's batch, as the arguments that its layers share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong.integrations.sglang._local import Rule
from headlong.integrations.sglang._tables import Tables


class Keys(NamedTuple):
    """What a layer stores and reads."""

    slots: Tensor | None  # [new tokens]
    arguments: dict[str, Any]  # for `paged_attention`


class Step(NamedTuple):
    own: list[Keys]  # for self-attention, in each pool
    encoder: Keys | None  # for cross attention
    local: dict[str, Any] | None = None  # more arguments, for the layers that follow the model's `Rule`


def describe(batch: Any, tables: Tables, longest: int | None, draft_mask: Tensor | None, rule: Rule | None) -> Step:
    """Nothing here waits for the device, so a CUDA graph can hold it. `longest` bounds a row of `req_to_token`.

    The result shares no memory with the batch or with `req_to_token`, which the scheduler may change from then on.
    """
    mode, seq_lens = batch.forward_mode, batch.seq_lens.to(torch.int32, copy=True)
    if mode.is_decode() or mode.is_target_verify():
        most = 1 if mode.is_decode() else batch.spec_info.draft_token_num
        offsets = torch.arange(0, (len(seq_lens) + 1) * most, most, dtype=torch.int32, device=seq_lens.device)
        if mode.is_target_verify():  # whose lengths lack the drafts
            seq_lens += most
    else:
        most = int(max(batch.extend_seq_lens_cpu, default=0))
        offsets = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
    queries = {"cu_seqlens_q": offsets, "max_seqlen_q": max(most, 1)}

    # A request's row starts with the encoder's tokens, which its length does not count.
    encoder_lens = None if batch.encoder_lens is None else batch.encoder_lens.to(torch.int32, copy=True)
    if encoder_lens is not None:
        seq_lens += encoder_lens
    block_tables = tables.build(batch.req_pool_indices, seq_lens, tables.width_for(longest))
    shared = {**queries, "seq_lens": seq_lens, "key_start": encoder_lens, "draft_mask": draft_mask}
    own = [
        Keys(slots, {**shared, "block_table": table})
        for slots, table in zip(tables.translate(batch.out_cache_loc), block_tables, strict=True)
    ]
    if encoder_lens is None:
        return Step(own, None, None if rule is None else rule.arguments(batch, shared))
    slots = None if batch.encoder_out_cache_loc is None else tables.translate(batch.encoder_out_cache_loc)[0]
    return Step(own, Keys(slots, {**queries, "seq_lens": encoder_lens, "block_table": block_tables[0]}))


def longest_row(batch: Any) -> int | None:
    """The bound for `describe`, where the host knows one. With speculation, its lengths may lag the device's."""
    if batch.seq_lens_cpu is None or not len(batch.seq_lens_cpu) or batch.encoder_lens is not None:
        return None
    return None if batch.spec_algorithm and batch.spec_algorithm.is_speculative() else int(batch.seq_lens_cpu.max())
