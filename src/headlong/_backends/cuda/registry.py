"""What each kernel serves. Declining, `explain` and the table in docs/support.md all read this."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.targets import TARGETS, Target, assumed
from headlong._core.checks import dtype_names
from headlong._core.limits import FP8_DTYPES


class Kernel(NamedTuple):
    path: str  # in `kernels`, without ".cu"
    summary: str
    dtypes: tuple[torch.dtype, ...]  # of the queries, or of the first input
    features: tuple[str, ...] = ()  # as `Spec.features` names them. A call that uses any other is declined
    max_head_dim: int | None = None  # with one, rows must also be whole 16-byte chunks
    limits: Mapping[str, int] = {}
    architectures: tuple[str, ...] = ("sm_90",)

    @property
    def name(self) -> str:
        return f"headlong_{self.path.rpartition('/')[2]}"

    def __str__(self) -> str:
        return f"{self.name} ({self.summary})"

    def decline(
        self, x: Tensor, *rows: Tensor, features: Mapping[str, bool] = {}, sizes: Mapping[str, int] = {}
    ) -> str | None:
        """Say why it cannot serve a call on `x`, or return None. `rows` have the head dims, and `sizes` the limits'."""
        if isinstance(gpu := assumed.get() or _gpu(x.device), str):
            return gpu
        if gpu.architecture not in self.architectures:
            return f"{self.name} runs on {', '.join(self.architectures)}, and the GPU is an {gpu.architecture}"
        if x.dtype not in self.dtypes:
            return f"{self.name} serves {dtype_names(self.dtypes)}, not {x.dtype}"
        if lacking := [name for name, used in features.items() if used and name not in self.features]:
            return f"{self.name} does not serve {' or '.join(lacking)}"
        for tensor in rows:
            dim, multiple = tensor.shape[-1], 16 // tensor.itemsize
            if dim % multiple or dim > (self.max_head_dim or dim):
                dims = f"head dims that are multiples of {multiple} up to {self.max_head_dim}"
                return f"{self.name} serves {dims}, not {dim}"
        for name, size in sizes.items():
            if size > self.limits[name]:
                return f"{self.name} serves at most {self.limits[name]} {name}, not {size}"
        return None


_PORTABLE = tuple(TARGETS)
_HALF = (torch.bfloat16, torch.float16)
_FLOAT = (*_HALF, torch.float32)
_ATTENTION = ("packed", "windows", "softcap", "ALiBi", "sinks")
_MASKS = ("key ranges", "BlockMask", "mask")
_SCORES = ("score_mod", "bias", "dropout")
_SHORT = ("windows", "softcap", "ALiBi", "sinks", "key ranges", "mask", "bias", "dropout")
_CACHE = (*_ATTENTION, "paged", "FP8 cache", "dynamic scales", "draft trees")

# The kernels count these in 32 bits. A row is one head of one token, and each packed sequence pads the rows by a token.
_ROWS = {"rows": 2**30}
_BATCH = {**_ROWS, "packed sequences": 2**22}
_LISTED = {**_BATCH, "keys under a mask": 2**24}

FORWARD = Kernel(
    "sm90/forward", "persistent, TMA and wgmma", _HALF, (*_CACHE, *_MASKS, *_SCORES, "max score"), 256, _LISTED
)
FORWARD_FP8 = Kernel(
    "sm90/forward_fp8",
    "persistent, TMA and wgmma",
    FP8_DTYPES,
    (*_ATTENTION, "FP8 keys", "FP8 output", *_MASKS, "max score"),
    256,
    _LISTED,
)
WIDE = Kernel(
    "sm90/wide",
    "persistent, a warpgroup for the softmax and two for the output",
    _HALF,
    (*_ATTENTION, "paged", "FP8 cache", "draft trees", "q as a pair", "LatentCache", "max score"),
    576,
    _BATCH,
)
DECODE = Kernel(
    "smxx/decode",
    "split keys, merged in the kernel",
    _HALF,
    _CACHE,
    512,
    # More queries fill the forward kernel's tiles well enough.
    {**_BATCH, "queries a sequence": 8, "16-key units": 2**30},
    _PORTABLE,
)
MERGE_SPLITS = Kernel("smxx/merge_splits", "a merge of a forward kernel's KV splits", _HALF)
WIDEN_KV = Kernel("smxx/widen_kv", "FP8 keys and values in 16 bits, for a long prefill", _HALF)
BACKWARD = Kernel(
    "sm90/backward",
    "persistent, TMA and wgmma",
    _HALF,
    (*_ATTENTION, *_MASKS, *_SCORES),
    256,
    {**_LISTED, "work tiles": 2**30, "learned elements": 2**30},
)
BACKWARD_WIDE = Kernel("sm90/backward_wide", "head dims over 256, by way of P and dS", _HALF, _ATTENTION, 576, _BATCH)
BACKWARD_PREPROCESS = Kernel("sm90/backward_preprocess", "delta, and the gradients of unseen rows", _HALF)
SHORT_FORWARD = Kernel(
    "sm90/short_forward",
    "many short sequences, a small CTA for each",
    _HALF,
    ("packed", *_SHORT),
    128,
    {**_LISTED, "keys of a dense sequence": 96},
)
SHORT_LIST = Kernel("sm90/short_list", "the forward kernels' tiles of a packed batch", _HALF)
SHORT_BACKWARD = SHORT_FORWARD._replace(path="sm90/short_backward")
SPARSE_BACKWARD_DQ = Kernel(
    "sm90/sparse_backward_dq",
    "dq, P and dS of sparse attention",
    _HALF,
    max_head_dim=576,
    # A longer sum would need the promotion of attention/promotion.cuh.
    limits={**_ROWS, "rows of k": 2**30, "entries a query": 2**15, "heads a KV head": 128},
)
SPARSE_BACKWARD_DKV = Kernel("sm90/sparse_backward_dkv", "each entry's share of dk and dv", _HALF)
SPARSE_BACKWARD_SUM = Kernel("sm90/sparse_backward_sum", "those shares, added in a fixed order", _HALF)
SPARSE_BACKWARD_PREPROCESS = Kernel("sm90/sparse_backward_preprocess", "delta, and the checked indices", _HALF)
SPARSE_BACKWARD_POSTPROCESS = Kernel("sm90/sparse_backward_postprocess", "dk and dv from their sums", _HALF)
BLOCK_STATES = Kernel("smxx/block_states", "a BlockMask's lists as a table", (*_HALF, *FP8_DTYPES))
TILE_MAP = Kernel("smxx/tile_map", "the tiles that a mask leaves", (*_HALF, *FP8_DTYPES))
# A lane of these three holds 16 columns.
APPEND_KV = Kernel("smxx/append_kv", "norm, RoPE and store", _HALF, max_head_dim=512, limits=_ROWS)
ROTATE = Kernel("smxx/rotate", "norm and RoPE", _HALF, max_head_dim=512, limits=_ROWS, architectures=_PORTABLE)
ROTATE_BACKWARD = ROTATE._replace(path="smxx/rotate_backward", summary="the gradients of norm and RoPE")
SCATTER = Kernel("smxx/scatter", "a store to a cache", _FLOAT, ("dynamic scales",), architectures=_PORTABLE)
STORE_LATENT = Kernel("smxx/store_latent", "a store to a LatentCache", _FLOAT, architectures=_PORTABLE)
# Its parts must fit 4 KB of arguments.
MERGE = Kernel("smxx/merge", "a merge of partial results", _FLOAT, limits={"parts": 32}, architectures=_PORTABLE)
QUANTIZE = Kernel(
    "smxx/quantize",
    "one launch for the scales, and one for the data",
    _FLOAT,
    # Each scale takes a counter, and a word of shared memory. The others are counted in 32 bits.
    limits={"scales": 1024, "tokens": 2**31, "bytes a token": 2**24},
    architectures=_PORTABLE,
)

KERNELS = tuple(value for value in tuple(globals().values()) if isinstance(value, Kernel))


def target(device: torch.device) -> Target:
    """Return the GPU that an accepted call's tensors are on, or are assumed to be."""
    gpu = assumed.get() or _gpu(device)
    assert isinstance(gpu, Target)
    return gpu


def capability(device: torch.device) -> int | None:
    """Return the compute capability that the kernels are chosen for, or None if that is not an NVIDIA GPU's."""
    return None if isinstance(gpu := assumed.get() or _gpu(device), str) else gpu.capability


def unsuitable(device: torch.device) -> str | None:
    """Say why no kernel can run on this device, or return None."""
    if isinstance(gpu := _gpu(device), str):
        return gpu
    known = sorted({architecture for kernel in KERNELS for architecture in kernel.architectures})
    return None if gpu.architecture in known else f"it runs on {', '.join(known)}, and the GPU is an {gpu.architecture}"


@functools.cache
def _gpu(device: torch.device) -> Target | str:
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA GPU, and the tensors are on {'an AMD GPU' if device.type == 'cuda' else device}"
    if sys.platform != "linux":
        return "it needs Linux"
    gpu: Any = torch.cuda.get_device_properties(device)
    own = Target(f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin, gpu.multi_processor_count)
    return _as_older(own, name) if (name := os.environ.get("HEADLONG_TARGET")) else own


def _as_older(gpu: Target, name: str) -> Target:
    """Give the GPU an older one's instructions, and for "sm_86" as against "compute_86" no more than its sizes."""
    # Hopper's own instructions run on no other GPU.
    older = [each for each in TARGETS.values() if each.capability <= min(gpu.capability, 89)]
    choices = {each.architecture: each for each in older}
    choices |= {f"compute_{each.capability}": gpu._replace(architecture=each.architecture) for each in older}
    if name not in choices:
        raise ValueError(f"HEADLONG_TARGET is {name!r}; on an {gpu.architecture} it must be one of {list(choices)}")
    architecture, shared_bytes, sms, _ = choices[name]
    return Target(architecture, min(shared_bytes, gpu.shared_bytes), min(sms, gpu.sms), virtual=True)
