"""The prompts of `headlong generate`, from its arguments or a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headlong._cli.common import CommandError, complain


class Prompt(NamedTuple):
    text: str
    number: int  # among the arguments, or of its line
    name: str  # for messages

    def check(self) -> bool:
        """Whether it can be used. If not, says why."""
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            complain(f"{self.name} is not valid text: character {error.start + 1} is a stray byte")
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
    """One for each line that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"cannot read {str(path)!r}: it is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise CommandError(f"cannot read {str(path)!r}: it has null bytes, so it is not text; save it as UTF-8")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    prompts = [Prompt(line, number, f"the prompt on line {number}") for number, line in lines if line]
    if not prompts:
        raise CommandError(f"{str(path)!r} has no prompts")
    return prompts
