"""`headlong generate`: its arguments and its prompts."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from headlong._cli.common import MIB, CommandError, complain, positive_integer, read_file

SUMMARY = "Answer prompts with a language model whose attention is Headlong's."
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_DTYPES = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}

# A tokenizer takes some hundred times a text's size in memory, and aborts the process if it cannot get that.
MAX_PROMPT_BYTES = 4 * MIB
MAX_FILE_BYTES = 32 * MIB
MAX_PROMPTS = 100_000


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
    given = _prompts_from_file(options.file) if options.file else _prompts_from_arguments(options.prompts)
    usable = [prompt for prompt in given if prompt.check()]
    if not usable:
        return 1
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("generate needs transformers; install Headlong with its `generate` extra")

    from headlong._cli import models, runner

    model = models.load(options.model)
    answered = runner.run(model, usable, options, KV_DTYPES[options.kv_dtype], numbered=len(given) > 1)
    return 0 if answered == len(given) else 1


class Prompt(NamedTuple):
    text: str
    number: int  # among the arguments, or of its line
    name: str  # for messages

    def check(self) -> bool:
        """Return whether it can be used, and if not, print why."""
        try:
            size = len(self.text.encode())
        except UnicodeEncodeError as error:
            complain(f"{self.name} is not valid text: character {error.start + 1} is an invalid byte")
            return False
        if size > MAX_PROMPT_BYTES:
            limit = f"{MAX_PROMPT_BYTES // MIB} MiB"
            complain(f"{self.name} is too long: it has {size:,} bytes, and the limit is {limit}")
            return False
        if not self.text.strip():
            complain(f"{self.name} is empty")
            return False
        return True


def _prompts_from_arguments(texts: Sequence[str]) -> list[Prompt]:
    return [
        Prompt(text, number, f"prompt {number}" if len(texts) > 1 else "the prompt")
        for number, text in enumerate(texts, 1)
    ]


def _prompts_from_file(path: Path) -> list[Prompt]:
    """Return a prompt for each line that is not blank."""
    try:
        text = read_file(path, MAX_FILE_BYTES).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise CommandError(f"cannot read {str(path)!r}: it is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise CommandError(f"cannot read {str(path)!r}: it has null bytes, so it is not text; save it as UTF-8")
    prompts, number, start = list[Prompt](), 1, 0
    for line in re.finditer(r"\S.*", text):
        if len(prompts) == MAX_PROMPTS:
            raise CommandError(f"{str(path)!r} has more prompts than the limit of {MAX_PROMPTS:,}")
        number, start = number + text.count("\n", start, line.start()), line.start()
        prompts.append(Prompt(line[0].rstrip(), number, f"the prompt on line {number}"))
    if not prompts:
        raise CommandError(f"{str(path)!r} has no prompts")
    return prompts
