"""Registration with `torch.library`, and the way around its dispatcher for plain eager calls."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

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
    new_outputs: Callable[[Any], tuple[Tensor, Tensor | None]] | None = None,
) -> Any:
    """Define `torch.ops.headlong.<name>`, which takes the fields of `description` and changes the caches in `written`.

    With `new_outputs` it returns (out, lse), as `run` does, and otherwise nothing.

    Where a compiled function takes a view and a custom op writes to it, PyTorch (2.11 to 2.14) rebuilds the view at the
    wrong offset if that is symbolic or the base has an offset itself. So this op is traced as a second one, which is
    given each view's base and its place there, and rebuilds the view when it runs.
    """

    def split(*values: Any) -> Any:
        call = description(*values)
        caches = zip(("k_cache", "v_cache"), written, strict=True)
        bases, places = zip(*(_base_and_place(name, getattr(call, field)) for name, field in caches), strict=True)
        return in_bases(*call._replace(**dict(zip(written, bases, strict=True))), *places)

    def with_views(*values: Any) -> Any:
        call, places = description(*values[: -len(written)]), zip(written, values[-len(written) :], strict=True)
        return call._replace(**{field: _view(getattr(call, field), place) for field, place in places if place})

    def join(*values: Any) -> Any:
        outputs = run(with_views(*values))
        return None if new_outputs is None else _all_tensors(*outputs)

    parameters, results = schema_parameters(description, written), "()" if new_outputs is None else "(Tensor, Tensor)"
    schema = f"({parameters}, {', '.join(f'SymInt[] {field}_place' for field in written)}) -> {results}"
    in_bases = torch.library.custom_op(f"headlong::_{name}_in_bases", join, mutates_args=written, schema=schema)
    if new_outputs is not None:
        in_bases.register_fake(lambda *values: _all_tensors(*new_outputs(with_views(*values))))
    torch.library.define(f"headlong::{name}", f"({parameters}) -> {results}")
    torch.library.impl(f"headlong::{name}", "CompositeImplicitAutograd", split)
    return getattr(torch.ops.headlong, name).default


def _base_and_place(name: str, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """For a view that is being traced, its base, and its offset in that, sizes and strides. Otherwise no place."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor, []
    base = tensor if (found := get_base(tensor)) is None else found
    if base.dtype != tensor.dtype or not torch._is_functional_tensor_base(base.elem):
        raise ValueError(
            f"{name} is detached or viewed as another dtype inside a compiled function, where PyTorch may lose writes "
            "to it; do that outside the function"
        )
    refuse_shared_input(name, base)
    if base is tensor:
        return tensor, []
    # `int` fixes the offset in the graph, under a guard.
    return base, [int(tensor.storage_offset() - base.storage_offset()), *tensor.shape, *tensor.stride()]


def refuse_shared_input(name: str, written: Tensor) -> None:
    """PyTorch joins the inputs of a compiled function that share a storage, if one is written and it cannot tell that
    all lie apart. It then keeps the first call's offsets with no guard, and so would write the next layer's tokens to
    this layer. That holds whoever reads the other inputs, so this looks at all those of Dynamo's graph."""
    if not isinstance(written, FunctionalTensor):
        return
    from torch._dynamo.symbolic_convert import tls  # slow to import, but a compiler has done that

    tracer, fake = getattr(tls, "current_tx", None), torch._from_functional_tensor(written.elem)
    if tracer is None or not isinstance(fake, FakeTensor):
        return
    fake_of = fake.fake_mode.fake_tensor_converter._get_memo
    shared = [
        real
        for real in tracer.output.example_inputs()
        if isinstance(real, Tensor) and (other := fake_of(real)) is not None and torch._C._is_alias_of(other, fake)  # type: ignore[attr-defined]
    ]
    shared.sort(key=lambda real: real.storage_offset() * real.itemsize)
    if not all(_lies_before(first, second) for first, second in pairwise(shared)):
        raise ValueError(
            f"{name} and another input enter a compiled function as strided or overlapping views of one tensor, where "
            "PyTorch may misplace writes to them; pass in that tensor, and take the views inside, after any graph break"
        )


def _lies_before(first: Tensor, second: Tensor) -> bool:
    end = (first.storage_offset() + first.numel()) * first.itemsize
    return first.is_contiguous() and second.is_contiguous() and bool(end <= second.storage_offset() * second.itemsize)


def _view(base: Tensor, place: list[int]) -> Tensor:
    rank = len(place) // 2
    return base.as_strided(place[1 : 1 + rank], place[1 + rank :], base.storage_offset() + place[0])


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
