"""All that goes into one compiled kernel."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"

_GENERATED = ("constants.cuh", "instructions.cuh", "user_functions.cuh")

Constants = Mapping[str, int | float | torch.dtype]


class Source(NamedTuple):
    """The kernel `headlong_<stem>` in `kernels/<path>.cu`, specialised by generated headers."""

    path: str
    constants: str  # their definitions
    threads: int
    shared_bytes: int
    instructions: str  # its wgmma wrappers
    functions: str = ""  # a call's `score_mod` and `mask_mod`

    @classmethod
    def of(
        cls,
        path: str,
        constants: Constants,
        threads: int,
        shared_bytes: int = 0,
        instructions: str = "",
        functions: str = "",
    ) -> "Source":
        """The kernel reads `constants` by their names in capitals."""
        literals = (
            (name.upper(), str(value).lower().replace("torch.", "Format::")) for name, value in constants.items()
        )
        return cls(
            path,
            "".join(f"constexpr auto {name} = {text};\n" for name, text in literals),
            threads,
            shared_bytes,
            instructions,
            functions,
        )

    @property
    def stem(self) -> str:
        return self.path.rpartition("/")[2]

    def files(self) -> dict[str, str]:
        """Return the kernel's file and all that it includes, by the names that `#include` uses."""
        generated = f'#pragma once\n#include "common.cuh"\n{self.constants}', self.instructions, self.functions
        return included(f"{self.path}.cu") | dict(zip(_GENERATED, generated, strict=True))

    def fingerprint(self, architecture: str) -> str:
        """Name the compiled kernel. PyTorch's CUDA version stands for NVRTC's, which takes long to load and ask."""
        files = self.files()
        inputs = "\0".join((*compiler_options(architecture), str(torch.version.cuda), *files, *files.values()))
        return f"{self.stem}-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"


def compiler_options(architecture: str) -> tuple[str, ...]:
    """From sm_90 on, the suffix "a" unlocks the instructions that only that architecture has, such as wgmma."""
    suffix = "a" * (int(architecture.rpartition("_")[2]) >= 90)
    return f"--gpu-architecture={architecture}{suffix}", "--std=c++17", "--ptxas-options=-v"


@functools.cache
def included(name: str) -> dict[str, str]:
    files = {name: (KERNEL_FOLDER / name).read_text(encoding="utf-8")}
    for header in re.findall(r'#include "(.+)"', files[name]):
        if header not in _GENERATED:
            files |= included(header)
    return files
