"""Registration with `torch.library`, and the way around its dispatcher for plain eager calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    bool: "bool",
    str | None: "str?",
    torch.dtype: "ScalarType",
}


def define_op(name: str, description: Any, run: Callable[[Any], tuple[Tensor, Tensor | None]]) -> Any:
    """Define `torch.ops.headlong.<name>`, which takes the fields of `description` and returns (out, lse)."""

    def with_lse(out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
        return out, out.new_empty(0) if lse is None else lse

    def refuse_backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"headlong.{name} has no backward pass; call it under torch.no_grad() or on tensors that need no gradient"
        )

    fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(description).items())
    op = torch.library.custom_op(
        f"headlong::{name}",
        lambda *values: with_lse(*run(description(*values))),
        mutates_args=(),
        schema=f"({fields}) -> (Tensor, Tensor)",
    )
    op.register_fake(lambda *values: with_lse(*description(*values).new_outputs()))
    op.register_autograd(refuse_backward)
    return getattr(torch.ops.headlong, name).default


def needs_dispatcher(values: Iterable[object]) -> bool:
    """Whether anything is watching a call on `values`: a compiler, autograd, a mode, a transform or a subclass.

    The dispatcher costs more host time than all the rest of a call, so the others go straight to the back end.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    recording = torch.is_grad_enabled()
    for value in values:
        if value is None or not isinstance(value, Tensor):
            continue
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta or (recording and value.requires_grad):
            return True
    return False
