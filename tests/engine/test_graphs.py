"""Replays of the captured step beside the eager loop."""

import pytest
import torch

from headlong._engine import Batch, Decoder, Request, Sampler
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


def test_replays_set_an_fp8_caches_scales(backend):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 128}
    decoder = Decoder(build("qwen3", **sizes).to("cuda", torch.bfloat16))

    def run(graphs):
        batch = Batch(decoder, Sampler(), rows=1, max_length=32, kv_dtype=torch.float8_e4m3fn, graphs=graphs)
        tokens = answers(batch, [Request([1, 2, 3], 20)])
        assert bool(batch.graphs) == graphs
        return tokens, torch.stack([pool.scale.flatten(0, 1)[:22] for pool in (*batch.cache.k, *batch.cache.v)])

    (tokens, scales), (eager_tokens, eager_scales) = run(True), run(False)
    assert decoder.backends == {"cuda"}
    assert tokens == eager_tokens
    assert scales.equal(eager_scales)
    assert (scales != 1).all()
