"""`headlong generate`."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch

from headlong._cli import prompts
from headlong._cli.common import CommandError, positive_integer, require

SUMMARY = "Answer prompts with a language model whose attention is Headlong's."
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_DTYPES = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "prompts", nargs="*", default=[], metavar="PROMPT", help="a message to a chat model, or else a text's start"
    )
    source.add_argument("--file", type=Path, metavar="FILE", help="read the prompts from FILE, one a line, in UTF-8")
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="a name on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    add("--max-new-tokens", type=positive_integer, default=256, metavar="N", help="stop after N (default: 256)")
    temperature = _number("of at least 0", lambda value: 0 <= value < math.inf)
    add("--temperature", type=temperature, default=0.0, metavar="T", help="sample at T (default: 0, which is greedy)")
    fraction = _number("above 0 and at most 1", lambda value: 0 < value <= 1)
    add("--top-p", type=fraction, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--seed", type=int, default=0, metavar="N", help="the same N gives the same samples (default: 0)")
    add("--batch-size", type=positive_integer, default=16, metavar="N", help="prompts at once (default: 16)")
    add("--cache-tokens", type=positive_integer, metavar="N", help="the KV cache's size (default: what a batch needs)")
    add("--kv-dtype", choices=KV_DTYPES, default="auto", help="the KV cache's dtype (default: auto, the model's)")


def _number(wanted: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not allowed(float(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")
        return float(text)

    return number


def run(options: argparse.Namespace) -> int:
    if options.top_p < 1 and not options.temperature:
        raise CommandError("--top-p has no effect on greedy answers; add a --temperature above 0")
    given = prompts.from_file(options.file) if options.file else prompts.from_arguments(options.prompts)
    usable = [prompt for prompt in given if prompt.check()]
    if not usable:
        return 1
    require("generate", "transformers", extra="generate")

    from headlong._cli import models, runner

    model = models.load(options.model)
    answered = runner.run(model, usable, options, KV_DTYPES[options.kv_dtype], numbered=len(given) > 1)
    return 0 if answered == len(given) else 1
