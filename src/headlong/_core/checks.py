"""Checks of single arguments. Each error names the argument, what it was and what would work."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headlong._core import torch_compat
from headlong._core.limits import INDEX_DTYPES

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = [str(dtype) for dtype in dtypes]
    return f"{', '.join(others)} or {last}" if others else last


def wrong_type(name: str, value: object, wanted: str) -> TypeError:
    kind = type(value)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return TypeError(f"{name} has type {module}{kind.__name__}; it must be {wanted}")


def is_dtensor(value: object) -> bool:
    """Ask without importing `torch.distributed.tensor`, which is slow."""
    return type(value) not in PLAIN_TYPES and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {dtype_names(dtypes)}")
    # Dynamo traces no sparse tensor, and bans `layout` in the backward pass of an `autograd.Function`.
    if value.is_nested or ((eager := not torch.compiler.is_compiling()) and value.layout is not torch.strided):
        raise TypeError(f"{name} is a sparse or nested tensor; it must be an ordinary, strided one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, with the other tensors")
    if eager:  # otherwise, when the op runs
        check_allocated(name, value)
    return value


def check_allocated(name: str, tensor: Tensor) -> None:
    """FSDP frees a tensor by resizing its storage to 0. A kernel that read it would take the CUDA context down."""
    if type(tensor) not in PLAIN_TYPES:  # checked again when the op runs
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor; it must be an ordinary tensor, such as to_local() gives. DTensors may "
                "only be arguments of a differentiable function whose first argument is one"
            )
        return
    try:
        freed = tensor.untyped_storage().nbytes() == 0
    except NotImplementedError:  # a wrapper of `torch.func`
        return
    if freed and tensor.numel():
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but no memory; its storage was freed, as FSDP frees a parameter's "
            "outside its module's passes"
        )


def check_all_allocated(values: Mapping[str, Any]) -> None:
    """Check tensors, and lists of them, that reach a back end some time after the call was checked."""
    if torch.compiler.is_compiling():
        return
    for name, value in values.items():
        if isinstance(value, Tensor):
            check_allocated(name, value)
        elif isinstance(value, list):
            check_all_allocated({f"{name}[{index}]": item for index, item in enumerate(value)})


def check_rank(
    name: str, value: object, dtypes: Sequence[torch.dtype], layout: str, device: torch.device | None = None
) -> Tensor:
    """Check a tensor with as many dimensions as `layout` names."""
    tensor = check_tensor(name, value, dtypes, device)
    if tensor.dim() != layout.count(",") + 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {layout}")
    return tensor


def check_shape(name: str, tensor: Tensor, meaning: str, *shapes: tuple[int, ...]) -> None:
    """Check that the tensor has one of `shapes`, which `meaning` spells out."""
    for shape in shapes:
        if tensor.dim() == len(shape) and tensor.shape == shape:
            return
    wanted = " or ".join(str(list(shape)) for shape in shapes)
    raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {meaning}, here {wanted}")


def check_broadcast(name: str, tensor: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must broadcast to {meaning}, here {list(shape)}")


def check_per_sequence(name: str, value: object, batch: int, device: torch.device) -> None:
    check_shape(name, check_tensor(name, value, INDEX_DTYPES, device), "[batch]", (batch,))


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def _unboxed(value: Any) -> Any:
    """Make a NumPy scalar Python's own, whose comparisons do not round. `torch.compile` shows one as an array."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return value.item()
    return value


def check_number(name: str, value: Any, least: float, most: float, otherwise: str = "") -> float:
    if isinstance(value := _unboxed(value), bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise wrong_type(name, value, f"a number{otherwise}")
    if not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; it must be from {least:g} to {most:g}{otherwise}")
    return float(value)


def check_integer(name: str, value: Any, wanted: str) -> int:
    if isinstance(value := _unboxed(value), torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise wrong_type(name, value, wanted)
    return int(value)


def refuse_gradient(name: str, calls: str = "calls on a cache") -> None:
    """Refuse a tensor with `requires_grad`, in a call that is for inference."""
    if torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, and {calls} record none; detach it, or call under torch.no_grad()")


def refuse_gradients(tensors: Mapping[str, Tensor | None], calls: str = "calls with FP8") -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad:
            refuse_gradient(name, calls)


def check_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and tensor.numel() and any(tensor.shape[i] > 1 for i, stride in enumerate(strides) if stride == 0):
        raise ValueError(f"{name} is expanded, with strides {list(strides)}; each element must have its own memory")
    if not torch.compiler.is_compiling() and torch_compat.is_zero_tensor(tensor):
        raise ValueError(f"{name} is a ZeroTensor, which has no memory to write to; pass a clone of it")
