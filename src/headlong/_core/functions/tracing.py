"""Runs a user's function on stand-ins, and writes down what it does in the text that `lowering` reads.

Every call traces its functions again, at a few microseconds an operator. A function may read any of Python's state, so
nothing less can tell that it has not changed. Dynamo traces this module too, which keeps it plain.

The stand-ins are on the meta device. So if anything computes with one behind the tracer's back, its result is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headlong._core import checks, torch_compat
from headlong._core.functions.lowering import KINDS
from headlong._core.functions.operators import OPERATORS
from headlong._core.limits import MAX_CAPTURED, MAX_CAPTURED_RANK, MAX_LENGTH, MAX_OPERATORS

IDENTITY = "to torch.float64 %0"  # a `score_mod` that returns its score

_META = torch.device("meta")
_SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "truediv": "div"},
    **{"floordiv": "floor_divide", "mod": "remainder", "negative": "neg", "absolute": "abs", "clip": "clamp"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "fix": "trunc"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "max": "maximum", "min": "minimum"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"special_expit": "sigmoid", "special_erf": "erf", "special_exp2": "exp2", "sgn": "sign", "type": "to"},
    **{"type_as": "to", "pos": "clone", "positive": "clone", "contiguous": "clone", "as_tensor": "to"},
    **{"special_log1p": "log1p", "special_expm1": "expm1"},
}
_BINARY = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
# Python's reflected and augmented operators.
_REFLECTED = {f"r{name}": name for name in _BINARY}
_AUGMENTED = {f"i{name}": name for name in _BINARY}
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32, "double": torch.float64}
_CASTS |= {"half": torch.float16, "bfloat16": torch.bfloat16, "short": torch.int16, "byte": torch.uint8}
_FILLS = {"new_ones": 1, "new_zeros": 0, "ones_like": 1, "zeros_like": 0, "new_full": None, "full_like": None}
_HARMLESS = {"alpha": 1, "inplace": False, "rounding_mode": None, "approximate": "none", "out": None}
_EMBEDDING = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False}
_HARMLESS |= _EMBEDDING
_QUERIES = ("__get__", "dim", "size", "numel", "is_floating_point", "__hash__")
_TO_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__")


class _Traced(NamedTuple):
    """What a stand-in stands for: a value, or a captured tensor that has only some of its indices so far."""

    operand: str
    tensor: Tensor | None = None
    indices: tuple[str, ...] = ()


def trace(
    name: str,
    function: Any,
    dtype: torch.dtype,
    device: torch.device,
    captured: list[Tensor],
    sources: Sequence[Any] = (),
) -> str:
    """Trace a "score_mod" or "mask_mod" for scores of this dtype, which come from `sources`.

    The tensors that it reads join `captured`.
    """
    if not callable(function):
        raise checks.wrong_type(name, function, "a function")
    tracer = _Tracer(name, dtype, device, captured)
    for source in sources:
        tracer.follow(source)
    inputs = [tracer.stand_in(_Traced(f"%{index}"), torch.int32) for index in range(1, 5)]
    if tracer.differentiable:
        inputs = [tracer.stand_in(_Traced("%0"), dtype), *inputs]
    try:
        with tracer:
            result = function(*inputs)
    finally:
        if tracer.fault is not None:
            raise tracer.fault
    operand, found = tracer.operand(result, "its result")
    if not tracer.differentiable and found != torch.bool and not isinstance(found, bool):
        raise TypeError(
            f"{name} gives {found if isinstance(found, torch.dtype) else 'a number'}; it must give torch.bool"
        )
    return "\n".join([*tracer.lines, f"to {torch.float64 if tracer.differentiable else torch.bool} {operand}"])


class _Tracer(TorchFunctionMode):
    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, captured: list[Tensor]) -> None:
        super().__init__()
        self.name, self.dtype, self.device, self.captured = name, dtype, device, captured
        self.differentiable = name == "score_mod"
        self.recording = self.differentiable and torch.is_grad_enabled()
        self.needs_gradient: Tensor | None = None
        self.lines: list[str] = []
        self.fault: TypeError | None = None
        self.traced: dict[Tensor, _Traced] = {}
        self.changed: dict[Tensor, None] = {}  # in place
        self.slots: dict[Tensor, int] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            return self.dispatch(function, args, kwargs or {})
        except TypeError as error:  # which Python's operators would turn into NotImplemented, and `==` into False
            self.fault = self.fault or error
            raise

    def dispatch(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = "".join([function.__name__])  # Dynamo cannot call a method of the name itself
        given = [
            part for each in (*args, *kwargs.values()) for part in (each if isinstance(each, (tuple, list)) else [each])
        ]
        if name in _QUERIES or not any(self.is_traced(each) for each in given):
            # A stand-in's device is the call's.
            args = [self.device if isinstance(each, torch.device) and each == _META else each for each in args]
            moved = isinstance(kwargs.get("device"), torch.device) and kwargs["device"] == _META
            return function(*args, **({**kwargs, "device": self.device} if moved else kwargs))
        if name in _TO_PYTHON:
            raise TypeError(
                f"{self.name} asks for the value of a score or an index ({name}), as `if`, `and`, `or`, `max` and "
                "`math` do; use torch.where, &, | and PyTorch's functions"
            )
        if self.recording and not torch.is_grad_enabled():  # its operators alone would give another derivative
            raise self.refusal("torch.no_grad or an autograd.Function (write detach instead)")
        first = "condition" if name == "where" else "input"
        if first in kwargs and len(args) == int(function is Tensor.where):
            args, kwargs = [*args, kwargs[first]], {key: value for key, value in kwargs.items() if key != first}
        bare = name.strip("_")
        in_place = bare in _AUGMENTED or (name.endswith("_") and not name.startswith("__")) or kwargs.get("inplace")
        if in_place and not self.is_traced(args[0]):
            raise self.refusal(f"{name} on a tensor that it captures")
        if bare in _REFLECTED or function is Tensor.where:
            args = [args[1], args[0], *args[2:]]
        bare = _REFLECTED.get(bare, _AUGMENTED.get(bare, bare))
        options = {key: value for key, value in kwargs.items() if key != "inplace" and not _is_harmless(key, value)}
        result = self.call(_SYNONYMS.get(bare, bare), list(args), options)
        if not in_place:
            return result
        self.traced[args[0]] = self.traced[self.call("to", [result, args[0].dtype], {})]
        self.changed[args[0]] = None
        return args[0]

    def call(self, name: str, args: list[Any], options: Mapping[str, Any]) -> Tensor:
        """Rewrite an operator as those that the text has."""
        if name == "getitem":
            return self.index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if name == "embedding" and len(args) >= 2 and not options and all(map(_is_harmless, _EMBEDDING, args[2:])):
            return self.index(args[1], (args[0],))
        if name == "squeeze" and len(args) == 1 and not options and args[0].numel() == 1:
            return self.index(args[0], (0,) * args[0].dim()) if args[0].dim() else args[0]
        if name == "to" or name in _CASTS or name in ("clone", "detach"):
            given = [each.dtype if isinstance(each, Tensor) else each for each in (*args, *options.values())]
            dtype = _CASTS.get(name) or [each for each in given if isinstance(each, torch.dtype)][-1]
            if any(isinstance(each, str) and each.startswith("torch.") for each in given):
                raise self.refusal("the name of a tensor type")
            if (
                name not in ("clone", "detach")
                and self.is_traced(args[0])
                and args[0].dtype == dtype
                and not options.get("copy")
            ):
                return args[0]  # type: ignore[no-any-return]
            return self.write("detach" if name == "detach" else "to", dtype, [self.operand(args[0], name)[0]])
        if name in _FILLS:
            if name.startswith("new") and tuple(options.get("size", args[1] if len(args) > 1 else ())) not in (
                (),
                (1,),
            ):
                raise self.refusal(f"{name} with more than one element")
            value = options.get("fill_value", args[-1]) if _FILLS[name] is None else _FILLS[name]
            return self.write("to", options.get("dtype") or args[0].dtype, [self.operand(value, name)[0]])
        if name == "new_tensor" and len(args) == 2:
            dtype = options.get("dtype") or args[0].dtype
            return self.call("detach", [self.write("to", dtype, [self.operand(args[1], name)[0]])], {})
        if name == "clamp":
            low, high = (
                options.get(key, args[place] if len(args) > place else None) for place, key in ((1, "min"), (2, "max"))
            )
            result = args[0] if low is None else self.call("clamp_min", [args[0], low], {})
            return result if high is None else self.call("clamp_max", [result, high], {})
        if name in ("maximum", "minimum") and not all(isinstance(each, Tensor) for each in args):
            raise self.refusal(f"{name} along a dimension")
        if name == "masked_fill" and len(args) + len(options) == 3:
            kept, mask, value = *args, *[options[key] for key in ("mask", "value") if key in options]
            return self.call("to", [self.call("where", [mask, value, kept], {}), kept.dtype], {})
        if name == "div" and options.get("rounding_mode") in ("floor", "trunc"):
            others = {key: value for key, value in options.items() if key != "rounding_mode"}
            return self.call(f"{options['rounding_mode']}_divide", args, others)
        return self.apply(name, args, options)

    def apply(self, name: str, args: list[Any], options: Mapping[str, Any]) -> Tensor:
        if name not in OPERATORS:
            raise self.refusal(name)
        operator, unused = OPERATORS[name], list(options)
        for parameter in operator.parameters.split()[len(args) - 1 :]:
            key, _, default = parameter.partition("=")
            if key in options:
                unused.remove(key)
            if key in options or default:
                args.append(options[key] if key in options else float(default))
        if unused or len(args) != 1 + len(operator.parameters.split()):
            raise self.refusal(f"{name} with {', '.join(unused) or f'{len(args)} operands'}")
        operands = [self.operand(each, name) for each in args]
        dtypes = [each[1] for each in operands]
        dtype = operator.operand_dtype(dtypes)
        if (operator.family == "bitwise" and dtype.is_floating_point) or ("shift" in name and dtype == torch.bool):
            raise TypeError(f"{self.name} applies {name} to {dtype}; it needs integers")
        if name == "where" and dtypes[0] != torch.bool and not isinstance(dtypes[0], bool):
            raise TypeError(f"{self.name} gives torch.where a condition that is not torch.bool")
        words, result = [each[0] for each in operands], operator.result_dtype(dtypes)
        if self.differentiable or not dtype.is_floating_point or dtype == self.dtype:
            return self.write(name, result, words)

        # `create_block_mask` found the blocks with PyTorch's roundings, so a mask must have the same. A number is
        # rounded too, unless it meets 16 bits in arithmetic, which is in fp32.
        for place, own in enumerate(dtypes):
            rounded = isinstance(own, torch.dtype) or dtype == torch.float32 or operator.family == "comparison"
            if rounded and own != dtype and (name, place) not in (("where", 0), ("pow", 1)):
                words[place] = self.traced[self.write("to", dtype, [words[place]])].operand
        return self.write("to", result, [self.traced[self.write(name, result, words)].operand])

    def index(self, source: Tensor, indices: Sequence[Any]) -> Tensor:
        found = self.traced[source] if self.is_traced(source) else _Traced("", source)
        if indices and indices[0] is Ellipsis and len(indices) == source.dim() + 1:  # it stands for no dimension
            indices = indices[1:]
        if found.tensor is None or len(found.indices) + len(indices) > found.tensor.dim():
            raise IndexError(f"{self.name} gives a tensor too many indices")
        operands = list(found.indices)
        for index in indices:
            if index is None or index is Ellipsis or isinstance(index, slice):
                raise self.refusal("a slice beside an index that it computes")
            operand, dtype = self.operand(index, "an index")
            if dtype not in (torch.int32, torch.int64) and (isinstance(dtype, bool) or not isinstance(dtype, int)):
                raise TypeError(f"{self.name} has an index that is not torch.int32 or torch.int64")
            operands.append(operand)
        if len(operands) < found.tensor.dim():
            rest = found.tensor.shape[len(operands) :]
            return self.stand_in(_Traced("", found.tensor, tuple(operands)), found.tensor.dtype, rest)
        return self.load(found.tensor, operands)

    def load(self, tensor: Tensor, indices: list[str]) -> Tensor:
        if tensor not in self.slots:
            name = f"a tensor that {self.name} captures"
            checks.check_tensor(name, tensor, tuple(KINDS), self.device)
            if tensor.dim() > MAX_CAPTURED_RANK or not all(0 < size <= MAX_LENGTH for size in tensor.shape):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; it must have at most {MAX_CAPTURED_RANK} dimensions, "
                    f"of 1 to {MAX_LENGTH} each"
                )
            if len(self.captured) == MAX_CAPTURED:
                raise ValueError(
                    f"{self.name} captures too many tensors; a call's functions may read {MAX_CAPTURED} in all"
                )
            self.follow(tensor)
            self.slots[tensor] = len(self.captured)
            self.captured.append(tensor if self.differentiable or not tensor.requires_grad else tensor.detach())
        return self.write("load", tensor.dtype, [str(self.slots[tensor]), *indices])

    def operand(self, value: Any, use: str) -> tuple[str, Any]:
        """Return its word in the text, and its dtype, or itself if it is a number."""
        if isinstance(value, Tensor):
            if not self.is_traced(value):
                if value.numel() != 1:
                    raise self.refusal(f"a whole tensor of shape {list(value.shape)} in {use}")
                if value.is_cpu and value.dim() == 0:  # which PyTorch lets meet tensors on any device
                    value = value.to(self.device)
                value = self.load(value, ["0"] * value.dim())
            if self.traced[value].tensor is not None:
                raise self.refusal(f"a row of shape {list(value.shape)} in {use}, where it must index every dimension")
            return self.traced[value].operand, value.dtype
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, (bool, int, float, torch.SymInt, torch.SymFloat)):
            raise checks.wrong_type(f"a value that {self.name} has in {use}", value, "a tensor or a number")
        number = 0.0 if isinstance(value, (float, torch.SymFloat)) else 0
        if torch.compiler.is_compiling() and not torch_compat.is_constant(value):
            # A product, since the compiler makes a constant of a float that `torch.full` takes, and compiles for each.
            one = torch.ones((), dtype=self.dtype if isinstance(number, float) else torch.int64, device=self.device)
            return self.operand(one * value, use)[0], number
        value = value if isinstance(value, bool) else float(value) if isinstance(number, float) else int(value)
        return f"{value}", value

    def write(self, name: str, dtype: torch.dtype, operands: list[str]) -> Tensor:
        if dtype not in KINDS:
            raise self.refusal(str(dtype))
        if dtype == torch.float64 != self.dtype:  # whose extra digits, as in a time stamp, would be lost
            raise self.refusal("torch.float64 with q in another dtype")
        if len(self.lines) == MAX_OPERATORS:
            raise ValueError(f"{self.name} has too many operators; the limit is {MAX_OPERATORS}")
        self.lines.append(" ".join([name, str(dtype), *operands]))
        return self.stand_in(_Traced(f"%{len(self.lines) + 4}"), dtype)

    def stand_in(self, traced: _Traced, dtype: torch.dtype, shape: Sequence[int] = ()) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=_META)
        if self.needs_gradient is not None and dtype.is_floating_point:
            tensor = tensor + self.needs_gradient.to(dtype)
        self.traced[tensor] = traced
        return tensor

    def follow(self, source: Any) -> None:
        """Dynamo silently runs only the forward of an `autograd.Function`, unless an input needs a gradient."""
        if self.recording and torch.compiler.is_compiling() and isinstance(source, Tensor) and source.requires_grad:
            self.needs_gradient = source.to(_META).sum()

    def is_traced(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return False
        if torch.compiler.is_dynamo_compiling() and value not in self.traced and value.is_meta:
            known = [each for each in self.traced if each not in self.changed]  # since the `abs` may have come first
            if (place := torch_compat.argument_of_abs(value, known)) >= 0:
                self.traced[value] = self.traced[self.apply("abs", [known[place]], {})]
        return value in self.traced

    def refusal(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name} uses {what}, which headlong cannot compile into a kernel")


def _is_harmless(key: str, value: Any) -> bool:
    return key in _HARMLESS and not isinstance(value, Tensor) and value == _HARMLESS[key]
