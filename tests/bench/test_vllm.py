"""vLLM's kernels are asked the right question. Fakes with the parameters of vLLM 0.36 answer in their place."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from headlong._bench import candidates, new_shapes, problems, vllm_candidates
from headlong._bench.candidates import Unavailable
from headlong._bench.reference import Reference
from headlong._bench.vllm_candidates import PAGED_VLLM_CANDIDATES, VLLM_CANDIDATES
from tests import oracle
from tests.bench.test_checks import CPU, PROBLEMS
from tests.bench.test_decode import DECODE, E4M3, MIXED, assert_right, exact
from tests.bench.test_models import ON_CPU, SERVE, TRAIN

INTERFACE = "vllm.vllm_flash_attn.flash_attn_interface"


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens,
    qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, cache_leftpad=None,
    page_size=None, max_seqlen_k_new=0, causal=False, window_size=(-1, -1),
):  # fmt: skip
    sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, headdim, page_size, num_heads_kv, headdim_v or headdim
    return *sizes, qkv_dtype, causal, window_size, cache_seqlens.tolist(), cu_seqlens_q.tolist()


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None, num_splits=0, output_scale=None, fa_version=2,
):  # fmt: skip
    assert (fa_version, q.dtype, cu_seqlens_q.dtype) == (3, k.dtype, torch.int32)
    assert max_seqlen_q == cu_seqlens_q.diff().max()
    assert max_seqlen_k == (cu_seqlens_k.diff() if block_table is None else seqused_k).max()
    window = tuple(None if side < 0 else side for side in window_size or (-1, -1))
    options = {"window": window, "scale": softmax_scale or q.shape[-1] ** -0.5, "softcap": softcap or None}
    if block_table is None:
        return oracle.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal, **options)[0].contiguous()
    sizes = len(seqused_k), max_seqlen_q, max_seqlen_k, *q.shape[1:], *v.shape[1:]
    assert scheduler_metadata == (*sizes, q.dtype, True, window_size, seqused_k.tolist(), cu_seqlens_q.tolist())
    assert causal
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    queries = [q[first:end].float() for first, end in pairwise(cu_seqlens_q)]
    result = exact(queries, (k, v), block_table, seqused_k, **options)
    return result if out is None else out.copy_(result)


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False,
):  # fmt: skip
    assert (tile_scheduler_metadata, num_splits, causal) == ("a plan", None, True)
    out = exact(q, (k_cache, k_cache[..., :head_dim_v]), block_table, cache_seqlens, scale=softmax_scale)
    return out.unflatten(0, q.shape[:2]), "an LSE"


@pytest.fixture(autouse=True)
def _fakes(monkeypatch, one_thread):
    monkeypatch.setattr(problems, "MAX_COPIES", 3)
    for module in (candidates, vllm_candidates):
        monkeypatch.setattr(module, "require_gpu", lambda q: None)
    functions = {"get_scheduler_metadata": get_scheduler_metadata, "flash_attn_varlen_func": flash_attn_varlen_func}
    monkeypatch.setitem(sys.modules, INTERFACE, SimpleNamespace(FA3_AVAILABLE=True, **functions))
    mla = SimpleNamespace(get_mla_metadata=lambda: ("a plan", None), flash_mla_with_kvcache=flash_mla_with_kvcache)
    monkeypatch.setitem(sys.modules, "vllm.third_party.flashmla.flash_mla_interface", mla)


@pytest.mark.parametrize(
    "problem", [*PROBLEMS, *map(TRAIN.get, ("value_dim", "keys", "softcap"))], ids=lambda problem: problem.name
)
def test_flash_attention_3_without_a_cache(problem):
    inputs = problem.draw(CPU, torch.float32)
    bound = VLLM_CANDIDATES["vllm-fa3"](problem, inputs)
    assert Reference(problem, inputs).check(bound.output(bound.call())) < 1e-5


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        *(("vllm-fa3", problem) for problem in (DECODE, MIXED, *map(SERVE.get, ("window", "shared", "latent")))),
        ("flashmla", SERVE["latent"]),
    ],
)
def test_over_a_cache(name, problem):
    assert_right(PAGED_VLLM_CANDIDATES[name], problem)


def test_over_an_fp8_cache_its_queries_are_rounded_too():
    problem = MIXED._replace(cache_dtype=E4M3)
    inputs = problem.draw(CPU, torch.float32)
    bound = PAGED_VLLM_CANDIDATES["vllm-fa3"](problem, inputs)
    assert Reference(problem, inputs).check(bound.output(bound.call()), bound.precision) > 0.01


def test_what_they_cannot_serve(monkeypatch):
    def assert_unavailable(name, problem, words):
        with pytest.raises(Unavailable, match=words):
            PAGED_VLLM_CANDIDATES[name](problem, problem.draw(CPU, torch.float32))

    assert_unavailable("flashmla", DECODE, "only MLA")
    assert_unavailable("vllm-fa3", DECODE._replace(head_dim=512), "over 256")
    monkeypatch.setitem(sys.modules, INTERFACE, SimpleNamespace(FA3_AVAILABLE=False, FA3_UNAVAILABLE_REASON="no CUDA"))
    assert_unavailable("vllm-fa3", DECODE, "no CUDA")


@pytest.mark.parametrize("row", ["store_kv-new-tokens", "attention_step-new-batch"])
def test_its_host_time_at_new_token_counts(row):
    result = new_shapes.table(ON_CPU).rows[row](["vllm-fa3"])["vllm-fa3"]
    assert (result.status, len(result.samples)) == ("ok", 1), result.note
