"""Makes modules of Headlong's answer to another package's names, for `import` and for `importlib.metadata`."""

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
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
_packages: dict[str, ModuleType] = {}


def install(
    distribution: str, version: str, modules: Mapping[str, ModuleType], packages: Mapping[str, Mapping[str, object]]
) -> None:
    """`modules` are by their new names. `packages` has each one that holds them, parents first, with its attributes.

    A package's path is that of the real one, so its other submodules still import, and their attention is Headlong's.
    """
    for name in (*packages, *modules):
        if sys.modules.get(name) not in (None, modules.get(name), _packages.get(name)):
            raise RuntimeError(
                f"another {name} is already imported, and code that holds its functions would go on using them; "
                "call install() before anything imports it"
            )
    for name, attributes in packages.items():
        if sys.modules.get(name) is None:
            sys.modules[name] = _packages[name] = _new_package(name, attributes)
    sys.modules.update(modules)
    names = [name.rpartition(".") for name in (*packages, *modules)]
    for parent, dot, child in names:
        if parent:
            setattr(sys.modules[parent], child, sys.modules[parent + dot + child])
    top_level = [child for parent, _, child in names if not parent]
    _finder.distributions[distribution] = _Distribution(distribution, version, top_level)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)  # ahead of the real package, if that is on the path


def _new_package(name: str, attributes: Mapping[str, object]) -> ModuleType:
    real = importlib.util.find_spec(name)  # which runs none of its code
    spec = importlib.machinery.ModuleSpec(name, None, origin=__file__)
    spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
    package = importlib.util.module_from_spec(spec)
    vars(package).update(attributes)
    return package
