"""What the commands share."""

import argparse
import re
import sys

import torch

# C0 and C1 controls, line separators, the codes that reorder text, and the surrogates that stand for stray bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class CommandError(Exception):
    """Ends the command with this message and no traceback."""

    status = 1


def visible(text: str, keep: str = "") -> str:
    """The text with each control character, but those in `keep`, written as Python escapes it."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def complain(message: str) -> None:
    """One line, whatever the message holds."""
    print(f"headlong: {visible(message)}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def default_device() -> tuple[torch.device, torch.dtype]:
    """The GPU in bf16, or in fp16 if it has no bf16 arithmetic; failing that, the CPU in fp32."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), torch.float32
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.device("cuda"), dtype
