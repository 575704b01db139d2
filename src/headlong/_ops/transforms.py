"""Derivatives under `torch.func`, which refuses the `autograd.Function` that `torch.library` makes for an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._functorch.autograd_function import CtxWithSavedTensors
from torch._functorch.utils import unwrap_dead_wrappers


def with_func_gradients(op: Any, setup_context: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """`op`, made fit for `torch.func.grad` and its kin. The other two are those of `register_autograd`."""

    def pull_back(context: Any, *gradients: torch.Tensor | None) -> Any:
        # After `vjp` has returned, the saved tensors are still in its wrappers, which have no address for a kernel.
        return backward(CtxWithSavedTensors(context, unwrap_dead_wrappers(context.saved_tensors)), *gradients)

    methods = {"forward": lambda *values: op(*values), "setup_context": setup_context, "backward": pull_back}
    members = {name: staticmethod(method) for name, method in methods.items()} | {"generate_vmap_rule": True}
    function: Any = type("_Transformed", (torch.autograd.Function,), members)

    def call(*values: Any) -> Any:
        return function.apply(*values) if _takes_gradients() else op(*values)

    return call


def _takes_gradients() -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(level.key() == TransformType.Grad for level in get_interpreter_stack() or ())
