"""What every command does with standard output and error."""

import contextlib
import io
import os
import subprocess
import sys
import warnings

import pytest
import torch

from headlong._cli import doctor
from headlong._cli.common import CommandError

TITLE, SHOWN = "\x1b]0;X\x07", r"\x1b]0;X\x07"


@pytest.fixture
def running(command, monkeypatch):
    """Runs a function as a command."""

    def run(function):
        monkeypatch.setattr(doctor, "run", lambda options: function())
        return command("doctor")

    return run


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (TITLE, SHOWN),
        ("a\rb\x08\x00\x7f\x9b2J", r"a\rb\x08\x00\x7f\x9b2J"),
        ("\u202eright\u2066\u2028", r"\u202eright\u2066\u2028"),
        ("stray \udc9b", r"stray \udc9b"),
        ("né\t👩\u200d🔬\n[bold]a\\b", "né\t👩\u200d🔬\n[bold]a\\b"),
    ],
)
def test_control_characters_are_shown_as_text(running, text, shown):
    assert running(lambda: print(text)) == (0, f"{shown}\n", "")
    assert running(lambda: print(text, file=sys.stderr)) == (0, "", f"{shown}\n")


def test_characters_that_the_terminal_lacks_are_escaped(running):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        assert running(lambda: print("né")).status == 0
    assert stream.buffer.getvalue() == b"n\\xe9\n"


def test_an_error_is_one_line(running):
    running(raising(CommandError(f"a\nb{TITLE}"))).assert_refused(rf"a\nb{SHOWN}")
    running(raising(MemoryError())).assert_refused("out of memory")
    running(raising(torch.OutOfMemoryError())).assert_refused("out of memory")


def test_tracebacks_warnings_and_usage_are_shown_as_text(command, running, monkeypatch):
    monkeypatch.setattr(warnings, "showwarning", lambda message, *where: print(message, file=sys.stderr))
    outcomes = (
        running(raising(RuntimeError(TITLE))),
        running(lambda: warnings.warn(TITLE, stacklevel=1)),
        command("compile", TITLE),
    )
    assert [outcome.status for outcome in outcomes] == [1, 0, 2]
    assert all(SHOWN in outcome.err and "\x1b" not in outcome.err for outcome in outcomes)


def test_a_progress_bar_can_redraw_itself(running):
    outcome = running(lambda: sys.stderr.writelines([f"\r{TITLE} 50%", "\x1b[A\x1b[A"]))
    assert outcome.err == f"\r{SHOWN} 50%\x1b[A\x1b[A"


COMMANDS = ["--version", "generate --help", "doctor", "bench forward --rounds 1"]


@pytest.mark.parametrize("arguments", COMMANDS)
def test_output_that_is_lost_fails_the_command(command, broken_output, arguments):
    stream, status, reason = broken_output
    with contextlib.redirect_stdout(stream):
        outcome = command(*arguments.split())
    assert outcome == (status, "", f"headlong: cannot write to standard output: {reason}\n")


def test_errors_never_go_to_standard_output(running, broken_output):
    with contextlib.redirect_stderr(broken_output[0]):
        assert running(raising(CommandError("no"))) == (1, "", "")
        assert running(lambda: print("report", file=sys.stderr) or print("result")) == (0, "result\n", "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_process_with_a_full_output_says_no_more_as_it_exits():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "headlong", "--version"]
        done = subprocess.run(arguments, env=environment, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "headlong: cannot write to standard output: No space left on device\n")
