"""The PyTorch operators that a function may use: their dtypes, and their meanings in a graph's primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from headlong._core.functions.graph import Term

Operand = torch.dtype | bool | int | float  # a tensor's dtype, or one of Python's numbers


def promoted(operands: Sequence[Operand]) -> torch.dtype:
    """Follow PyTorch, for tensors with no dimensions. A number counts only if it is of a higher category."""
    found = torch.bool
    for operand in operands:
        if isinstance(operand, torch.dtype):
            found = torch.promote_types(found, operand)
    for operand in operands:
        if isinstance(operand, float) and not found.is_floating_point:
            found = torch.float32
        elif isinstance(operand, int) and not isinstance(operand, bool) and found == torch.bool:
            found = torch.int64
    return found


class Operator(NamedTuple):
    """`lower` takes the operands in their promoted dtype. For "arithmetic" and "comparison", bool is int32 there."""

    family: Literal["arithmetic", "float", "bitwise", "logical", "comparison", "selection"]
    parameters: str  # PyTorch's names for the operands after the first, with the default of any that has one
    lower: Callable[..., Term]

    def operand_dtype(self, operands: Sequence[Operand]) -> torch.dtype:
        if self.family == "logical":
            return torch.bool
        found = promoted(operands[1:] if self.family == "selection" else operands)
        return torch.float32 if self.family == "float" and not found.is_floating_point else found

    def result_dtype(self, operands: Sequence[Operand]) -> torch.dtype:
        return torch.bool if self.family == "comparison" else self.operand_dtype(operands)


def _literal(x: Term) -> Any:
    """Return the value of a number, which then becomes part of the kernel's source; or None."""
    return x.node.value if x.node.op in ("number", "constant") else None


def _divisor(x: Term) -> Term:
    """Dividing by a constant takes a tenth of the instructions."""
    return x if _literal(x) is None else x.like(_literal(x))


def _floor(x: Term) -> Term:
    return x.apply("floor") if x.kind == "float" else x


def _trunc(x: Term) -> Term:
    return (-_floor(-x)).where(x < 0, _floor(x))


def _round(x: Term) -> Term:
    """Ties go to the even side."""
    if x.kind != "float":
        return x
    low = _floor(x)
    odd = (_floor(low * 0.5) * 2).differs(low)
    return (low + 1).where((x - low > 0.5) | ((x - low).equals(0.5) & odd), low)


def _floor_divide(x: Term, y: Term) -> Term:
    if x.kind != "float":
        return x.apply("floor_divide", _divisor(y))
    rest = x.apply("fmod", y)  # since x / y may round up to a whole number
    return (_round((x - rest) / y) - _signs_differ(rest, y).to("float")).unless(y.equals(0), x / y).apply("detach")


def _signs_differ(rest: Term, y: Term) -> Term:
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def _remainder(x: Term, y: Term) -> Term:
    if x.kind != "float":
        return x.apply("remainder", _divisor(y))
    rest = x.apply("fmod", y)
    return rest.unless(_signs_differ(rest, y), rest + y)


def _fmod(x: Term, y: Term) -> Term:
    return x.apply("fmod", y) if x.kind == "float" else x - _trunc_divide(x, y) * y


def _trunc_divide(x: Term, y: Term) -> Term:
    if x.kind == "float":
        return _trunc(x / y)
    return _floor_divide(x, y) + (_remainder(x, y).differs(0) & ((x < 0) ^ (y < 0))).to(x.kind)


def _power(x: Term, y: Term) -> Term:
    exponent = _literal(y)
    if exponent is not None and x.kind == "float" and abs(exponent) == 0.5:
        return x.apply("sqrt") if exponent > 0 else 1 / x.apply("sqrt")
    if exponent in range(-8 if x.kind == "float" else 0, 9):
        product = x if exponent else x.like(1)
        for _ in range(int(abs(exponent)) - 1):
            product = product * x
        return 1 / product if exponent < 0 else product
    if x.kind != "float":
        product, square = x.like(1), x
        for bit in range(6):  # a higher power of 2 overflows
            product, square = (product * square).where((y & 1 << bit).differs(0), product), square * square
        small = x.unless((y & 1).equals(0), x * x).where((x <= 1) & (x >= -1), 0)
        return small.where(y.differs(0) & ((y < 0) | (x.equals(0))), product)
    base = _literal(x)
    if base is not None and 0 < base < math.inf:
        return (y * x.apply("log2")).apply("exp2")
    zero = x.equals(0)  # kept out of the logarithm, whose derivative would be infinite
    size = (y * abs(x).unless(zero, 1).apply("log2")).apply("exp2")
    signed = (size * (1 - (_floor(y) - _floor(y * 0.5) * 2) * 2)).where(_floor(y).equals(y), math.nan)
    at_zero = x.where(y.equals(1), y.like(0).where(y > 0, math.inf))  # `x`, for its derivative
    return size.unless(x < 0, signed).unless(zero & y.differs(0), at_zero)


def _shift(op: str, x: Term, y: Term) -> Term:
    width, y = 64 if x.kind == "int64" else 32, _divisor(y)
    beyond = x.like(0) if op == "shift_left" else x.apply(op, width - 1)
    return x.apply(op, y & width - 1).where((y >= 0) & (y < width), beyond)


def _sigmoid(x: Term) -> Term:
    small = (-x).where(x >= 0, x).apply("exp")  # which cannot overflow, and make the derivative NaN
    return x.like(1).where(x >= 0, small) / (small + 1)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _log1p(x: Term) -> Term:
    """Near 0, where x + 1 would lose x, a series in x / (x + 2) is good to fp64."""
    near = x.where(is_near := abs(x) < 1 / 16, 0)
    ratio = near / (near + 2)
    return (ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])).where(is_near, (x + 1).apply("log"))


def _expm1(x: Term) -> Term:
    near = x.where(is_near := abs(x) < 1 / 16, 0)
    return (near * _polynomial(near, [1 / math.factorial(n) for n in range(1, 9)])).where(is_near, x.apply("exp") - 1)


def _softplus(x: Term) -> Term:
    return x.where(x >= 0, 0) + _log1p((-x).where(x >= 0, x).apply("exp"))


def _at_least(x: Term, low: Term) -> Term:
    return x.unless(x < low, low)


def _at_most(x: Term, high: Term) -> Term:
    return x.unless(x > high, high)


def _primitive(op: str) -> Callable[..., Term]:
    return lambda x, *others: x.apply(op, *others)


OPERATORS: dict[str, Operator] = {
    **{op: Operator("arithmetic", "other", _primitive(op)) for op in ("add", "sub", "mul")},
    "maximum": Operator("arithmetic", "other", _primitive("max")),
    "minimum": Operator("arithmetic", "other", _primitive("min")),
    "neg": Operator("arithmetic", "", lambda x: -x),
    "abs": Operator("arithmetic", "", abs),
    "sign": Operator("arithmetic", "", Term.sign),
    "square": Operator("arithmetic", "", lambda x: x * x),
    "floor": Operator("arithmetic", "", _floor),
    "ceil": Operator("arithmetic", "", lambda x: -_floor(-x)),
    "trunc": Operator("arithmetic", "", _trunc),
    "round": Operator("arithmetic", "", _round),
    "floor_divide": Operator("arithmetic", "other", _floor_divide),
    "trunc_divide": Operator("arithmetic", "other", _trunc_divide),
    "remainder": Operator("arithmetic", "other", _remainder),
    "fmod": Operator("arithmetic", "other", _fmod),
    "pow": Operator("arithmetic", "exponent", _power),
    "clamp_min": Operator("arithmetic", "min", _at_least),
    "clamp_max": Operator("arithmetic", "max", _at_most),
    "relu": Operator("arithmetic", "", lambda x: x.unless(x <= 0, 0)),
    "div": Operator("float", "other", _primitive("div")),
    **{op: Operator("float", "", _primitive(op)) for op in ("exp", "exp2", "log", "log2", "sqrt", "tanh")},
    **{op: Operator("float", "", _primitive(op)) for op in ("erf", "sin", "cos")},
    "expm1": Operator("float", "", _expm1),
    "log1p": Operator("float", "", _log1p),
    "log10": Operator("float", "", lambda x: x.apply("log") / math.log(10)),
    "rsqrt": Operator("float", "", lambda x: 1 / x.apply("sqrt")),
    "reciprocal": Operator("float", "", lambda x: 1 / x),
    "sigmoid": Operator("float", "", _sigmoid),
    "silu": Operator("float", "", lambda x: x * _sigmoid(x)),
    "softplus": Operator("float", "", _softplus),
    "log_sigmoid": Operator("float", "", lambda x: -_softplus(-x)),
    "gelu": Operator("float", "", lambda x: x * ((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5),
    "leaky_relu": Operator("float", "negative_slope=0.01", lambda x, slope: x.where(x > 0, x * slope)),
    **{f"bitwise_{op}": Operator("bitwise", "other", _primitive(op)) for op in ("and", "or", "xor")},
    "bitwise_not": Operator("bitwise", "", lambda x: x ^ (1 if x.kind == "bool" else -1)),
    "bitwise_left_shift": Operator("bitwise", "other", lambda x, y: _shift("shift_left", x, y)),
    "bitwise_right_shift": Operator("bitwise", "other", lambda x, y: _shift("shift_right", x, y)),
    **{f"logical_{op}": Operator("logical", "other", _primitive(op)) for op in ("and", "or", "xor")},
    "logical_not": Operator("logical", "", lambda x: x ^ 1),
    **{op: Operator("comparison", "other", _primitive(op)) for op in ("lt", "le", "eq", "ne")},
    "gt": Operator("comparison", "other", lambda x, y: x > y),
    "ge": Operator("comparison", "other", lambda x, y: x >= y),
    "isnan": Operator("comparison", "", lambda x: x.differs(x)),
    "isinf": Operator("comparison", "", lambda x: abs(x.to("float")).equals(math.inf)),
    "isfinite": Operator("comparison", "", lambda x: abs(x.to("float")) < math.inf),
    "where": Operator("selection", "input other", lambda condition, x, y: x.where(condition, y)),
}
