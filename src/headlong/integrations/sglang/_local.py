"""Rules that give each query keys of its own: Gemma 3's image spans, and chunked local attention.

Ranges cost a plan for each number of tokens and rule out the decode kernel, so a step has them only if it needs them.
In deterministic mode every prefill has them, or the other requests would choose a sequence's kernel.
"""

from itertools import accumulate
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from headlong.integrations._engines import positions, span_options, span_ranges, span_rows


def has_image_spans(runner: Any) -> bool:
    """Gemma 3 makes masks only for SGLang's own back ends, so the spans come from the requests."""
    classes = (kind.__name__ for kind in type(runner.model).__mro__)
    return bool(runner.model_config.is_multimodal) and "Gemma3ForConditionalGeneration" in classes


def is_chunked(runner: Any, layer: Any) -> bool:
    return bool(layer.use_irope and runner.attention_chunk_size)


class Rule:
    """`options` has the layers that follow it, each with its keywords for the steps in which it has an effect."""

    def __init__(self, options: dict[Any, dict[str, Any]]) -> None:
        self.options = options
        self._invariant: bool = get_exec().deterministic.enable_deterministic_inference

    def arguments(self, batch: Any, shared: dict[str, Any]) -> dict[str, Any] | None:
        """What those layers add to the step's `shared` arguments, if anything. Nothing here waits for the device."""
        raise NotImplementedError


class ImageSpans(Rule):
    """An image's tokens see each other, in every layer."""

    def __init__(self, options: dict[Any, dict[str, Any]]) -> None:
        causal = {layer: own for layer, own in options.items() if own["causal"]}
        super().__init__({layer: own | span_options((own["window"] or [None])[0]) for layer, own in causal.items()})

    def arguments(self, batch: Any, shared: dict[str, Any]) -> dict[str, Any] | None:
        if not _is_prefill(batch):
            return None
        rows = []
        if batch.contains_image_inputs():
            counts = batch.extend_seq_lens_cpu
            requests = zip(batch.mm_inputs, accumulate(counts, initial=0), counts, batch.extend_prefix_lens_cpu)  # noqa: B905
            for inputs, row, queries, prefix in requests:
                # A cached prefix may end inside an image. Its keys were computed with the rest, which goes on alike.
                images = (item for item in (inputs.mm_items if inputs else ()) if item.is_image())
                rows += span_rows((span for item in images for span in item.offsets), row, queries, prefix + queries)
        if not (rows or self._invariant):
            return None
        return {"key_ranges": span_ranges(rows, shared["seq_lens"], shared["cu_seqlens_q"], len(batch.out_cache_loc))}


class Chunks(Rule):
    """A query sees the keys from the last multiple of `size` on."""

    def __init__(self, options: dict[Any, dict[str, Any]], size: int) -> None:
        super().__init__(options)
        self._size = size

    def arguments(self, batch: Any, shared: dict[str, Any]) -> dict[str, Any]:
        """`key_start` goes with ranges too: it keeps the kernels off the pages that a window's pool has taken back."""
        size, seq_lens, offsets = self._size, shared["seq_lens"], shared["cu_seqlens_q"]
        arguments = {"key_start": (seq_lens - offsets.diff()).clamp_(min=0) // size * size}
        if _is_prefill(batch):
            parts = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
            ranged = self._invariant or any(prefix % size + queries > size for prefix, queries in parts)
        else:  # drafts may cross into the next chunk at any replay of a graph
            ranged = shared["max_seqlen_q"] > 1
        if ranged:
            places = positions(seq_lens, offsets, len(batch.out_cache_loc))
            arguments["key_ranges"] = torch.stack((places // size * size, places + 1), 1)[:, None]
        return arguments


def rule_of(runner: Any, options: dict[Any, dict[str, Any]]) -> Rule | None:
    """`options` has each layer's keywords. A model with both rules is refused."""
    if chunked := {layer: own for layer, own in options.items() if is_chunked(runner, layer)}:
        return Chunks(chunked, runner.attention_chunk_size)
    return ImageSpans(options) if has_image_spans(runner) else None


def _is_prefill(batch: Any) -> bool:
    return not (batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify())
