"""Writes a `score_mod` and a `mask_mod` in C++, and their arguments: the host's side of attention/functions.cuh.

The source holds primitives and constants, and nothing else of the user's.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence

import torch

from headlong._backends.cuda.arguments import Fields
from headlong._core.flex import Captured
from headlong._core.functions.graph import INPUTS, KEY, MAX_NUMBERS, QUERY, SCORE, Graph, Node
from headlong._core.limits import MAX_CAPTURED_RANK

_TYPES = {"bool": "bool", "int32": "int", "int64": "i64", "float": "float"}
_ELEMENTS = {torch.bool: "unsigned char", torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short"}
_ELEMENTS |= {torch.int32: "int", torch.int64: "i64"}
_SIGNS = {"and": "&", "or": "|", "xor": "^", "shift_right": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OF_ANY_KIND = {op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()} | {
    "where": "{0} ? {1} : {2}",
    "detach": "{0}",
}
_OF_INTEGERS = _OF_ANY_KIND | {op: f"{op}({{0}}, {{1}})" for op in ("min", "max")}
_OF_INTEGERS |= {
    op: f"integer::{op}({{0}}, {{1}})" for op in ("add", "sub", "mul", "shift_left", "floor_divide", "remainder")
}
_OF_INTEGERS["abs"] = "integer::abs({0})"
# As PyTorch rounds them, but for the sine and cosine.
_EXACT = _OF_ANY_KIND | {
    **{op: f"__f{op}_rn({{0}}, {{1}})" for op in ("add", "sub", "mul", "div")},
    **{op: f"{op}f({{0}})" for op in ("floor", "exp", "exp2", "log", "log2", "sqrt", "tanh", "erf")},
    **{op: f"real::{op}({{0}}, {{1}})" for op in ("min", "max", "fmod")},
    **{op: f"__{op}f(real::reduce_angle({{0}}))" for op in ("sin", "cos")},
    **{f"round_{name}": f"real::round_to<Format::{name}>({{0}})" for name in ("bfloat16", "float16")},
    "round_float32": "{0}",
    "abs": "fabsf({0})",
}
# To about 2^-21, which is far finer than the rounding of P.
_FAST = _EXACT | {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    "div": "{0} * fast_reciprocal({1})",
    "exp": "real::exp2({0} * LOG2_E)",
    "exp2": "real::exp2({0})",
    "log": "fast_log2({0}) * LN_2",
    "log2": "fast_log2({0})",
    "sqrt": "real::sqrt({0})",
}
_OF_SCORES = _FAST | {"tanh": "fast_tanh({0})"}  # as in the softcap

_DISTANCE = Node("sub", "int32", (QUERY, KEY))

_FEW_PRIMITIVES = 48  # a `mask_mod` with more is not unrolled over a whole word of keys
_MANY_PRIMITIVES = 96  # a `score_mod` with more compiles too slowly for a copy for each kind of tile


def header(score_mod: Graph | None, mask_mod: Graph | None, captured: Captured) -> str:
    """Here and in `fields`, the `score_mod` comes from `simplify`."""
    structures = (None if graph is None else graph.without_numbers()[0] for graph in (score_mod, mask_mod))
    return _header(*structures, tuple(tensor.dtype for tensor in captured.tensors()))


@functools.lru_cache(maxsize=256)
def _header(score_mod: Graph | None, mask_mod: Graph | None, dtypes: tuple[torch.dtype, ...]) -> str:
    score, mask, loads = ["return {x0, 1};"], ["return true;"], 0 if score_mod is None else len(score_mod.partials)
    if score_mod is not None:
        outputs = [score_mod.result, *([] if score_mod.derivative is None else [score_mod.derivative])]
        partials, learned = ([pair[side] for pair in score_mod.partials] for side in (1, 0))
        score = [*_statements(score_mod, [*outputs, *partials, *learned], "score_numbers", dtypes)]
        places = ", ".join(_place(score_mod.nodes[load]) for load in learned)
        score.append(f"return {{{_names(outputs)}{f', {{{_names(partials)}}}, {{{places}}}' if loads else ''}}};")
    if mask_mod is not None:
        mask = [*_statements(mask_mod, [mask_mod.result], "mask_numbers", dtypes), f"return x{mask_mod.result};"]
    indices = ", ".join(f"int x{index}" for index in range(1, len(INPUTS)))
    lines = [
        f"constexpr int LEARNED_LOADS = {loads}, MASK_MOD_UNROLL = {32 if len(mask) <= _FEW_PRIMITIVES else 4};",
        f"constexpr bool LONG_SCORE_MOD = {int(len(score) > _MANY_PRIMITIVES)};",
        "DEVICE ModifiedScore<LEARNED_LOADS> score_mod(const Captured& captured,",
        f"float x0, {indices}, float distance) {{",
        *score,
        "}",
        f"DEVICE bool mask_mod(const Captured& captured, {indices}) {{",
        *mask,
        "}",
    ]
    return "".join(f"{line}\n" for line in lines)


PLAIN_HEADER = _header(None, None, ())


def _names(nodes: Sequence[int]) -> str:
    return ", ".join(f"x{index}" for index in nodes)


def _statements(graph: Graph, outputs: Sequence[int], numbers: str, dtypes: Sequence[torch.dtype]) -> Iterator[str]:
    exact, of_scores = graph.must_be_exact(), graph.readers(SCORE)
    for index in graph.needed(outputs):
        if index < len(INPUTS):
            continue
        node = graph.nodes[index]
        inputs, last = [f"x{each}" for each in node.inputs], graph.nodes[node.inputs[-1] if node.inputs else index]
        if node.op == "number":
            value = f"captured.{numbers}[{node.value}]"
            expression = f"__int_as_float({value})" if node.kind == "float" else value
        elif node.op == "constant":
            expression = (
                f"__uint_as_float({_bits(node.value)}u)" if node.kind == "float" else f"i64({node.value % 2**64}ull)"
            )
        elif node.op == "load":
            expression = _load(node, dtypes[int(node.value)])
        elif (node.op, node.kind) == ("cast", "float") and last == _DISTANCE and index not in exact:
            expression = "distance"
        elif node.op == "cast":
            converts = last.kind == "float" and node.kind != "bool"  # by these, whose overflow is not undefined
            expression = f"__float2{'int' if node.kind == 'int32' else 'll'}_rz({inputs[0]})" if converts else inputs[0]
        elif (
            node.op in ("floor_divide", "remainder")
            and last.op == "constant"
            and (size := int(last.value)) > 0
            and size.bit_count() == 1
        ):
            expression = (
                f"{inputs[0]} >> {size.bit_length() - 1}" if node.op == "floor_divide" else f"{inputs[0]} & {size - 1}"
            )
        else:
            floats = _EXACT if index in exact else _OF_SCORES if index in of_scores else _FAST
            expression = (floats if last.kind == "float" else _OF_INTEGERS)[node.op].format(*inputs)
        yield f"const {_TYPES[node.kind]} x{index} = {expression};"


def _load(node: Node, dtype: torch.dtype) -> str:
    tensor = f"captured.tensors[{node.value}]"
    offsets = (
        f" + {tensor}.in_range({axis}, x{each}) * {tensor}.strides[{axis}]" for axis, each in enumerate(node.inputs)
    )
    function = (
        f"load_constant<{_ELEMENTS[dtype]}>"
        if dtype in _ELEMENTS
        else f"load_float<{str(dtype).replace('torch.', 'Format::')}>"
    )
    return f"{function}({tensor}.data{''.join(offsets)})"


def _place(node: Node) -> str:
    """Write where a load's element lies in the vector of gradients."""
    tensor, place = f"captured.tensors[{node.value}]", "0"
    for axis, index in enumerate(node.inputs):
        place = f"({place} * {tensor}.sizes[{axis}] + {tensor}.in_range({axis}, x{index}))"
    return f"int({tensor}.gradient_start + {place})"


def _bits(number: float) -> int:
    """Return those of the nearest fp32, which may be infinite."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(number)).value


def fields(score_mod: Graph | None, mask_mod: Graph | None, captured: Captured, wanted: int = 0) -> Fields:
    """Return a `Captured`. `wanted` has a bit for each tensor that gets a gradient."""

    def numbers(graph: Graph | None) -> list[int] | None:
        found = () if graph is None else graph.without_numbers()[1]
        return (
            [*(_bits(x) if isinstance(x, float) else x for x in found), *[0] * (MAX_NUMBERS - len(found))]
            if found
            else None
        )

    spans, tensors = captured.spans(wanted), []
    for number, tensor in enumerate(captured.tensors()):
        padding = [0] * (MAX_CAPTURED_RANK - tensor.dim())
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        start = spans[number].start if number in spans else 0
        tensors.append(
            dict(data=tensor, strides=strides + padding, sizes=[*tensor.shape, *padding], gradient_start=start)
        )
    return dict(tensors=tensors or None, score_numbers=numbers(score_mod), mask_numbers=numbers(mask_mod))
