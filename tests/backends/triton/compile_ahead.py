"""Compiles kernels for GPUs that need not be present, and prints what each uses as a line of JSON.

    python -m tests.backends.triton.compile_ahead sm_86 gfx942 [--all]

It is a program because Triton cannot compile in a process that has its interpreter on.
"""

import argparse
import inspect
import itertools
import json

import torch

import headlong
from headlong._backends.triton import forward, launch, merge
from headlong._backends.triton.devices import Device
from headlong._core.calls import MergeCall
from headlong._ops.describe import describe_attention
from tests.inputs import Case

# The shared memory that one block may use, from the CUDA programming guide and AMD's CDNA 3 specification.
DEVICES = {
    "sm_80": Device("cuda", 80, 32, 163 * 1024),
    "sm_86": Device("cuda", 86, 32, 99 * 1024),
    "sm_89": Device("cuda", 89, 32, 99 * 1024),
    "sm_90": Device("cuda", 90, 32, 227 * 1024),
    "sm_100": Device("cuda", 100, 32, 227 * 1024),
    "sm_120": Device("cuda", 120, 32, 99 * 1024),
    "gfx942": Device("hip", "gfx942", 64, 64 * 1024),
}

EVERY_OPTION = {"softcap": 9.0, "sinks": (4,), "alibi_slopes": (4,), "dropout_p": 0.1, "key_end": [64, 64]}
MASK_AND_BIAS = {"mask": (128, 128), "bias": (128, 128)}

# The widest tiles of each kind. The fp32 cases run as TF32 where their name says so.
HUNGRIEST = [
    Case("dim_256_every_option", [128, 128], None, {**EVERY_OPTION, "out_dtype": torch.float32}, dims=(256, 256)),
    Case("dim_256_mask_bias_tf32", 128, None, MASK_AND_BIAS, dims=(256, 256), dtype=torch.float32),
    Case("dim_576_512", 128, dims=(576, 512)),
]


def every_kind():
    """A case for each kind of tile, with enough keys to go round the deepest pipeline."""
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


def fp32_precision(case):
    return "tf32" if case.name.endswith("tf32") else "ieee"


def forward_launch(case, device):
    function = headlong.varlen_attention if case.packed else headlong.attention
    bound = inspect.signature(function).bind(**case.build(), return_lse=True)
    bound.apply_defaults()
    call = describe_attention(bound.arguments)._replace(dropout_seed=torch.zeros(1, dtype=torch.int64))
    return forward.prepare(call, *call.new_outputs(), device)


def merge_launch():
    """The last of two, which reads running sums as well as parts."""
    outs = [torch.zeros(2, 3, 4, 512, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    call = MergeCall(outs, [torch.zeros(2, 4, 3)] * 2, None)
    return list(merge.prepare(call, *call.new_outputs()))[-1]


def report(target, name, one):
    used = launch.compile_for(one, DEVICES[target]).metadata
    columns = getattr(used, "tmem_size", None) or 0
    line = {"target": target, "name": name, "shared_memory": used.shared, "tensor_memory": columns}
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+", choices=DEVICES)
    parser.add_argument("--all", action="store_true", help="every kind of tile, and not only the widest")
    options = parser.parse_args()
    for target in options.targets:
        for case in [*HUNGRIEST, *every_kind()] if options.all else HUNGRIEST:
            torch.backends.cuda.matmul.fp32_precision = fp32_precision(case)
            report(target, case.name, forward_launch(case, DEVICES[target]))
        report(target, "merge", merge_launch())
