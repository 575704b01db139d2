"""Standard output and error for all the commands: text stays text, and a write that fails is reported."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from headlong._cli.common import CommandError, visible

# How a download's progress bar redraws itself: a write that starts with a return, or that moves the cursor up.
_REDRAW = re.compile(r"\r|(\x1b\[A)*")


class OutputError(CommandError):
    """Some of the results were lost."""

    def __init__(self, reason: str | None, status: int = 1) -> None:
        super().__init__(f"cannot write to standard output: {reason}")
        self.status = status


class _Stream(io.TextIOBase):
    """Escapes control characters, and holds nothing back. After a write has failed, it drops the rest."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # Python gives None for one that was closed at the start

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def _send(self, stream: TextIO, text: str, redraw: str = "") -> None:
        shown = visible(text, keep="\n\t").encode(self.encoding, "backslashreplace").decode(self.encoding)
        try:
            stream.write(redraw + shown)
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())  # Python flushes once more as it exits
            raise


class _Output(_Stream):
    def write(self, text: str) -> int:
        if self._stream is None:
            raise OutputError("it is closed")
        try:
            self._send(self._stream, text)
        except BrokenPipeError as error:
            raise OutputError("the pipe is closed", status=141) from error  # as a shell gives for SIGPIPE
        except OSError as error:
            raise OutputError(error.strerror) from error
        return len(text)


class _Errors(_Stream):
    """There is nowhere to report a failure of this stream, and it is no reason to give up the results."""

    def write(self, text: str) -> int:
        if self._stream is not None:
            split = match.end() if (match := _REDRAW.match(text)) else 0
            with contextlib.suppress(OSError):
                self._send(self._stream, text[split:], redraw=text[:split])
        return len(text)

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self._stream is None else self._stream.fileno()


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Cover whatever Python writes, such as argparse's messages, rich's tables, warnings and logs."""
    with contextlib.redirect_stdout(_Output(sys.stdout)), contextlib.redirect_stderr(_Errors(sys.stderr)):
        yield
