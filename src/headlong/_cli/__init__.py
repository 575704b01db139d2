"""The `headlong` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import torch

import headlong
from headlong._cli import bench, doctor, generate, precompile, streams
from headlong._cli.common import CommandError, complain


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headlong", description=headlong.__doc__, allow_abbrev=False)
    if sys.version_info >= (3, 14):
        parser.color = False  # its escape codes would be shown as text
    parser.add_argument("--version", action="version", version=f"headlong {headlong.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"generate": generate, "bench": bench, "compile": precompile, "doctor": doctor}.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    with streams.guarded():
        try:
            options = build_parser().parse_args(arguments)
            status: int | None = options.run(options)
        except CommandError as error:
            complain(str(error))
            return error.status
        except (MemoryError, torch.OutOfMemoryError):
            complain("out of memory")
            return 1
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 130  # as a shell gives for SIGINT
        except Exception:  # a bug; Python itself would print its message unescaped
            traceback.print_exc()
            return 1
    return status or 0
