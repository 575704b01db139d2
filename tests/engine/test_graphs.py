"""Replays of the captured step beside the eager loop."""

import pytest
import torch

from headlong._engine import CLIPPED, Batch, Decoder, Request, Sampler
from tests.engine.networks import answers, build, draw_tokens

pytestmark = pytest.mark.only_on("cuda")


@pytest.mark.parametrize(("sampler", "steps"), [(Sampler(1.0, 0.95), 1000), (Sampler(), 100)], ids=["top_p", "greedy"])
def test_replays_match_the_eager_loop(backend, monkeypatch, sampler, steps):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 128}
    # A real vocabulary, since its size picks the kernels that sort and reduce it.
    network = build("qwen3", **sizes, vocab_size=151936, initializer_range=0.05, max_position_embeddings=2048)
    decoder = Decoder(network.to("cuda", torch.bfloat16))
    # The first runs throughout. Beside it rows change hands, and the batch shrinks from 4 to 2 to 1.
    lengths = [(5, steps + 1), (40, 20), (15, 3), (130, 30), (16, 17), (1, 60)]
    requests = [Request(draw_tokens(length, seed), budget) for seed, (length, budget) in enumerate(lengths)]
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph)))

    def run(graphs):
        batch = Batch(decoder, sampler, rows=4, max_length=1024, chunk=100, graphs=graphs)
        pools = [pool.zero_() for pool in (*batch.cache.k, *batch.cache.v)]
        return batch, answers(batch, requests), torch.stack(pools)

    (batch, tokens, pools), (_, eager_tokens, eager_pools) = run(True), run(False)
    assert decoder.backends == {"cuda"}
    assert len(replayed) >= steps
    assert set(replayed) == {batch.graphs[size] for size in (1, 2, 4)}
    assert [len(one) for one in tokens] == [request.max_new_tokens for request in requests]
    assert tokens == eager_tokens
    assert pools.equal(eager_pools)  # the second layer's keys and values depend on the first's attention
    assert sampler.greedy or len(set(tokens[0])) > steps // 2


@pytest.mark.parametrize("bias", [0, 900])
def test_a_replay_finds_what_an_fp8_cache_clips(backend, bias):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
    decoder = Decoder(build("qwen3", **sizes, attention_bias=True).to("cuda", torch.bfloat16))
    batch = Batch(decoder, Sampler(), rows=1, max_length=16, kv_dtype=torch.float8_e4m3fn)
    assert batch.add(Request([1, 2, 3], 4))[1].item() >= 0
    decoder.network.model.layers[0].self_attn.v_proj.bias.data[5] = bias
    token = batch.step().item()
    assert token == CLIPPED if bias else token >= 0
    assert batch.graphs
    assert decoder.backends == {"cuda"}
