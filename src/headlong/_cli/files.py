"""Reads the files that the commands are given, up to a limit, and writes their results whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from headlong._cli.common import CommandError

MIB = 2**20


def read(path: Path, limit: int) -> bytes:
    """A pipe or a device has no size to ask for, so this reads one byte past the limit to find out."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from error
    if len(content) > limit:
        raise CommandError(f"cannot read {str(path)!r}: it is larger than the limit of {limit // MIB} MiB")
    return content


def write(path: Path, content: bytes | None) -> None:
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
