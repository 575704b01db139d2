"""What the commands share: errors, the device, and reading and writing files."""

import argparse
import importlib.util
import os
import re
import shutil
import sys
import uuid
from pathlib import Path

import torch

# C0 and C1 controls, line separators, the codes that reorder text, and the surrogates that stand for invalid bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

MIB = 2**20


class CommandError(Exception):
    """Ends the command with this message and no traceback."""

    status = 1


def visible(text: str, keep: str = "") -> str:
    """Return the text with each control character, but those in `keep`, written as Python escapes it."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def complain(message: str) -> None:
    """Print one line, whatever the message holds."""
    print(f"headlong: {visible(message)}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(feature: str, package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise CommandError(f"{feature} needs {package}; install Headlong with its `{extra}` extra")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def default_device() -> tuple[torch.device, torch.dtype]:
    """Return the GPU in bf16, or in fp16 if it has no bf16 arithmetic; failing that, the CPU in fp32."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), torch.float32
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.device("cuda"), dtype


def read_file(path: Path, limit: int) -> bytes:
    """A pipe or a device has no size to ask for, so this reads one byte past the limit to find out."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from error
    if len(content) > limit:
        raise CommandError(f"cannot read {str(path)!r}: it is larger than the limit of {limit // MIB} MiB")
    return content


def write_file(path: Path, content: bytes | None) -> None:
    """Replace the file in one step, keeping its permissions. With no content, only find out if that would work."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise CommandError(f"cannot write {str(path)!r}: it is not an ordinary, writable file")
        draft = target.with_name(f".headlong-{uuid.uuid4().hex}")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content or b"")
                file.flush()
                os.fsync(file.fileno())  # some file systems only now report a full disk
            if content is not None:
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror}") from error
