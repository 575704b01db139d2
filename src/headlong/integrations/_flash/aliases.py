"""Makes a module of Headlong's answer to another package's name, for `import` and for `importlib.metadata`."""

import importlib.abc
import importlib.metadata
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    """Callers such as transformers ask which distribution provides a module, and in what version."""

    def __init__(self, name: str, version: str, packages: list[str]) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Served by Headlong\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / str(path)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.distributions: dict[str, _Distribution] = {}

    def find_spec(self, *arguments: object, **keywords: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        if context is not None and context.path is not sys.path:  # a search of certain folders
            return []
        wanted = context and context.name and re.sub(r"[-_.]+", "-", context.name).lower()
        return [found for name, found in self.distributions.items() if not wanted or name == wanted]


_finder = _Finder()


def install(distribution: str, version: str, modules: Mapping[str, ModuleType]) -> None:
    """`modules` are by their new names."""
    for name, module in modules.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(
                f"another {name} is already imported, and code that holds its functions would go on using them; "
                "call install() before anything imports it"
            )
    sys.modules.update(modules)
    _finder.distributions[distribution] = _Distribution(
        distribution, version, [name for name in modules if "." not in name]
    )
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)  # ahead of the real package, if that is on the path
