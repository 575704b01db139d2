"""Looks into the functions that `transformers.masking_utils` makes, also while `torch.compile` traces them."""

import contextlib
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from transformers import masking_utils

from headlong._core import torch_compat

# Without it, a function that is looked into while compiling stays unknown, which costs a dense mask and no more.
comptime = torch_compat.compile_time_hook()


def look_into(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    """The name of the function in `masking_utils` that made this one, if any, and the variables that it closes over."""
    maker: str | None = None
    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    if torch.compiler.is_dynamo_compiling():
        if comptime is not None:
            comptime(_fill_locals)
    elif inspect.isfunction(function) and (maker := _maker(function.__code__)) is not None:
        names, values = function.__code__.co_freevars, tuple(cell.cell_contents for cell in function.__closure__ or ())
    return maker, dict(zip(names, values, strict=True))


def _maker(code: CodeType) -> str | None:
    for name, candidate in vars(masking_utils).items():
        if inspect.isfunction(candidate) and code in candidate.__code__.co_consts:
            return name
    return None


def _fill_locals(context: Any) -> None:
    """Runs in the compiler, which cannot trace `__closure__`, and sets the local variables of `look_into`."""
    with contextlib.suppress(Exception):
        code, values = torch_compat.traced_closure(context, "function")
        if maker := _maker(code):
            torch_compat.set_traced_locals(context, maker=maker, names=code.co_freevars, values=values)
