"""What the commands share."""

import argparse
import sys

import torch


class CommandError(Exception):
    """Ends the command with this message, no traceback and status 1."""


def complain(message: str) -> None:
    print(f"headlong: {message}", file=sys.stderr)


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
