import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from headlong._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def assert_refused(self, *words):
        assert (self.status, self.out) == (1, "")
        (line,) = self.err.splitlines()
        assert line.startswith("headlong: ")
        assert all(word in line for word in words), line


@pytest.fixture
def command(capsys):
    """Runs `headlong` in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def process():
    """Runs `python -m headlong`, with more environment variables."""

    def run(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        done = subprocess.run(
            [sys.executable, "-m", "headlong", *arguments], env=environment, capture_output=True, text=True
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(params=["closed", "full", "pipe"])
def broken_output(request):
    """A stream that cannot be written, and the status and reason to expect if it is standard output."""
    if request.param == "closed":
        yield None, 1, "it is closed"
    elif request.param == "full":
        if not os.path.exists("/dev/full"):
            pytest.skip("needs /dev/full")
        with open("/dev/full", "w") as stream:
            yield stream, 1, "No space left on device"
    else:
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as stream:
            yield stream, 141, "the pipe is closed"
