"""`headlong compile`."""

import argparse
import itertools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import headlong
from headlong._backends.cuda.jit import cache, compiler
from headlong._backends.cuda.jit.program import dry_run
from headlong._backends.cuda.jit.source import Source
from headlong._backends.targets import TARGETS
from headlong._cli.common import CommandError, complain, first_line, positive_integer, require
from headlong._cli.generate import KV_DTYPES
from headlong._cli.workload import CALLS, Layer

SUMMARY = "Compile a model's CUDA kernels into the disk cache, ahead of their use. Needs no GPU."

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SIZES = ("heads", "kv_heads", "head_dim", "value_dim")
_MOST_HEADS, _MOST_COLUMNS = 1024, 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="take the heads, dims, softcap and QK-norm from its configuration")
    add("--heads", type=positive_integer, metavar="N", help="query heads")
    add("--kv-heads", type=positive_integer, metavar="N", help="KV heads (default: --heads)")
    add("--head-dim", type=positive_integer, metavar="N", help="of q and k")
    add("--value-dim", type=positive_integer, metavar="N", help="of v (default: --head-dim)")
    add("--dtype", choices=_DTYPES, default="bf16", help="of q, k and v (default: bf16)")
    add("--kv-dtype", choices=KV_DTYPES, default="auto", help="of the KV cache (default: auto, which is --dtype)")
    add("--softcap", action="store_true", help="the calls have a softcap")
    add("--alibi", action="store_true", help="the calls have ALiBi slopes")
    add("--qk-norm", action="store_true", help="the calls have a QK-norm, with weights in --dtype")
    add("--rope", choices=("halves", "interleaved", "none"), default="halves", help="its pairs (default: halves)")
    add(
        "--calls",
        nargs="+",
        choices=CALLS,
        default=["forward", "paged", "step"],
        metavar="KIND",
        help=f"from {', '.join(CALLS)} (default: forward paged step)",
    )
    add("--target", choices=TARGETS, default="sm_90", help="the GPU's architecture (default: sm_90)")
    add("--jobs", type=positive_integer, metavar="N", help="kernels at once (default: one for each core)")


def run(options: argparse.Namespace) -> None:
    layer = _layer(options)
    if torch.version.cuda is None:
        raise CommandError("this PyTorch is not a CUDA build; compile with the one that will run the kernels")
    if (fault := cache.unwritable()) is not None:
        raise CommandError(f"cannot write in {cache.cache_folder()} ({fault}); set HEADLONG_CACHE_DIR")
    sources, refusals = find_sources(layer, options.calls, options.target)
    if not sources:
        raise CommandError(f"there is nothing to compile: {refusals[0]}")
    for refusal in refusals:
        complain(f"some calls are left to triton: {refusal}")

    described = ", ".join(f"{name} {value}" for name, value in layer._asdict().items())
    print(f"{_kernels(len(sources))} for {described.replace('torch.', '')}", file=sys.stderr, flush=True)
    pool = ThreadPoolExecutor(options.jobs or os.cpu_count())  # NVRTC runs without the GIL
    try:
        compiled = sum(pool.map(_store, sources, itertools.repeat(options.target)))
    except RuntimeError as error:
        raise CommandError(f"cannot compile a kernel: {first_line(error)}; see `headlong doctor`") from error
    finally:
        pool.shutdown(cancel_futures=True)
    if lost := {source.fingerprint(options.target) for source in sources} - {path.stem for path in cache.entries()}:
        raise CommandError(f"{_kernels(len(lost))} could not be written to {cache.cache_folder()}")
    print(f"Compiled {_kernels(compiled)} into {cache.cache_folder()}, and found {len(sources) - compiled} there.")


def _kernels(count: int) -> str:
    return f"{count} kernel{'s' * (count != 1)}"


def find_sources(layer: Layer, kinds: Sequence[str], target: str = "sm_90") -> tuple[set[Source], list[str]]:
    """Return the kernels, and the reasons for which the back end declined any call."""
    refusals: dict[str, None] = {}
    with dry_run(target) as sources, headlong.use_backend("cuda"):
        for call in (call for kind in kinds for call in CALLS[kind](layer)):
            try:
                call()
            except ValueError as error:
                refusals[str(error).partition(". Without use_backend")[0]] = None
    return sources, list(refusals)


def _store(source: Source, target: str) -> bool:
    """Put the kernel in the cache, and say whether it had to be compiled."""
    before = cache.load(source.fingerprint(target))
    compiler.cubin(source, target)
    return before is None


def _layer(options: argparse.Namespace) -> Layer:
    found = {} if options.model is None else _from_model(options.model)
    heads, kv_heads, head_dim, value_dim = (getattr(options, name) or found.get(name) for name in _SIZES)
    if heads is None or head_dim is None:
        raise CommandError("give --model, or both --heads and --head-dim")
    kv_heads, value_dim = kv_heads or heads, value_dim or head_dim
    if heads % kv_heads:
        raise CommandError(f"there are {heads} heads, which is not a multiple of the {kv_heads} KV heads")
    if heads > _MOST_HEADS:
        raise CommandError(f"there are {heads} heads; it takes at most {_MOST_HEADS} heads")
    if (widest := max(head_dim, value_dim)) > _MOST_COLUMNS:
        raise CommandError(
            f"the head dim is {widest}; it takes at most {_MOST_COLUMNS}, and `--calls latent` has MLA's rows"
        )
    dtype = _DTYPES[options.dtype]
    softcap, qk_norm = (getattr(options, name) or found.get(name, False) for name in ("softcap", "qk_norm"))
    formats = dtype, KV_DTYPES[options.kv_dtype] or dtype
    return Layer(heads, kv_heads, head_dim, value_dim, *formats, softcap, options.alibi, qk_norm, options.rope)


def _from_model(name: str) -> dict[str, Any]:
    require("--model", "transformers", extra="generate")
    import transformers

    from headlong._cli.models import load_config

    config = load_config(name).get_text_config()
    try:
        heads = config.num_attention_heads
        head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
        with torch.device("meta"):  # only the layers tell whether there is a norm
            network = transformers.AutoModel.from_config(config, attn_implementation="eager", trust_remote_code=False)
        return {
            "heads": heads,
            "kv_heads": getattr(config, "num_key_value_heads", None),
            "head_dim": head_dim or config.hidden_size // heads,
            "value_dim": getattr(config, "v_head_dim", None),
            "softcap": bool(getattr(config, "attn_logit_softcapping", None)),
            "qk_norm": any(hasattr(module, "q_norm") for module in network.modules()),
        }
    except Exception as error:  # each architecture has errors of its own
        advice = "give --heads and --head-dim in its place"
        raise CommandError(f"cannot read the attention of {name!r} ({first_line(error)}); {advice}") from error
