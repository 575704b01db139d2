"""Turns a documented signature into a public function, so that no list of arguments is typed out twice."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from headlong._core.spec import Arguments

Function = TypeVar("Function", bound=Callable[..., Any])


def implemented_by(implementation: Callable[[Arguments], Any]) -> Callable[[Function], Function]:
    """The decorated function passes `implementation` all its arguments, by name and in order.

    Its body is generated, as a dataclass's `__init__` is. PyTorch 2.11 cannot compile `locals()`, and a wrapper over
    `*args` would cost host time and put all the functions under one limit on recompilations.
    """

    def decorate(declared: Any) -> Any:
        parameters = inspect.signature(declared).parameters
        bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters.values()])
        arguments = ", ".join(f"{name!r}: {name}" for name in parameters)
        source = f"def {declared.__name__}{bare}: return implementation({{{arguments}}})"
        scope: dict[str, Any] = {"implementation": implementation}
        exec(source, scope)
        function = scope[declared.__name__]
        function.__defaults__, function.__kwdefaults__ = declared.__defaults__, declared.__kwdefaults__
        # Tracebacks and `inspect` show the declaration, but nothing leads to its empty body.
        place = {"co_filename": declared.__code__.co_filename, "co_firstlineno": declared.__code__.co_firstlineno}
        function.__code__ = function.__code__.replace(**place)
        del functools.update_wrapper(function, declared).__wrapped__
        return function

    return decorate
