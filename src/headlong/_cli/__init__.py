"""The `headlong` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import headlong
from headlong._cli import bench, doctor, generate, precompile
from headlong._cli.common import CommandError, complain


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headlong", description=headlong.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"headlong {headlong.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"generate": generate, "bench": bench, "compile": precompile, "doctor": doctor}.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)

    # The last two statuses are those that a shell gives for SIGINT and SIGPIPE.
    try:
        status: int | None = options.run(options)
        sys.stdout.flush()
    except CommandError as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 141
    return status or 0
