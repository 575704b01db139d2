"""A tiny DeepSeek inside SGLang, with dense and with sparse MLA."""

import copy
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.mem_cache import kv_cache_configurator, kv_cache_dtype, memory_pool
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models import deepseek_v2
from sglang.srt.models.deepseek_common.attention_backend_handler import AttnForwardMethod

from headlong._backends import selection
from headlong.integrations.sglang import _mla
from tests.integrations import latent
from tests.integrations.sglang import engine, graphs, models
from tests.integrations.sglang.test_models import CHUNKED, FIRST, SECOND


def deepseek(folder, **changes):
    rope = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}
    return models.build(folder, "deepseek_v3", **latent.SIZES | rope | {"max_position_embeddings": 512} | changes)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Gives the kinds of the dense and sparse calls on real tokens, from all the engine's processes."""
    log = tmp_path / "operations"

    def note(choice, call):
        if choice.operation in ("forward", "sparse") and call.q.any():
            prefix = choice.operation == "forward" and len(call.k) > len(call.q)
            with log.open("a") as file:
                print("expanded-prefix" if prefix else choice.operation, file=file)

    log.touch()
    monkeypatch.setattr(selection, "observers", [*selection.observers, note])
    return lambda: set(log.read_text().split())


@pytest.mark.parametrize("page_size", [1, 16])
def test_chunks_mixed_batches_and_cached_prefixes(tmp_path, monkeypatch, served, page_size):
    monkeypatch.setattr(_mla, "MOST_LATENT_QUERIES", 24)
    model = deepseek(tmp_path)

    def work(server):  # the engine mixes no batch that asks for logprobs
        return engine.generate(FIRST, logprobs=False)(server) + engine.generate(SECOND)(server)

    answers, calls = engine.run(tmp_path, work, page_size=page_size, **CHUNKED)
    models.assert_greedy(model, answers)
    assert any(answer.info["cached_tokens"] for answer in answers)
    assert {(call.page_size, max(call.queries) > 1) for call in calls} == {(page_size, False), (page_size, True)}
    assert served() == {"forward", "expanded-prefix"}


def test_replays_follow_the_batch(tmp_path):
    model = deepseek(tmp_path)
    work = engine.generate(models.prompts(5, 70, 23), models.prompts(9, seed=2))
    answers, calls = engine.run(tmp_path, work, graphs.install, page_size=4, cuda_graph_bs_decode=[2, 4])
    models.assert_greedy(model, answers)
    assert {len(call.lengths) for call in calls if call.lengths[0] > 1 and call.lengths[-1] == 1} == {2, 4}


def test_llama_4_scaling_is_kept(tmp_path):
    """It is 1 at these positions. The model applies it only for a back end that takes q whole."""
    model = deepseek(tmp_path, llama_4_scaling={"original_max_position_embeddings": 512, "beta": 0.1})

    def refuse_pairs():
        def check(choice, call):
            assert choice.operation != "paged" or call.q_rope is None

        selection.observers.append(check)

    answers, calls = engine.run(tmp_path, engine.generate(FIRST), refuse_pairs, **CHUNKED)
    models.assert_greedy(model, answers)
    assert calls


class Indexer(torch.nn.Module):
    """Stands in for SGLang's, whose kernels need DeepGEMM. It chooses by position alone, and like it gives slots."""

    def __init__(self, *arguments, **keywords):
        super().__init__()

    def forward(self, x, q_lora, positions, forward_batch, layer_id, return_indices=True):
        batch = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
        assert batch.topk_transform_method.name == "PAGED"
        requests = [request for request, count in enumerate(batch.get_dsa_extend_len_cpu()) for _ in range(count)]
        chosen = latent.chosen_keys(positions)
        slots = batch.get_page_table_1()[requests].gather(1, chosen.clamp(min=0).long())
        return slots.where(chosen >= 0, -1)


@pytest.fixture
def sparse(monkeypatch):
    """SGLang asks for the GPU's kind as it reads its arguments, and takes no fp32 pool for this model."""

    def configure(original=kv_cache_dtype.configure_kv_cache_dtype, **settings):
        name, dtype = original(**settings)
        return name, torch.float32 if dtype == torch.bfloat16 else dtype

    monkeypatch.setattr(deepseek_v2, "dsa_indexer_cls", lambda: Indexer)
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")  # a kernel of the indexer's
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(kv_cache_dtype, "configure_kv_cache_dtype", configure)
    return latent.SPARSE


@pytest.fixture
def _fp8_pools(monkeypatch):
    for module in (kv_cache_configurator, kv_cache_dtype):  # which keep a GPU's FP8 pools from a CPU
        platform = copy.copy(module.current_platform)
        platform.is_cpu = lambda: False
        monkeypatch.setattr(module, "current_platform", platform)


def test_sparse_chunks_mixed_batches_and_a_cached_prefix(tmp_path, monkeypatch, sparse, served):
    def as_on_hopper(backend, forward_batch=None, original=DeepseekSparseAttnBackend.set_dsa_prefill_impl):
        """There SGLang expands the chunks that end within the top-k."""
        with mock.patch.object(backend.token_to_kv_pool, "dtype", torch.bfloat16):
            original(backend, forward_batch)

    monkeypatch.setattr("sglang.srt.layers.attention.dsa_backend._supports_dsa_mha_one_shot", lambda sm: True)
    monkeypatch.setattr(DeepseekSparseAttnBackend, "set_dsa_prefill_impl", as_on_hopper)
    latent.make_sparse(model := deepseek(tmp_path, **sparse))
    first = models.prompts(5, 125, 250)

    def work(server):
        turns = [[*first[2], 9, 8, 7], *models.prompts(150, seed=1)]
        return engine.generate(first, tokens=6, logprobs=False)(server) + engine.generate(turns, tokens=6)(server)

    answers, calls = engine.run(tmp_path, work, chunked_prefill_size=64, enable_mixed_chunk=True)
    models.assert_greedy(model, answers)
    assert answers[3].info["cached_tokens"]
    assert (served(), calls) == ({"sparse", "forward", "expanded-prefix"}, [])
    with pytest.raises(AssertionError):
        models.assert_greedy(deepseek(tmp_path), answers)


def test_sparse_replays_follow_the_batch(tmp_path, monkeypatch, sparse, served):
    def store(rows, slots, k, k_rope, **_):
        """SGLang's own for a CPU cannot be captured."""
        rows[slots] = torch.cat([k, k_rope], -1)

    monkeypatch.setattr("sglang.kernels.ops.kvcache.mla_buffer.set_mla_kv_buffer_naive", store)
    latent.make_sparse(model := deepseek(tmp_path, **sparse))
    work = engine.generate(models.prompts(5, 140, 126), models.prompts(130, seed=2), tokens=6)
    answers, _ = engine.run(tmp_path, work, graphs.install, cuda_graph_bs_decode=[2, 4])
    models.assert_greedy(model, answers)
    assert served() == {"sparse"}


def as_stored(rows):
    """By SGLang's own kernel, since Triton's interpreter rounds to FP8 in a way of its own."""
    flat = rows.reshape(-1, 512)
    data, scales = memory_pool.quantize_k_cache_separate(flat, flat[:, :64])[0][:, 0].split(512, 1)
    return (data.view(latent.E4M3).float() * scales.view(torch.float32).repeat_interleave(128, 1)).view(rows.shape)


@pytest.mark.usefixtures("_fp8_pools")
@pytest.mark.parametrize("is_sparse", [False, True], ids=["576_bytes", "656_bytes"])
def test_fp8_rows(tmp_path, monkeypatch, sparse, is_sparse):
    """Every token is absorbed, so that all keys are rounded."""

    def quantize(k, k_rope, original=memory_pool.quantize_k_cache_separate, **options):
        return original(k, k_rope.bfloat16(), **options)

    monkeypatch.setattr(memory_pool, "quantize_k_cache_separate", quantize)
    monkeypatch.setattr(_mla, "_choose_form", lambda attention, batch: AttnForwardMethod.MLA)
    model = deepseek(tmp_path, **sparse if is_sparse else {})
    answers, _ = engine.run(tmp_path, engine.generate(models.prompts(5, 140), tokens=6), kv_cache_dtype="fp8_e4m3")
    if is_sparse:
        latent.make_sparse(model)
    with pytest.raises(AssertionError):
        models.assert_greedy(model, answers, tolerance=5e-3)
    parts = [as_stored, torch.Tensor.bfloat16] if is_sparse else [latent.in_e4m3] * 2
    latent.round_rows(model, monkeypatch, *parts)
    models.assert_greedy(model, answers, tolerance=5e-3)


def test_an_indexer_that_gives_positions_is_refused(tmp_path, monkeypatch, sparse):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    deepseek(tmp_path, **sparse)
    with pytest.raises(engine.EngineError, match="does not support sparse MLA with SGLANG_DSA_FUSE_TOPK=0"):
        engine.run(tmp_path, engine.generate(FIRST))
