"""Compile kernels for GPUs that need not be present, and print what each uses as a line of JSON.

    python -m tests.backends.triton.compile_ahead TARGET... [FAMILY] [--all]

It is a program because Triton cannot compile in a process that has its interpreter on.
"""

import argparse
import contextlib
import functools
import inspect
import io
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

import headlong
from headlong._backends import targets
from headlong._backends.triton import (
    backward,
    forward,
    launch,
    merge,
    paged,
    quantize,
    rotate,
    rotate_backward,
    sparse,
    sparse_backward,
    step,
    store,
)
from headlong._backends.triton.devices import Device, of_target
from headlong._core.calls import (
    BackwardCall,
    MergeCall,
    QuantizeCall,
    RotateBackwardCall,
    RotateCall,
    Rotation,
    StepCall,
)
from headlong._core.flex import traced
from headlong._core.sparse import SparseBackwardCall
from headlong._core.spec import KV
from headlong._ops.attention import describe_attention
from headlong._ops.paged import describe_paged
from headlong._ops.sparse import as_pools, describe_sparse
from headlong._ops.store import describe_store
from tests.inputs import Case
from tests.paged_inputs import E4M3, E5M2, PagedCase
from tests.sparse_inputs import SparseCase

# AMD's is from its CDNA 3 specification.
DEVICES = {name: of_target(target) for name, target in targets.TARGETS.items()}
DEVICES["gfx942"] = Device("hip", "gfx942", 64, 64 * 1024, 304)
BUDGET = 64 * 1024  # every call fits in this, on any target
TARGETS = DEVICES | {f"{name}_in_64_kb": device._replace(shared_memory=BUDGET) for name, device in DEVICES.items()}

EVERY_OPTION = {"softcap": 9.0, "sinks": (4,), "alibi_slopes": (4,), "dropout_p": 0.1, "key_end": [64, 64]}
MASK_AND_BIAS = {"mask": (128, 128), "bias": (128, 128)}

# The widest tiles of each kind. The fp32 cases run as TF32 where their name says so.
HUNGRIEST = [
    Case("dim_256_every_option", [128, 128], None, {**EVERY_OPTION, "out_dtype": torch.float32}, dims=(256, 256)),
    Case("dim_256_mask_bias_tf32", 128, None, MASK_AND_BIAS, dims=(256, 256), dtype=torch.float32),
    Case("dim_576_512", 128, dims=(576, 512)),
]

# One that needs all three backward kernels, and one that leaves the least room of all on sm_90.
HUNGRY_BACKWARD = Case("backward_dim_128_mask_bias", 128, None, MASK_AND_BIAS, dims=(128, 128))
TIGHTEST_BACKWARD = Case("backward_dim_256", 128, dims=(256, 256))

# Split, so that it has a merge as well.
HUNGRIEST_PAGED = PagedCase(
    "paged_dim_256_e4m3", [600, 9], [4, 1], {"max_seqlen_q": 4, "sinks": (8,)}, dims=(256, 256), cache_dtype=E4M3,
    scales="head", indices="int64",
)  # fmt: skip


def every_paged_kind():
    """Yield a case for each way of widening a cache, at each height of tile. The keys are split."""
    dtypes = {
        "bf16": (torch.bfloat16, None),
        "e4m3": (torch.bfloat16, E4M3),
        "fp16_e5m2": (torch.float16, E5M2),
        "bf16_over_fp16": (torch.bfloat16, torch.float16),
        "fp32_over_fp16": (torch.float32, torch.float16),
    }
    for dim, kind, queries in itertools.product([(16, 16), (128, 128), (256, 256), (576, 512)], dtypes, (1, 8, 70)):
        if queries == 8 and (dim[0] != 128 or kind.startswith("fp")):
            continue
        name, (dtype, cache_dtype) = f"paged_dim_{dim[0]}_{queries}_queries_{kind}", dtypes[kind]
        yield PagedCase(name, [1500, 70], queries, dims=dim, dtype=dtype, cache_dtype=cache_dtype, q_size=3)
    yield PagedCase("paged_balanced", [20000, *[3] * 140], 1, dims=(128, 128))


def every_kind():
    """Yield a case for each kind of tile, with enough keys to go round the deepest pipeline."""
    dims = [(16, 16), (64, 64), (128, 128), (256, 256), (576, 512)]
    kinds = {"bf16": torch.bfloat16, "fp32": torch.float32, "tf32": torch.float32}
    extras = {"plain": {}, "mask_bias": MASK_AND_BIAS, "unaligned": {}}
    for dim, kind, extra, queries in itertools.product(dims, kinds, extras, (1, 20, 130)):
        if queries == 20 and (kind, extra) != ("bf16", "plain"):
            continue
        options = {"causal": True, **dict.fromkeys(extras[extra], (queries, 656))}
        layout = "unaligned" if extra == "unaligned" else "contiguous"
        name = f"dim_{dim[0]}_{queries}_queries_{extra}_{kind}"
        yield Case(name, queries, 656, options, dims=dim, dtype=kinds[kind], layout=layout)


def every_split_kind():
    """Yield fp32 cases with enough rows to be split ahead of the forward kernel."""
    extras = {}, {"mask": (528, 528), "bias": (528, 528)}, {"score_mod": "buckets"}
    for dim, extra in itertools.product((64, 128, 256), extras):
        name = "_".join([f"split_dim_{dim}", *extra])
        yield Case(name, 528, None, extra, batch=1, heads=(1, 1), dims=(dim, dim), dtype=torch.float32)


def every_backward_kind():
    """Yield a case for each kind of backward tile. Those do not depend on the lengths."""
    dims = [(16, 16), (64, 64), (128, 128), (256, 256), (576, 512)]
    kinds = {"bf16": torch.bfloat16, "fp32": torch.float32, "tf32": torch.float32}
    for dim, kind, (extra, keys) in itertools.product(dims, kinds, (("plain", 0), ("mask_bias", 528), ("odd", 531))):
        if extra == "odd" and kind != "bf16":
            continue
        options = {"causal": True} | ({"mask": (400, keys), "bias": (400, keys)} if keys else {})
        name = f"backward_dim_{dim[0]}_{extra}_{kind}"
        yield Case(name, 400, keys or 528, options, batch=1, heads=(2, 1), dims=dim, dtype=kinds[kind])


def every_rotation_kind():
    """Yield paged cases and options of `rotation_launches`, which between them take every branch of its kernels."""
    yield HUNGRIEST_PAGED, {}
    yield PagedCase("rope_dim_128", [70, 9], 1, dims=(128, 128)), {"norm": False, "positions": False}
    yield PagedCase("norm_dim_576_512", [70, 9], 2, dims=(576, 512), cache_dtype=E5M2), {"rope": False}
    odd = PagedCase("interleaved_dim_7", [9], 2, dims=(7, 3), dtype=torch.float32, cache_dtype=torch.bfloat16)
    yield replace(odd, page_size=None), {"interleaved": True}
    yield PagedCase("store_alone", [70, 9], [2, 1]), {"norm": False, "rope": False}


def every_fp8_kind():
    """Yield a case, and the formats of q, of k and v, and of the output. The first is split, with the widest tiles."""
    yield Case("fp8_dim_256", 40, 1100, batch=1, dims=(256, 256)), (E4M3, E4M3, E4M3)
    for dim, queries in [(64, 130), (128, 1), (128, 20), (128, 130), (256, 130), (72, 130)]:
        case = Case(f"fp8_dim_{dim}_{queries}_queries", queries, 656, {"causal": True}, dims=(dim, dim))
        yield case, (E4M3, E4M3, None)
    yield Case("fp8_dim_576_512", 130, 656, dims=(576, 512)), (E5M2, E4M3, None)
    yield Case("fp8_packed_dim_128", [130, 70], None, {"softcap": 9.0}, dims=(128, 128)), (E5M2, E5M2, E5M2)
    yield Case("fp8_mask_bias_dim_256", 128, None, MASK_AND_BIAS, dims=(256, 256)), (E4M3, E5M2, None)
    yield Case("bf16_over_fp8_dim_256", 130, 656, dims=(256, 256)), (None, E4M3, None)
    yield Case("fp32_over_fp8_dim_128", 130, 656, dims=(128, 128), dtype=torch.float32), (None, E4M3, None)
    yield Case("fp8_output_dim_256", 130, 656, dims=(256, 256)), (None, None, E4M3)


def every_tree_kind():
    """Yield cases with a tree, dynamic scales or both. The first has all that they add to the kernels."""
    options = {"alibi_slopes": (8,), "max_seqlen_q": 2}
    dynamic, tree = {"cache_dtype": E4M3, "scales": "dynamic"}, {"tree": "random"}
    yield PagedCase("tree_dynamic_fp16", [70, 9], [2, 1], options, dtype=torch.float16, **dynamic, **tree)
    for dim, queries in itertools.product([(128, 128), (256, 256), (576, 512)], (1, 8, 64)):
        for name, fields in (("tree", tree), ("dynamic", dynamic)):
            yield PagedCase(f"{name}_dim_{dim[0]}_{queries}_queries", [1500, 70], queries, dims=dim, **fields)
    yield PagedCase("tree_dynamic_packed", [1500, 70], [64, 1], options | {"max_seqlen_q": 64}, **dynamic, **tree)
    yield PagedCase("tree_dynamic_long", [70000], 20, page_size=None, dtype=torch.float16, **dynamic, **tree)
    yield PagedCase("tree_dynamic_fp32", [1500, 70], 20, dims=(128, 128), dtype=torch.float32, **dynamic, **tree)


def every_sparse_kind():
    """Yield a case for each way of loading named rows, at each height of tile. The first has a backward pass."""
    yield SparseCase("sparse", 2, 600, {"sinks": (128,)}, 700, heads=(128, 1), counts="random", backward=True)
    rows = {
        "v32": {"latent": 656},
        "v4": {"latent": 584, "dims": (512, 512)},
        "e4m3": {"cache_dtype": E4M3},
        "plain": {},
    }
    rows["dynamic"] = {"cache_dtype": E4M3, "scales": "dynamic", "dims": (128, 128), "pool": "token_major"}
    rows["unaligned"] = {"dims": (100, 20), "pool": "token_major"}
    for kind, heads, dtype in itertools.product(rows, (128, 64, 16), (torch.bfloat16, torch.float16, torch.float32)):
        if heads != 64 or dtype == torch.bfloat16:
            shape = {"heads": (heads, 1), "page_size": 16, "dtype": dtype, "backward": kind in ("plain", "unaligned")}
            yield SparseCase(f"sparse_{kind}_{heads}_heads_{dtype}", 2, 200, rows=300, **shape, **rows[kind])


def in_fp8(arguments, formats):
    """Quantise the arguments, with a scale for each head."""
    q_format, cache_format, out_format = formats
    changed = {}
    for name, format in zip("qkv", (q_format, cache_format, cache_format), strict=True):
        if format is not None:
            with headlong.use_backend("torch"):
                changed[name] = headlong.quantize(arguments[name], format)
    if out_format is not None:
        q = arguments["q"]
        out_scale = torch.linspace(0.01, 0.03, q.shape[-2], device=q.device)[:, None]
        changed |= {"out_dtype": out_format, "out_scale": out_scale}
    return arguments | changed


def fp32_precision(case):
    return "tf32" if case.name.endswith("tf32") else "ieee"


def by_name(function, **arguments):
    bound = inspect.signature(function).bind(**{"return_lse": True} | arguments)
    bound.apply_defaults()
    return bound.arguments


def describe(case, formats=(None, None, None)):
    function = headlong.varlen_attention if case.packed else headlong.attention
    call = describe_attention(traced(by_name(function, **in_fp8(case.build(), formats))))
    return call._replace(score=call.score._replace(dropout_seed=torch.zeros(1, dtype=torch.int64)))


def forward_launches(case, device, *formats):
    call = describe(case, *formats)
    return list(forward.prepare(call, *call.new_outputs(), device))


def describe_backward(attention):
    out, lse = attention.new_outputs()
    dout = torch.empty_like(out, dtype=attention.q.dtype)
    return BackwardCall(attention, out, lse, dout, None, out.dtype, wants_dbias=True, whole_rows=True)


def backward_launches(case, device):
    call = describe_backward(describe(case))
    return [one for one, _ in backward.prepare(call, call.new_outputs(), device)]


def paged_launches(case, device, q_format=None):
    call = describe_paged(by_name(headlong.paged_attention, **in_fp8(case.build(), (q_format, None, None))))
    return list(paged.prepare(call, *call.new_outputs(), device))


def sparse_launches(case, device):
    """Return those of the forward pass, any backward pass with atomics and without, and a `LatentCache`'s store."""
    arguments = case.build()
    call = as_pools(describe_sparse(by_name(headlong.sparse_attention, **arguments) | {"return_max": case.backward}))
    out, lse, largest = call.new_outputs()
    launches = list(sparse.prepare(call, out, lse, largest, device))
    for ordered in (False, True) if case.backward else ():
        gradients = SparseBackwardCall(call._replace(deterministic=ordered), out, lse, out, lse, case.shared)
        launches += list(sparse_backward.prepare(gradients, *gradients.new_outputs(), device))[3 * ordered :]
    if case.latent:
        rows = {"k": call.q[:, :1], "v": None, "k_cache": arguments["k"], "v_cache": None, "slots": torch.arange(2)}
        launches.append(store.prepare(describe_store(rows), device))
    return launches


def store_launch(device, dynamic=False):
    tokens = torch.zeros(3, 2, 128, dtype=torch.bfloat16)
    scale = torch.ones(4, 16, 2, 1) if dynamic else torch.ones(2, 1)
    cache = headlong.Quantized(torch.zeros(4, 16, 2, 128, dtype=E4M3), scale, dynamic)
    arguments = {"k": tokens, "v": tokens, "k_cache": cache, "v_cache": cache, "slots": torch.arange(3)}
    return store.prepare(describe_store(arguments), device)


def quantize_launches(x, device, format=E4M3, per_head=True):
    call = QuantizeCall(x, format, per_head, None)
    return quantize.prepare(call, *call.new_outputs(), device)


def merge_launch():
    """Return the last launch of two, which reads a running state as well as parts."""
    outs = [torch.zeros(2, 3, 4, 512, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    call = MergeCall(outs, [torch.zeros(2, 4, 3)] * 2, None)
    return list(merge.prepare(call, *call.new_outputs()))[-1]


def rotation_launches(case, device, norm=True, rope=True, interleaved=False, positions=True):
    """Return the launches of `qk_norm_rope` and its backward pass, and the first of `attention_step`."""
    attention = describe_paged(by_name(headlong.paged_attention, **case.build()))
    q = attention.q
    k, v = (q.new_zeros(*q.shape[:-2], *cache.shape[2:]) for cache in (attention.k, attention.v))
    weight = q.new_zeros(q.shape[-1]) if norm else None
    table = torch.zeros(attention.kv.capacity, q.shape[-1] // 2) if rope else None
    positions = torch.zeros(q.shape[:-2], dtype=torch.int64) if rope and positions else None
    rotation = Rotation(weight, weight, 1e-6, 0.0, table, table, interleaved, positions)
    call = RotateCall(q, k, rotation, None)
    outs = call.new_outputs()
    return [
        rotate.prepare(call, *outs),
        rotate_backward.prepare(RotateBackwardCall(*outs, call), *outs, device)[0],
        next(step.prepare(StepCall(attention, k, v, rotation), *attention.new_outputs(), device)),
    ]


def report(target, name, *launches):
    for one in launches:
        used = launch.compile_for(one, TARGETS[target]).metadata
        line = {"target": target, "name": name, "kernel": used.name, "shared_memory": used.shared}
        print(json.dumps(line | {"tensor_memory": getattr(used, "tmem_size", None) or 0}), flush=True)


def report_forward(target, everything):
    device = TARGETS[target]
    for case in [*HUNGRIEST, *every_kind()] if everything else HUNGRIEST:
        torch.backends.cuda.matmul.fp32_precision = fp32_precision(case)
        report(target, case.name, *forward_launches(case, device))
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    for case in [HUNGRIEST_PAGED, *every_paged_kind()] if everything else [HUNGRIEST_PAGED]:
        report(target, case.name, *paged_launches(case, device))
    report(target, "store", store_launch(device))
    report(target, "merge", merge_launch())


def report_backward(target, everything):
    device = TARGETS[target]
    for case in [*HUNGRIEST, *every_backward_kind()] if everything else [HUNGRY_BACKWARD]:
        torch.backends.cuda.matmul.fp32_precision = fp32_precision(case)
        report(target, case.name, *backward_launches(case, device))
    if target == "sm_90":
        report(target, TIGHTEST_BACKWARD.name, backward_launches(TIGHTEST_BACKWARD, device)[1])


def report_fp32(target, everything):
    device = TARGETS[target]
    whole = [case for case in every_kind() if case.name.endswith("fp32")] if everything else []
    for case in whole:
        report(target, case.name, *forward_launches(case, device))
    for case in itertools.islice(every_split_kind(), None if everything else 1):
        report(target, case.name, *backward_launches(case, device)[0 if everything else -1 :])
        if everything:
            report(target, case.name, *forward_launches(case, device))


def report_rotation(target, everything):
    for case, options in every_rotation_kind() if everything else [(HUNGRIEST_PAGED, {})]:
        report(target, case.name, *rotation_launches(case, TARGETS[target], **options))


def report_fp8(target, everything):
    device = TARGETS[target]
    for case, formats in itertools.islice(every_fp8_kind(), None if everything else 1):
        report(target, case.name, *forward_launches(case, device, formats))
    for dtype in (E4M3, torch.bfloat16, torch.float32) if everything else ():
        case = PagedCase(f"fp8_over_{dtype}", [500, 70], [1, 70], dims=(256, 256), cache_dtype=dtype)
        report(target, case.name, *paged_launches(case, device, E4M3))
    report(target, "quantize", *quantize_launches(torch.zeros(3, 2, 128, dtype=torch.bfloat16), device))


def report_long(target, everything):
    device = TARGETS[target]
    for dim in (64, 128, 256, 512) if everything else (64,):
        x = torch.empty(8, 2**17, 1, dim, dtype=torch.float16, device="meta")
        call = describe(Case("long", 1, None, {"causal": True}))._replace(q=x, kv=KV(x, x), out_dtype=x.dtype)
        gradients = describe_backward(call)
        steps = backward.prepare(gradients, gradients.new_outputs(), device)
        launches = *forward.prepare(call, *call.new_outputs(), device), *(one for one, _ in steps)
        report(target, f"long_dim_{dim}", *launches)


def report_trees(target, everything):
    device = TARGETS[target]
    for number, case in enumerate(itertools.islice(every_tree_kind(), None if everything else 1)):
        first = rotation_launches(case, device, positions=False)[2:] if number < 3 else []
        report(target, case.name, *first, *paged_launches(case, device))
    report(target, "store", store_launch(device, dynamic=True))


def report_masks(target, everything):
    device = TARGETS[target]
    options = {"key_ranges": "shared_prompt", "mask": "documents/64", "score_mod": "buckets", "dropout_p": 0.1}
    for dim in (64, 128, 256) if everything else (64,):
        case = Case(f"masks_dim_{dim}", 400, None, options, dims=(dim, dim))
        gradients = describe_backward(describe(case))._replace(wanted_captured=1)
        steps = backward.prepare(gradients, gradients.new_outputs(), device)
        report(target, case.name, *forward_launches(case, device), *(one for one, _ in steps))
    for queries in (1, 70) if everything else ():
        case = PagedCase(f"ranges_{queries}_queries", [1500, 70], queries, {"key_ranges": "prefix"}, dims=(128, 128))
        report(target, case.name, *paged_launches(case, device))


def report_sparse(target, everything):
    for case in itertools.islice(every_sparse_kind(), None if everything else 2):
        report(target, case.name, *sparse_launches(case, TARGETS[target]))


@functools.cache
def _without_interpreter():
    """One process for all the tests, since importing PyTorch takes as long as most of them."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        process.submit(int).result()  # which starts it
    return process


def _printed_by_main(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(arguments)
    return printed.getvalue()


def check_fit(targets, *flags):
    """Run this program, check that each kernel fits its target, and return the kernels' names for each target."""
    printed = _without_interpreter().submit(_printed_by_main, [*targets, *flags]).result()
    kernels = [json.loads(line) for line in printed.splitlines()]
    for kernel in kernels:
        assert kernel["shared_memory"] <= TARGETS[kernel["target"]].shared_memory, kernel
        assert kernel["tensor_memory"] <= 512, kernel  # the columns that Blackwell has
    return [[kernel["kernel"] for kernel in kernels if kernel["target"] == target] for target in targets]


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    for flag, family, words in (
        ("--backward", report_backward, "the backward kernels, and not the others"),
        ("--fp32", report_fp32, "likewise for those of both passes that take fp32 in bf16 parts"),
        ("--rotation", report_rotation, "likewise for those of QK-norm, RoPE and the step"),
        ("--fp8", report_fp8, "likewise for FP8 queries and outputs, and quantising"),
        ("--long", report_long, "likewise for those of both passes whose sums run in segments"),
        ("--trees", report_trees, "likewise for trees of drafts and dynamic scales"),
        ("--masks", report_masks, "likewise for those of both passes with key ranges, a BlockMask and a score_mod"),
        ("--sparse", report_sparse, "likewise for those of sparse attention and of a LatentCache"),
    ):
        parser.add_argument(flag, dest="family", action="store_const", const=family, default=report_forward, help=words)
    parser.add_argument("--all", action="store_true", help="every kind of tile, and not only the widest")
    options = parser.parse_args(arguments)
    for target in options.targets:
        torch.backends.cuda.matmul.fp32_precision = "ieee"  # which a family may change
        options.family(target, options.all)


if __name__ == "__main__":
    main()
