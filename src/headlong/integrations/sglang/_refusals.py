"""What the back end cannot honour. All that is known at start-up is refused then."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.cuda_graph_config import check_cuda_graph_backend
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule, get_spec

from headlong._core.limits import FP8_DTYPES, MAX_DRAFTS
from headlong.integrations.sglang._layers import is_bidirectional
from headlong.integrations.sglang._local import has_image_spans, is_chunked
from headlong.integrations.sglang._trees import verifies_trees

_SPECULATION = ("NONE", "NGRAM", "EAGLE", "EAGLE3", "STANDALONE")
_POOLS = (MHATokenToKVPool, SWAKVPool, HybridLinearKVPool)  # their subclasses keep other things, or in other ways
_CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, *FP8_DTYPES)

# Fields of a ForwardBatch that change what a query sees, and that requests or models set as they run.
_BATCH_FIELDS = (
    "bidir_blocks",
    "cross_attention_custom_mask",
    "multi_item_delimiter_indices",
    "ragged_verify_layout",
    "attn_cp_metadata",
    "attn_dcp_metadata",
    "dcp_kv_mask",
    "encoder_swa_row_floor",
)


def check_engine(runner: Any) -> None:
    config, model, execution, parallel = runner.model_config, runner.model, get_exec(), get_parallel()
    algorithm, pool = runner.spec_algorithm.name, runner.token_to_kv_pool
    _refuse({
        "MLA": runner.use_mla_backend,
        f"the image spans of {type(model).__name__}": (
            config.is_multimodal and hasattr(model, "prepare_attn_masks") and not has_image_spans(runner)
        ),
        # A chunk may end inside an image, whose first tokens would then not see the rest.
        "image spans with chunked prefill (pass --chunked-prefill-size -1)": (
            has_image_spans(runner) and _chunks_prefill()
        ),
        "cross_attention_custom_mask": hasattr(model, "_build_cross_attention_custom_mask"),
        "prefill-aware sliding windows": hasattr(model, "is_prefill_aware_swa") and model.is_prefill_aware_swa(),
        # SGLang then finds a decoder's last page without counting the encoder's tokens, and overwrites their keys.
        "cross attention with --page-size above 1": config.is_encoder_decoder and runner.page_size > 1,
        "--dllm-algorithm": execution.dllm.dllm_algorithm,
        f"--speculative-algorithm {algorithm}": algorithm not in _SPECULATION,
        "draft models (give them another with --speculative-draft-attention-backend)": runner.is_draft_worker,
        f"trees with --speculative-num-draft-tokens above {MAX_DRAFTS}": (
            verifies_trees(runner) and get_spec().speculative_num_draft_tokens > MAX_DRAFTS
        ),
        "--dcp-size": parallel.dcp_enabled,
        "--attn-cp-size or --enable-prefill-cp": parallel.attn_cp_size > 1 or parallel.enable_prefill_cp,
        "--enable-two-batch-overlap": execution.overlap.enable_two_batch_overlap,
        "--enable-torch-compile": execution.graph.enable_torch_compile,
        "--cuda-graph-backend-prefill full": check_cuda_graph_backend("prefill", "full"),
        # A sequence's bits depend on its number of queries, and the other requests decide where a chunk ends.
        "--enable-deterministic-inference with chunked prefill (pass --chunked-prefill-size -1)": (
            execution.deterministic.enable_deterministic_inference and _chunks_prefill()
        ),
        "--enable-unified-memory": runner.runner_ids.is_translating,
        f"the KV pool {type(pool).__name__}": type(pool) not in _POOLS,
    })  # fmt: skip


def check_layer(runner: Any, layer: Any) -> None:
    pool = runner.token_to_kv_pool.layer_router.layer(layer.layer_id).view
    chunked = is_chunked(runner, layer)
    _refuse({f"the KV pool {type(pool).__name__}": type(pool) is not MHATokenToKVPool})
    _refuse({
        f"--kv-cache-dtype {runner.kv_cache_dtype_str}": pool.is_quantized_kv_cache or pool.dtype not in _CACHE_DTYPES,
        f"the KV layout {pool.kv_cache_layout}": pool.kv_cache_layout not in ("nhd", "hnd"),
        # A draft's depth would choose its chunk, and ranges go by its place among the drafts.
        "chunked local attention with trees of drafts": chunked and verifies_trees(runner),
        "chunked local attention with an encoder or image spans": chunked and (
            runner.model_config.is_encoder_decoder or is_bidirectional(runner, layer) or has_image_spans(runner)
        ),
        f"logit_capping_method {layer.logit_capping_method}": layer.logit_cap and layer.logit_capping_method != "tanh",
        f"pos_encoding_mode {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
        "xai_temperature_len": layer.xai_temperature_len > 0,
        "window_anchor_at_start": layer.window_anchor_at_start,
        "cross attention with a sliding window": layer.is_cross_attention and layer.sliding_window_size >= 0,
        # Keys that were computed without the rest of the prompt are wrong, and so are the queries beside them.
        "bidirectional attention over part of a prompt (pass --disable-radix-cache --chunked-prefill-size -1)": (
            is_bidirectional(runner, layer) and (_chunks_prefill() or not get_memory().disable_radix_cache)
        ),
    })  # fmt: skip


def check_batch(batch: Any) -> None:
    mode = batch.forward_mode
    if mode.name not in ("EXTEND", "MIXED", "DECODE", "TARGET_VERIFY"):
        _raise([f"the forward mode {mode.name}"])
    if mode.is_decode() and batch.spec_info is not None:  # whose lengths lack the drafts so far
        _raise(["the decoding of drafts"])
    if given := [name for name in _BATCH_FIELDS if getattr(batch, name) is not None]:
        _raise(given)


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse those of a layer's call that the back end has no parameter for."""
    if given := [name for name, value in keywords.items() if value is not None and value is not False]:
        _raise(f"the keyword {name}" for name in given)


def _chunks_prefill() -> bool:
    return bool((get_schedule().chunked_prefill_size or 0) > 0)


def _refuse(features: Mapping[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        _raise(used)


def _raise(names: Iterable[str]) -> None:
    raise ValueError(f"Headlong's attention back end does not support {'; nor '.join(names)}")
