"""`headlong generate`."""

import argparse
import importlib.util
import io
import sys

from headlong._cli.common import CommandError, positive_integer

SUMMARY = "Answer a prompt with a language model whose attention is Headlong's."
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="one message to a chat model, or the start of a text for any other")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="a name on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--max-new-tokens", type=positive_integer, default=256, metavar="N", help="stop after N (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> None:
    if not options.prompt.strip():
        raise CommandError("the prompt is empty")
    try:
        options.prompt.encode()
    except UnicodeEncodeError as error:
        raise CommandError(f"the prompt is not valid text: character {error.start + 1} is a stray byte") from error
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("generate needs transformers; install Headlong with its `generate` extra")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write characters that the terminal lacks

    from headlong._cli import answer, models

    model = models.load(options.model)
    print(answer.stream(model, options.prompt, options.max_new_tokens), file=sys.stderr)
