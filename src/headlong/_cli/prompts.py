"""The prompts of `headlong generate`, from its arguments or a file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headlong._cli.common import MIB, CommandError, complain, read_file

# A tokenizer takes some hundred times a text's size in memory, and aborts the process if it cannot get that.
MAX_PROMPT_BYTES = 4 * MIB
MAX_FILE_BYTES = 32 * MIB
MAX_PROMPTS = 100_000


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


def from_arguments(texts: Sequence[str]) -> list[Prompt]:
    return [
        Prompt(text, number, f"prompt {number}" if len(texts) > 1 else "the prompt")
        for number, text in enumerate(texts, 1)
    ]


def from_file(path: Path) -> list[Prompt]:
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
