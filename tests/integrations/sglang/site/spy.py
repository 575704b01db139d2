"""A plug-in for SGLang that logs each call of `paged_attention`, from any process, to the file that SPY_LOG names."""

import json
import os

import headlong
from headlong._backends import selection

_hopper = headlong.record(target="sm_90")
_explanations = []


def register():
    global _explanations
    _explanations = _hopper.__enter__()
    selection.observers.append(_log)


def _log(choice, call):
    if choice.operation != "paged":
        return
    draft = call.mask.draft
    masks = {"draft": draft, "key_start": call.sequences.key_start, "key_ranges": call.mask.ranges}
    entry = {
        "on_hopper": [str(explanation) for explanation in _explanations],  # of this call, and of any store before it
        "process": os.getpid(),
        "queries": call.sequences.cu_seqlens_q.diff().tolist(),
        "lengths": call.seq_lens.tolist(),
        "heads": call.q.shape[-2],
        "pages": call.k.shape[0],
        "page_size": call.k.shape[1],
        "head_major": call.k.stride(2) > call.k.stride(1),
        "width": call.kv.block_table.shape[1],
        "dtype": str(call.k.dtype),
        "batch_invariant": call.batch_invariant,
        "branches": draft is not None and bool((draft[:, 1:] > draft[:, :-1]).any()),
        "features": [
            name
            for name, value in {**call.score._asdict(), **masks}.items()
            if name in ("softcap", "sinks", "alibi_slopes", *masks) and value is not None
        ],
        "mask": repr(call.mask._replace(draft=None, ranges=None)),
    }
    _explanations.clear()
    with open(os.environ["SPY_LOG"], "a") as log:
        log.write(json.dumps(entry) + "\n")
