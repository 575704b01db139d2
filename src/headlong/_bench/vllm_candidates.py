"""vLLM's builds of FlashAttention-3 and FlashMLA. Their plans are not timed: an engine makes one for all layers."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from headlong._bench.candidates import Bound, Unavailable, flash_options, import_any, require_gpu
from headlong._bench.paged_candidates import rotating
from headlong._bench.problems import LATENT_DIM, Inputs, PagedInputs, PagedProblem, Problem, SparseInputs, SparseProblem

VLLM_FA3, FLASH_MLA = "vllm-fa3", "flashmla"

_FLASH_MLA_MODULES = ("vllm.third_party.flashmla.flash_mla_interface",)
_LEAST_DECODE_HEADS = 64  # of FlashMLA over FP8 rows


def _flash_attention() -> Any:
    module = import_any(("vllm.vllm_flash_attn.flash_attn_interface",))
    if not module.FA3_AVAILABLE:
        raise Unavailable(f"vLLM cannot load it: {module.FA3_UNAVAILABLE_REASON}")
    return module


def _dense(problem: Problem, inputs: Inputs) -> Bound:
    """It takes only packed sequences, and has no backward pass."""
    options, attend = flash_options(problem, inputs.q), _flash_attention().flash_attn_varlen_func
    q, k, v = (x.flatten(0, -3) for x in inputs[:3])
    keys = problem._replace(lengths=(problem.keys,) * len(problem.lengths)) if problem.keys else problem
    for name, side in (("q", problem), ("k", keys)):
        options[f"cu_seqlens_{name}"] = q.new_tensor(side.starts, dtype=torch.int32)
        options[f"max_seqlen_{name}"] = max(side.lengths)
    shape = *inputs.q.shape[:-1], -1
    return Bound(lambda: attend(q, k, v, **options, fa_version=3), output=lambda out: out.view(shape))


def paged_call(problem: PagedProblem, inputs: PagedInputs) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """Return FlashAttention-3's function, and all its arguments but k and v. Over an FP8 cache it needs FP8 queries."""
    require_gpu(inputs.q)
    if problem.head_dim > 256 and not problem.latent:
        raise Unavailable("it takes no head dim over 256")
    module, q = _flash_attention(), inputs.q.flatten(0, -3).to(problem.cache_dtype)
    queries = {"q": q[..., LATENT_DIM:], "q_v": q[..., :LATENT_DIM]} if problem.latent else {"q": q}
    options = {
        "max_seqlen_q": max(problem.query_lengths),
        "max_seqlen_k": max(problem.lengths),
        "cu_seqlens_q": inputs.seq_lens.new_tensor(problem.starts),
        "causal": True,
        "window_size": (problem.window - 1, 0) if problem.window else (-1, -1),
    }
    plan = module.get_scheduler_metadata(
        batch_size=len(problem.lengths),
        num_heads_q=problem.heads,
        num_heads_kv=problem.kv_heads,
        headdim=queries["q"].shape[-1],
        headdim_v=inputs.caches[0][1].shape[-1],
        cache_seqlens=inputs.seq_lens,
        qkv_dtype=problem.cache_dtype,
        page_size=problem.page_size,
        **options,
    )
    options |= {"seqused_k": inputs.seq_lens, "block_table": inputs.block_table, "scheduler_metadata": plan}
    return module.flash_attn_varlen_func, queries | options | {"softmax_scale": q.shape[-1] ** -0.5, "fa_version": 3}


def _paged(problem: PagedProblem, inputs: PagedInputs) -> Bound:
    attend, arguments = paged_call(problem, inputs)
    if problem.latent:  # its k is the columns for RoPE
        inputs = inputs._replace(caches=[(k[..., LATENT_DIM:], v) for k, v in inputs.caches])
    # Rounding both q and P to an FP8 cache's format costs about one more bit.
    precision, shape = torch.float8_e5m2 if problem.cache_dtype.itemsize == 1 else None, (*inputs.q.shape[:-1], -1)
    bound = rotating(inputs, lambda k, v: attend(k=k, v=v, **arguments), precision=precision)
    return bound._replace(output=lambda out: out.view(shape))


def _flash_mla(problem: PagedProblem, inputs: PagedInputs) -> Bound:
    require_gpu(inputs.q)
    if not problem.latent:
        raise Unavailable("it serves only MLA")
    module = import_any(_FLASH_MLA_MODULES)
    plan, _ = module.get_mla_metadata()  # which the first call fills
    arguments = inputs.block_table, inputs.seq_lens, LATENT_DIM, plan
    return rotating(inputs, lambda k, v: module.flash_mla_with_kvcache(inputs.q, k, *arguments, causal=True)[0])


def _sparse(problem: SparseProblem, inputs: SparseInputs) -> Bound:
    """As in vLLM's own sparse back end: each token is a sequence over pages of one row, and there is no plan."""
    require_gpu(q := inputs.q)
    if problem.fp8:
        raise Unavailable("it cannot read these FP8 rows")
    attend = _flash_attention().flash_attn_varlen_func
    caches = cycle({"k": rows[:, None, :, LATENT_DIM:], "v": rows[:, None, :, :LATENT_DIM]} for rows in inputs.caches)
    arguments = {
        "q": q[..., LATENT_DIM:],
        "q_v": q[..., :LATENT_DIM],
        "max_seqlen_q": 1,
        "cu_seqlens_q": torch.arange(problem.tokens + 1, dtype=torch.int32, device=q.device),
        "max_seqlen_k": problem.top_k,
        "seqused_k": inputs.indices.new_full((problem.tokens,), problem.top_k),
        "block_table": inputs.indices,
        "softmax_scale": q.shape[-1] ** -0.5,
    }
    return Bound(lambda: attend(**next(caches), **arguments, causal=True, fa_version=3), period=len(inputs.caches))


def _sparse_flash_mla(problem: SparseProblem, inputs: SparseInputs) -> Bound:
    """Its prefill reads 16-bit rows, and its decode FP8 ones. Padding q's heads for that is not timed."""
    require_gpu(q := inputs.q)
    module, caches, indices = import_any(_FLASH_MLA_MODULES), cycle(inputs.caches), inputs.indices[:, None]
    if not problem.fp8:
        scale = q.shape[-1] ** -0.5
        return Bound(lambda: module.flash_mla_sparse_fwd(q, next(caches), indices, scale)[0], period=len(inputs.caches))
    q = torch.nn.functional.pad(q, (0, 0, 0, max(_LEAST_DECODE_HEADS - problem.heads, 0)))[:, None]
    arguments = None, None, LATENT_DIM, module.get_mla_metadata()[0]
    return Bound(
        lambda: module.flash_mla_with_kvcache(q, next(caches), *arguments, is_fp8_kvcache=True, indices=indices)[0],
        output=lambda out: out[:, 0, : problem.heads],
        period=len(inputs.caches),
    )


VLLM_CANDIDATES: dict[str, Callable[..., Bound]] = {VLLM_FA3: _dense}
PAGED_VLLM_CANDIDATES: dict[str, Callable[[PagedProblem, PagedInputs], Bound]] = {
    VLLM_FA3: _paged,
    FLASH_MLA: _flash_mla,
}
SPARSE_VLLM_CANDIDATES: dict[str, Callable[[SparseProblem, SparseInputs], Bound]] = {
    VLLM_FA3: _sparse,
    FLASH_MLA: _sparse_flash_mla,
}
