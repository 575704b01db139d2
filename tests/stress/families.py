"""A few tiny calls for each of the cuda back end's kernels. They are small enough for racecheck, but have ragged tiles,
several blocks of keys, split sequences and sums."""

import torch

from tests.cases import CAUSAL, MAX
from tests.fp8_inputs import FP8Case
from tests.inputs import Case
from tests.paged_cases import mla
from tests.paged_inputs import E4M3, PagedCase
from tests.sparse_inputs import SparseCase
from tests.step_inputs import RotateCase, StepCase
from tests.stress.checks import (
    Attention,
    Backward,
    Fp8,
    Merge,
    Paged,
    Quantize,
    Rotate,
    Sparse,
    SparseBackward,
    Step,
    Store,
)

_OPTIONS = CAUSAL | {"return_lse": True}
_DENSE = Case("dense", 130, 300, _OPTIONS | {"key_start": [3]}, batch=1, heads=(2, 1), dims=(128, 128))
_PACKED = Case("packed", [70, 0, 9], [140, 5, 9], _OPTIONS | {"sinks": (2,)}, heads=(2, 1), margins=(1, 2))
_DECODE = {"lengths": [600, 0, 17], "queries": 2, "options": _OPTIONS, "heads": (4, 1)}
_PACKED_FP8 = _DECODE | {"queries": [2, 0, 1], "options": _OPTIONS | {"max_seqlen_q": 2}, "cache_dtype": E4M3}
_CHUNK = {"lengths": [150], "queries": 20, "options": _OPTIONS, "heads": (2, 1)}
_TURN = _CHUNK | {"lengths": [1100, 30]}
_MANY_ROWS = _CHUNK | {"queries": 32, "heads": (32, 1)}
_MASKED = Case(
    "masked", 130, 300, _OPTIONS | {"key_ranges": "random", "mask": "listed_with_function/64"}, batch=1, heads=(2, 1)
)
_SCORED = Case(
    "scored", 70, 140, _OPTIONS | {"mask": (70, 140), "bias": (140,), "score_mod": "relative"}, batch=1, heads=(2, 1)
)
_MANY = {"batch": 64, "heads": (2, 2), "dims": (16, 16)}
_SHORT = [70, 0, 140, 20, 40, *[3] * 27]
_LISTS = {"entries": 70, "heads": (20, 1), "lists": "repeats", "counts": "random"}
_TREE = {"tree": "deep", "cache_dtype": E4M3, "scales": "dynamic"}

# By the name of the family: the kernels that its calls launch, and the calls.
FAMILIES = {
    "forward": ({"forward"}, [Attention(_DENSE), Attention(_PACKED)]),
    "forward_paged": (
        {"forward"},
        [
            Paged(PagedCase("boxes", **_CHUNK)),
            Paged(PagedCase("gathers", **_CHUNK, page_size=3, cache_dtype=E4M3)),
            Paged(PagedCase("tree", **_CHUNK, **_TREE)),
        ],
    ),
    "forward_split": (
        {"forward", "merge_splits"},
        [Paged(PagedCase("turn", **_TURN)), Paged(PagedCase("tree", **_TURN, **_TREE))],
    ),
    "widen_kv": (
        {"widen_kv", "forward"},
        [Paged(PagedCase("static", **_MANY_ROWS, cache_dtype=E4M3)), Paged(PagedCase("tree", **_MANY_ROWS, **_TREE))],
    ),
    "forward_fp8": ({"forward_fp8"}, [Fp8(FP8Case.of(_DENSE)), Fp8(FP8Case.of(_PACKED))]),
    "max_score": (
        {"forward", "merge_splits", "forward_fp8", "wide"},
        [
            Attention(Case("split", 20, 1100, MAX, batch=1, heads=(2, 1))),
            Fp8(FP8Case("fp8", [70, 9], [5, 9], MAX)),
            Attention(Case("wide", 9, 70, MAX, heads=(2, 1), dims=(320, 264))),
        ],
    ),
    "backward": ({"forward", "backward_preprocess", "backward"}, [Backward(_DENSE, with_dlse=True)]),
    "backward_packed": ({"forward", "backward_preprocess", "backward"}, [Backward(_PACKED)]),
    "backward_wide": (
        {"wide", "backward_preprocess", "backward_wide"},
        [
            Backward(Case("tiles", [130, 0, 9], [140, 5, 9], _OPTIONS, heads=(2, 1), dims=(264, 72))),
            # So large a group takes several rounds.
            Backward(Case("rounds", 3, 20, _OPTIONS, batch=1, heads=(129, 1), dims=(264, 72))),
        ],
    ),
    "masks": (
        {"block_states", "tile_map", "forward", "forward_fp8", "backward_preprocess", "backward"},
        [Backward(_MASKED), Fp8(FP8Case.of(_MASKED))],
    ),
    "scores": (
        {"tile_map", "forward", "backward_preprocess", "backward"},
        [Backward(_SCORED, directly=False, dropout_p=0.25)],
    ),
    "short": (
        {"short_forward", "short_backward"},
        [
            Backward(Case("group", 9, 12, _OPTIONS | {"sinks": (4,)}, batch=64, dims=(24, 16)), with_dlse=True),
            Backward(Case("summed", 17, None, {"bias": (2, 17, 17), "mask": (17,)}, **_MANY), directly=False),
            Backward(Case("stored", 5, 19, {"bias": (64, 2, 5, 19)}, narrow=True, **_MANY), directly=False),
        ],
    ),
    "short_packed": (
        {"short_list", "forward", "short_forward", "backward_preprocess", "backward", "short_backward"},
        [Backward(Case("packed", _SHORT, _SHORT, _OPTIONS, heads=(32, 32), dims=(8, 8), margins=(1, 2)))],
    ),
    "decode": (
        {"decode"},
        [
            Paged(PagedCase("split", **_DECODE)),
            Paged(PagedCase("packed", **_PACKED_FP8)),
            Paged(PagedCase("tree", **_DECODE, **_TREE)),
        ],
    ),
    "step": (
        {"decode"},
        [
            Step(StepCase("split", **_DECODE)),
            Step(StepCase("packed", **_PACKED_FP8)),
            Step(StepCase("tree", **_DECODE, **_TREE)),
        ],
    ),
    "append_kv": (
        {"append_kv", "forward"},
        [Step(StepCase("chunk", **_CHUNK)), Step(StepCase("tree", **_CHUNK, **_TREE))],
    ),
    "mla": (
        {"wide", "merge_splits"},
        [
            Paged(mla("split", [600, 0, 17], 2, {"return_lse": True}, heads=8, layout="pair")),
            Paged(mla("gathers", [70, 9], [3, 1], heads=40, page_size=3, cache_dtype=E4M3, tree="deep")),
        ],
    ),
    "wide": (
        {"wide"},
        [
            Attention(Case("packed", [70, 0, 9], [140, 5, 9], _OPTIONS, heads=(2, 1), dims=(320, 264))),
            Attention(Case("cluster", 60, 200, _OPTIONS, batch=1, heads=(2, 1), dims=(320, 264))),
        ],
    ),
    "sparse": (
        {"wide", "merge_splits"},
        [
            Sparse(SparseCase("split", 2, 600, {"return_lse": True}, 700, heads=(4, 1), lists="padded")),
            Sparse(SparseCase("v32", **_LISTS, latent=656, page_size=16, layout="pair")),
            Sparse(SparseCase("v4", **_LISTS, latent=584, page_size=16, dims=(512, 512))),
        ],
    ),
    "sparse_backward": (
        {"wide", *(f"sparse_backward_{part}" for part in ("preprocess", "dq", "dkv", "sum", "postprocess"))},
        [
            SparseBackward(SparseCase("atomic", **_LISTS), with_dlse=True),
            SparseBackward(SparseCase("ordered", **_LISTS, options={"deterministic": True}), folded=False),
        ],
    ),
    "store_latent": (
        {"store_latent", "scatter"},
        [
            Store(0, (9, 1), (576, 512), latent=656),
            Store(1, (2, 5, 1), (512, 512), page_size=3, latent=584),
            Store(2, (9, 1), (576, 512), keys_only=True),
        ],
    ),
    "rotate": ({"rotate", "rotate_backward"}, [Rotate(RotateCase("tokens", (2, 9), positions="token"))]),
    "merge": ({"merge"}, [Merge(0, (2, 5, 3, 64), [(torch.bfloat16, "contiguous"), (torch.float32, "transposed")])]),
    "scatter": (
        {"scatter"},
        [
            Store(0, (9, 2)),
            Store(1, (2, 5, 2), cache_dtype=E4M3, scales="head"),
            Store(2, (9, 2), cache_dtype=E4M3, scales="dynamic"),
        ],
    ),
    "quantize": ({"quantize"}, [Quantize(0, (2, 67, 3, 64)), Quantize(1, (9, 2, 64), per="tensor")]),
}
