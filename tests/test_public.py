"""All that is public must keep working, so `public.txt` pins it: each name and signature, and the command's flags.

After adding to it on purpose, run `python -m tests.test_public > tests/public.txt`. No line may go, and a line may
change only by gaining an optional argument.
"""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import headlong
from headlong._cli import build_parser

_METHODS = ("__call__", "__enter__", "__exit__", "__len__", "__iter__", "__getitem__")


def public_modules():
    root = Path(headlong.__file__).parent
    for path in sorted(root.rglob("*.py")):
        parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(["headlong", *parts]))


def signature(function):
    parameters = [one for one in inspect.signature(function).parameters.values() if not one.name.startswith("_")]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    bases = "".join(f" is a {base.__name__}" for base in value.__bases__ if base is not object)
    yield f"class {name}{signature(value) if inspect.isfunction(value.__init__) else ''}{bases}"
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for member in sorted({*vars(value), *fields, *inspect.get_annotations(value)}):
        if not member.startswith("_") or member in _METHODS:
            found = None if member in fields else getattr(value, member, None)
            yield from describe(f"{name}.{member}", found)


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield f"{name} {command}"
                yield from flags(f"{name} {command}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            facts = {"nargs": action.nargs, "choices": action.choices and sorted(action.choices)}
            facts["default"] = None if action.default == argparse.SUPPRESS else action.default
            described = "".join(f" {key}={value}" for key, value in facts.items() if value is not None)
            yield f"{name} {'/'.join(action.option_strings) or action.metavar}{described}"


def everything():
    for module in public_modules():
        yield f"module {module.__name__}"
        for name in sorted(getattr(module, "__all__", ())):
            if not inspect.ismodule(value := getattr(module, name)):
                yield from describe(f"{module.__name__}.{name}", value)
    cache = headlong.PagedKVCache(layers=1, kv_heads=1, head_dim=1, max_sequences=1, max_length=1)
    yield from (f"headlong.PagedKVCache().{name}" for name in sorted(vars(cache)) if not name.startswith("_"))
    yield from flags("$ headlong", build_parser())


def test_nothing_public_has_changed():
    pytest.importorskip("transformers")
    assert list(everything()) == Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()


def test_a_public_module_lists_all_that_it_defines():
    pytest.importorskip("transformers")
    for module in public_modules():
        own = {name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__}
        assert {name for name in own if not name.startswith("_")} <= set(getattr(module, "__all__", ())), module


if __name__ == "__main__":
    print("\n".join(everything()))
