"""Compiled kernels on disk. The cache is disposable: whatever is wrong with it costs a compilation and no more."""

import contextlib
import hashlib
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("HEADLONG_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headlong")


def entries() -> list[Path]:
    """List the entries of every version of Headlong that has used the folder."""
    try:
        return [path for path in cache_folder().iterdir() if path.suffix == ".kernel"]
    except OSError:
        return []


def unwritable() -> str | None:
    """Make the folder, and say why no entry can be stored, or return None."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        return str(error.strerror)
    return None


def load(name: str) -> bytes | None:
    """Return the entry `name`, or None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        entry = (cache_folder() / f"{name}.kernel").read_bytes()
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest == _digest(name, content):
            return content
    return None


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry `name`, built and stored if it is missing or damaged.

    An entry is a digest followed by the content, and appears by an atomic rename. So processes need no lock, which a
    killed one could leave behind; at worst several build the same entry.
    """
    if (content := load(name)) is not None:
        return content
    path, content = cache_folder() / f"{name}.kernel", build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(name, content) + content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"Headlong cannot write its kernel cache in {path.parent} ({error.strerror}), so each process will compile "
            "again. Set HEADLONG_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    return content


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
