"""Every use of private PyTorch, each with its reason.

A name that a newer PyTorch lacks costs only the feature that needs it: a slower public way stands in, or `require`
raises an error when the feature is used. Nothing here fails at import.
"""

import ctypes
import functools
import operator
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


@functools.cache
def find(name: str) -> Any:
    """Return the object that `module:attribute` or `module:` names, imported now, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def require(name: str, feature: str) -> Any:
    if (found := find(name)) is None:
        raise RuntimeError(f"{feature} needs {name}, which PyTorch {torch.__version__} lacks; upgrade Headlong")
    return found


# ---- Whether a call may skip the dispatcher, which costs more host time than all the rest. In doubt, it may not.

is_jit_tracing: Callable[[], bool] = find("torch._C:_is_tracing") or find("torch.jit:is_tracing")  # which is slower
dispatch_modes: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack") or (lambda: 1)
transforms_active: Callable[[], bool] = find("torch._C:_are_functorch_transforms_active") or (lambda: True)
# `is_grads_batched` makes such gradients, and no mode or subclass reveals them.
is_legacy_batched: Callable[[Tensor], bool] = find("torch._C._functorch:is_legacy_batchedtensor") or (lambda _: True)
# These two kinds have no memory of their own, yet have the plain type. Autograd makes the first.
is_zero_tensor: Callable[[Tensor], bool] = find("torch:Tensor._is_zerotensor") or (lambda _: False)
is_func_wrapper: Callable[[Tensor], bool] = find("torch._C._functorch:is_functorch_wrapped_tensor") or (lambda _: False)


def may_have_tangents() -> bool:
    """Spares each tensor of each call the public `unpack_dual`."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_watched() -> bool:
    """Say whether a compiler, a mode or a transform is at work."""
    return bool(
        torch.compiler.is_compiling()
        or getattr(forward_ad, "_current_level", 0) >= 0
        or dispatch_modes()
        or transforms_active()
        or is_jit_tracing()
    )


# ---- Host time. The public ways build objects, and the first would add a third to the time of a call.

current_stream: Callable[[int], int] = find("torch._C:_cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)


@functools.cache
def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Return an `empty_strided` for the device. Inductor's skips the dispatcher, but serves only the current GPU."""
    quick, current = find("torch._C:_dynamo.guards._empty_strided_cuda"), find("torch._C:_cuda_getDevice")
    index = device.index if device.type == "cuda" and quick and current else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if index is not None and current() == index:
            return quick(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def tensor_guard(tensors: Sequence[Tensor], sizes: list[list[int | None]]) -> Callable[..., bool] | None:
    """Return Dynamo's test of whether distinct tensors are like these in type, dispatch keys, dtype, device, strides,
    `requires_grad` and the `sizes` that are not None. It takes a sixth of the time that reading those does.

    It ends the process if a tensor has no strides. Such a one is nested, or else its `data_ptr` raises an error.
    """
    guards, strides = find("torch._C:_dynamo.guards.TensorGuards"), [list(tensor.stride()) for tensor in tensors]
    return guards and guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def bare_apply(function: Any) -> Callable[..., Any]:
    """Return an `autograd.Function`'s `apply`, less the wrapper that looks for the tensors of `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def autocast_disabled(device: torch.device) -> AbstractContextManager[Any]:
    guard = find("torch._C:_DisableAutocast")
    return guard() if guard else torch.autocast(device.type, enabled=False)


def has_hooks(module: torch.nn.Module) -> bool:
    """Say whether a call does more than its class's `forward`. No public name lists a module's hooks."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return "forward" in vars(module) or any(getattr(module, kind, True) for kind in kinds)


# ---- The CPU kernels of `scaled_dot_product_attention`, which neither returns their LSE nor takes one.

cpu_attention = find("torch:_scaled_dot_product_flash_attention_for_cpu")
cpu_attention_backward = find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default")


def gpu_attention(name: str) -> Any:
    """Likewise for those on a GPU."""
    return require(f"torch:ops.aten.{name}.default", "attention by PyTorch's kernels")


# ---- State that autograd's threads inherit from the one that starts a backward pass. Without it, a checkpoint's
# recomputation picks its own back end.


def lend(key: str, constant: object) -> None:
    if stash := find("torch._C:_stash_obj_in_tls"):
        # PyTorch 2.11 takes over a reference that it was not given, and later frees the object under its owners. Where
        # that is mended, a spare reference to a constant costs nothing.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(constant))
        stash(key, constant)


_is_lent, _lent = find("torch._C:_is_key_in_tls"), find("torch._C:_get_obj_in_tls")


def borrow(key: str) -> Any:
    return _lent(key) if _is_lent and _lent and _is_lent(key) else None


# ---- `torch.func`, which refuses the `autograd.Function` that `torch.library` makes for an op.


def in_func_gradient() -> bool:
    """Say whether `torch.func.grad` or one of its kin is at work. If that is unknown, PyTorch refuses the op there."""
    stack, grad = find("torch._C._functorch:get_interpreter_stack"), find("torch._C._functorch:TransformType.Grad")
    return bool(stack) and any(level.key() == grad for level in stack() or ())


def in_transform() -> bool:
    """Ask `transforms_active`, where a guess could give dropout's backward pass another seed."""
    return bool(require("torch._C:_are_functorch_transforms_active", "dropout's gradients under a mode")())


def with_live_tensors(context: Any) -> Any:
    """After `vjp` has returned, the saved tensors are still in its wrappers, which have no address for a kernel."""
    unwrap = require("torch._functorch.utils:unwrap_dead_wrappers", "torch.func")
    replace = require("torch._functorch.autograd_function:CtxWithSavedTensors", "torch.func")
    return replace(context, unwrap(context.saved_tensors))


# ---- Aliasing. Tensors that are being traced have no addresses, and nothing public relates them to their bases.

_WRITES = "a write to a cache under a compiler"
_FAKE = "torch._subclasses.fake_tensor:FakeTensor"


def share_storage(first: Tensor, second: Tensor) -> bool:
    return bool(require("torch._C:_is_alias_of", "a check of overlapping arguments")(first, second))


def traced_base(tensor: Tensor) -> Any:
    """Return the base of a tensor that is being functionalised, which may be itself; or for any other, None."""
    functional = "torch._subclasses.functional_tensor:FunctionalTensor"
    if type(tensor) is Tensor or not isinstance(tensor, require(functional, _WRITES)):
        return None
    base = require("torch._higher_order_ops.auto_functionalize:get_base", _WRITES)(tensor)
    return tensor if base is None else base


def owns_its_writes(base: Any) -> bool:
    """Return false for a `traced_base` that is itself a hidden view, as `detach` makes."""
    return bool(require("torch:_is_functional_tensor_base", _WRITES)(base.elem))


def check_graph_inputs(tensor: Tensor, check: Callable[[list[Tensor]], None]) -> None:
    """If Dynamo is tracing `tensor`: once it has the whole graph, call `check` with the real inputs that alias it."""
    if type(tensor) is Tensor or not isinstance(tensor, fake := require(_FAKE, _WRITES)):
        return
    tracer = getattr(require("torch._dynamo.symbolic_convert:tls", _WRITES), "current_tx", None)
    if tracer is not None and not tracer.output.export:

        def finish(_: object) -> None:
            inputs = [each for each in tracer.output.graphargs if isinstance(each.fake_tensor, fake)]
            check([each.example for each in inputs if share_storage(each.fake_tensor, tensor)])

        tracer.output.add_graph_finalizer(finish)


# ---- Recomputation, which must not draw dropout's seed again.


def partitioner_config() -> Any:
    """PyTorch's own docs set `activation_memory_budget` here."""
    return require("torch._functorch.config:", "dropout in a compiled graph")


def memory_budget(node: Any) -> float:
    """Return the budget of a traced node, which may lie in a region that has its own."""
    budget = partitioner_config().activation_memory_budget
    return float(node.meta.get("custom", {}).get("_region_activation_memory_budget", budget))


def in_backward() -> bool:
    return bool(require("torch._C:_current_graph_task_id", "dropout under a memory budget")() != -1)


def modes_disabled() -> AbstractContextManager[Any]:
    """Hides ops from selective checkpointing, which has no public way to exempt one."""
    disable = require("torch.utils._python_dispatch:_disable_current_modes", "ring or Ulysses attention under a mode")
    return disable()  # type: ignore[no-any-return]


# ---- `FlopCounterMode`, which copies the formulas when it is made, and so perhaps before ours are registered.


def active_flop_registries() -> list[dict[Any, Any]]:
    stack = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
    counters = [getattr(mode, "counter", None) for mode in (stack() if stack else ())]
    return [each.flop_registry for each in counters if each is not None and hasattr(each, "flop_registry")]


# ---- Whether the gradient of an intermediate tensor may be asked for. In doubt, it may.


def in_plain_backward() -> bool:
    """Say whether autograd is in a `backward()` with no `inputs`, and not in `autograd.grad`."""
    return bool((ask := find("torch.autograd:_is_checkpoint_valid")) and ask())


def in_traced_backward() -> bool:
    """Say whether AOTAutograd is tracing its own backward graph, which gives only the gradients of a graph's inputs."""
    meta = find("torch.fx.traceback:get_current_meta")
    return bool(meta and meta().get("partitioner_tag") == "is_backward")


# ---- A `score_mod` in a traced graph.


def is_constant(number: Any) -> bool:
    """Say whether a number has one value in every run of the graph. Dynamo hides that from `isinstance`."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def argument_of_abs(value: Tensor, known: list[Tensor]) -> int:
    """Under Dynamo, return i if `value` is `abs(known[i])`, and otherwise -1. PyTorch 2.14's hides `abs` from modes."""
    from torch._dynamo.comptime import comptime

    place = -1
    comptime(_find_argument_of_abs)
    return place


def _find_argument_of_abs(context: Any) -> None:
    node = context.get_local("value").as_proxy().node
    nodes = [proxy.node for proxy in context.get_local("known").as_proxy()]
    while node.target is operator.abs and node not in nodes:
        if (node := node.args[0]) in nodes:
            set_traced_locals(context, place=nodes.index(node))


# ---- transformers in a traced graph.


def is_exporting() -> bool:
    """A TorchScript trace counts. PyTorch 2.11's Dynamo takes the public function to be true under `compile` too."""
    exporting = getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()
    return exporting or (not torch.compiler.is_compiling() and is_jit_tracing())


def assert_on_device(condition: Tensor, message: str) -> None:
    """Check with no wait for the device, as nothing public can. Its GPU kernels refuse a longer message."""
    require("torch:_assert_async", "a refusal in a graph capture or an export")(condition, message[:249])


def compile_time_hook() -> Any:
    """Return a function that calls its argument inside Dynamo, as that traces the caller; or None."""
    return find("torch._dynamo.comptime:comptime")


def traced_closure(context: Any, name: str) -> tuple[Any, Sequence[Any]]:
    """In that hook, return the code and closure of the function in the local `name`, which Dynamo cannot trace."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function = frame.symbolic_locals[name]
    return function.get_code(), [frame.output.side_effects.load_cell(cell) for cell in function.closure.items]


def set_traced_locals(context: Any, **values: Any) -> None:
    """In that hook, set locals to constants, or to lists from `traced_closure`."""
    variables = find("torch._dynamo.variables:")
    context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals.update({
        name: variables.TupleVariable(value) if isinstance(value, list) else variables.ConstantVariable.create(value)
        for name, value in values.items()
    })  # fmt: skip


# ---- The SDPA drop-in. Nothing public describes a jagged tensor without a host sync, or removes a library's kernels.


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """Return the shortest sequence's length and the longest's, where the tensor has them at hand."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()
