"""Registration with `torch.library`, and the way around its dispatcher for plain eager calls."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headlong._ops.traced_views import base_and_place, refuse_shared_input, traced_column, view_at
from headlong._ops.transforms import with_func_gradients

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    bool: "bool",
    bool | None: "bool?",
    str | None: "str?",
    torch.dtype: "ScalarType",
}


def define_op(name: str, description: Any, run: Callable[[Any], tuple[Tensor, Tensor | None]]) -> Any:
    """Define `torch.ops.headlong.<name>`, which takes the fields of `description` and returns (out, lse)."""
    op = torch.library.custom_op(
        f"headlong::{name}",
        lambda *values: _all_tensors(*run(description(*values))),
        mutates_args=(),
        schema=f"({schema_parameters(description)}) -> (Tensor, Tensor)",
    )
    op.register_fake(lambda *values: _all_tensors(*description(*values).new_outputs()))
    return getattr(torch.ops.headlong, name).default


def _all_tensors(first: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """An op cannot return None, so an empty tensor stands for it."""
    return first, *(first.new_empty(0) if other is None else other for other in others)


def define_backward_op(
    name: str, schema: str, run: Callable[..., Sequence[Any]], new_outputs: Callable[..., Sequence[Any]], subject: str
) -> Any:
    """Define `torch.ops.headlong.<name>`, which gives the gradients of `subject` and has no derivative itself."""

    def refuse(context: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(f"{subject} has no second derivative; its gradients cannot be differentiated")

    op = torch.library.custom_op(
        f"headlong::{name}", lambda *values: _all_tensors(*run(*values)), mutates_args=(), schema=schema
    )
    op.register_fake(lambda *values: _all_tensors(*new_outputs(*values)))
    op.register_autograd(refuse)
    return with_func_gradients(getattr(torch.ops.headlong, name).default, lambda *_: None, refuse)


def define_mutating_op(
    name: str,
    description: Any,
    run: Callable[[Any], Any],
    written: tuple[str, str],
    tokens: tuple[str, str],
    new_outputs: Callable[[Any], tuple[Tensor, Tensor | None]] | None = None,
) -> Any:
    """Define `torch.ops.headlong.<name>`, which takes the fields of `description` and changes the caches in `written`.

    `tokens` are the new k and v. With `new_outputs` it returns (out, lse), as `run` does, and otherwise nothing.

    Where a compiled function takes a view and a custom op writes to it, PyTorch (2.11 to 2.14) rebuilds the view at the
    wrong offset if that is symbolic or the base has an offset itself. So this op is traced as a second one, which is
    given each view's base and its place there, and rebuilds the view when it runs. Values that are some of the keys'
    columns go the same way: an MLA cache needs them to stay a view, and Inductor may give them a buffer of their own.
    """
    keys, values = tokens

    def split(*fields: Any) -> Any:
        call, bases, places = description(*fields), {}, []
        for name, field in zip(("k_cache", "v_cache"), written, strict=True):
            refuse_shared_input(name, getattr(call, field))
            bases[field], place = base_and_place(name, getattr(call, field))
            places.append(place)
        k, v, columns = getattr(call, keys), getattr(call, values), []
        if (column := traced_column(v, k)) is not None:
            bases[values], columns = k, [column, v.shape[-1]]
        return in_bases(*call._replace(**bases), *places, columns)

    def with_views(*arguments: Any) -> Any:
        *fields, k_place, v_place, columns = arguments
        call, places = description(*fields), zip(written, (k_place, v_place), strict=True)
        views = {field: view_at(getattr(call, field), place) for field, place in places if place}
        if columns:
            views[values] = getattr(call, keys).narrow(-1, *columns)
        return call._replace(**views)

    def join(*arguments: Any) -> Any:
        outputs = run(with_views(*arguments))
        return None if new_outputs is None else _all_tensors(*outputs)

    parameters, results = schema_parameters(description, written), "()" if new_outputs is None else "(Tensor, Tensor)"
    schema = f"({parameters}, SymInt[] k_place, SymInt[] v_place, SymInt[] v_columns) -> {results}"
    in_bases = torch.library.custom_op(f"headlong::_{name}_in_bases", join, mutates_args=written, schema=schema)
    if new_outputs is not None:
        in_bases.register_fake(lambda *arguments: _all_tensors(*new_outputs(with_views(*arguments))))
    # PyTorch's disk cache knows a graph by this op's name, but holds a call of the second, whose schema may change.
    overload = f"schema_{zlib.crc32(schema.encode()):08x}"
    torch.library.define(f"headlong::{name}.{overload}", f"({parameters}) -> {results}")
    torch.library.impl(f"headlong::{name}.{overload}", "CompositeImplicitAutograd", split)
    return getattr(getattr(torch.ops.headlong, name), overload)


def schema_parameters(description: Any, written: tuple[str, ...] = ()) -> str:
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]}{f'({field}!)' if field in written else ''} {field}"
        for field, kind in get_type_hints(description).items()
    )


PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def has_address(tensor: Tensor) -> bool:
    """Whether `data_ptr` says where the tensor's elements are. Not for a compiler to trace."""
    return (
        type(tensor) in PLAIN_TYPES
        and not (tensor.is_meta or tensor._is_zerotensor())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_watched() -> bool:
    """Whether a compiler, a mode or a transform is at work."""
    return bool(
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_batched(gradient: Tensor | None) -> bool:
    """As `is_grads_batched` makes them, which no mode or subclass reveals."""
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def needs_dispatcher(tensors: Sequence[Tensor | None], with_autograd: bool = True) -> bool:
    """Whether anything is watching a call on `tensors`: a compiler, autograd, a mode, a transform or a subclass.

    The dispatcher costs more host time than all the rest of a call, so the others go straight to the back end.
    """
    if torch.compiler.is_compiling():
        return True
    # PyTorch would take a custom op's tangent to be zero.
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError("headlong has no forward-mode derivatives; pass tensors that carry no tangent")
    if is_watched():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.is_meta
            or tensor.is_neg()  # its memory holds the values' negatives
            or tensor._is_zerotensor()  # it has none; autograd makes these, and the dispatcher fills them in
            or (with_autograd and tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False
