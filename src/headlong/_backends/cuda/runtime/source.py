"""All that goes into one compiled kernel."""

import functools
import glob
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"
COMPILER_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v")

Constants = Mapping[str, int | bool | torch.dtype]


class Source(NamedTuple):
    """The kernel `headlong_<stem>` in `kernels/<stem>.cu`, specialised by generated headers."""

    stem: str
    generated: tuple[tuple[str, str], ...]  # (name, text)
    threads: int
    shared_bytes: int

    @classmethod
    def of(
        cls, stem: str, constants: Constants, threads: int, shared_bytes: int = 0, instructions: str = ""
    ) -> "Source":
        """The kernel reads `constants` by their names in capitals. `instructions` are its wgmma wrappers."""
        headers = {"constants.cuh": _constants_header(constants), "instructions.cuh": instructions}
        return cls(stem, tuple((name, text) for name, text in headers.items() if text), threads, shared_bytes)

    def files(self) -> dict[str, str]:
        return _kernel_files() | dict(self.generated)

    def fingerprint(self) -> str:
        """Names the compiled kernel. PyTorch's CUDA version stands for NVRTC's, which takes long to load and ask."""
        files = self.files()
        inputs = "\0".join((self.stem, *COMPILER_OPTIONS, str(torch.version.cuda), *files, *files.values()))
        return f"{self.stem}-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"


def _constants_header(constants: Constants) -> str:
    def literal(value: int | bool | torch.dtype) -> str:
        return str(value).lower().replace("torch.", "Format::")

    lines = [f"constexpr auto {name.upper()} = {literal(value)};\n" for name, value in constants.items()]
    return '#pragma once\n#include "common.cuh"\n' + "".join(lines)


@functools.cache
def _kernel_files() -> dict[str, str]:
    """By the names that `#include` uses. pathlib's `rglob` and `relative_to` would slow a first call."""
    names = sorted(glob.glob("**/*.cu*", root_dir=KERNEL_FOLDER, recursive=True))
    return {name: (KERNEL_FOLDER / name).read_text(encoding="utf-8") for name in names}
