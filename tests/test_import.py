"""What `import headlong` and a call on the CPU leave behind."""

import os
import subprocess
import sys
from pathlib import Path

import headlong

PROGRAM = """
import os, sys, torch

def state():
    owners = torch, torch.Tensor, torch.nn.functional, torch.cuda
    return [dict(vars(owner)) for owner in owners], dict(os.environ), torch.get_rng_state().tolist()

before, modules = state(), set(sys.modules)
import headlong
at_import = set(sys.modules)
x = torch.ones(1, 3, 2, 8)
out, lse = headlong.attention(x, x, x, causal=True, return_lse=True)
assert headlong.merge_states([out], [lse])[0].equal(x)
cache = headlong.PagedKVCache(layers=1, kv_heads=2, head_dim=8, max_sequences=1, max_length=3)
headlong.store_kv(x, x, cache.k[0], cache.v[0], cache.slots(torch.arange(3)[None], cache.add(3)))
assert headlong.paged_attention(x, cache.k[0], cache.v[0], cache.seq_lens, cache.block_table).equal(x)
rope = headlong.Rope.build(8, 3)
assert headlong.qk_norm_rope(x, x, rope=rope)[0][:, 0].equal(x[:, 0])
assert headlong.attention_step(x, x, x, cache.k[0], cache.v[0], cache.seq_lens, rope=rope).allclose(x)

assert state() == before
# A fork during such an import would leave the module locked in the child.
assert not (late := [name for name in set(sys.modules) - at_import if name.startswith("headlong")]), late
assert not torch.cuda.is_initialized()
slow = ("triton", "cuda", "transformers", "rich", "sympy", "torch._dynamo", "headlong._backends.cuda")
slow += ("torch.distributed.tensor", "torch.utils.flop_counter")
assert not (loaded := [name for name in set(sys.modules) - modules if name.startswith(slow)]), loaded
"""


def test_patches_nothing_and_loads_nothing_for_a_gpu():
    environment = os.environ | {"PYTHONPATH": str(Path(headlong.__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_the_public_names():
    public = {name for name in vars(headlong) if not name.startswith("_")} - {"integrations", "distributed"}
    assert public == set(headlong.__all__)
    assert public == {
        "ATTENTION_OPS", "CacheFullError", "LatentCache", "PagedKVCache", "QKNorm", "Quantized", "Rope", "attention",
        "attention_backward", "attention_step", "explain", "merge_states", "paged_attention", "qk_norm_rope",
        "quantize", "record", "sparse_attention", "store_kv", "use_backend", "varlen_attention",
    }  # fmt: skip
