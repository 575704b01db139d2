"""Seeded random functions of a score and its indices, as Python source that PyTorch can also run as it is."""

import random

import torch
import torch.nn.functional as F

HEADS, TABLE = 4, 11

# {i}, {f} and {b} stand for an integer, a float and a boolean expression, and {n}, {p} and {x} for numbers: an integer,
# one that is not 0, and a float. Every float stays small and smooth but for steps that a rounding cannot cross.
# fmt: off
INTEGERS = [
    "({i} + {i})", "({i} - {i})", "({n} - {i})", "({i} * {n})", "({i} % 5 * {i})", "(-{i})", "abs({i})", "{i}.sign()",
    "({i} // {p})", "({i} % {p})", "({n} // ({i} % 5 + 1))", "({i} // (-1 - {i} % 4))", "({i} % (-1 - {i} % 4))",
    "torch.div({i}, {p}, rounding_mode='trunc')", "{i}.div({p}, rounding_mode='floor')", "torch.fmod({i}, {p})",
    "({i} & {i})", "({i} | {n})", "({n} ^ {i})", "(~{i})", "({i} << 2)", "({i} >> 1)", "({i} >> {i} % 40)",
    "(1 << {i} % 4)", "(2 ** ({i} % 5))", "(({i} % 5 - 2) ** 3)", "(({i} % 5 - 2) ** ({i} % 4))",
    "torch.minimum({i}, {i})", "torch.max({i}, {i})", "{i}.clamp({n}, 9)", "torch.clamp({i}, min={n})",
    "{i}.clip(max={n})", "torch.where({b}, {i}, {i})", "torch.where({b}, {n}, {n})", "{i}.where({b}, {n})",
    "{b}.int()", "({b} + {i})", "({b} * {n})", "{i}.long()", "{i}.to(torch.int8).int()",
    "({i}.byte() - bytes_[{i} % 11]).long()", "ids[{i} % 11]", "ids[{i} % 11 - 11]", "grid[h, {i} % 11]",
    "grid[-1, {i} % 11]", "({i} + offset)", "(offset * 2 - {i})", "({i} / 4).long()",
    "({i} / 4).floor().int()", "({i} / 2).round().int()", "({i} / 8).ceil().int()", "{i}.masked_fill({b}, {n})",
    "({i} * 0.25).trunc().long()", "({i} * 0.5 // 2).int()", "({i} // 1.6).int()", "({i} % 0.2 * 9).int()",
    "torch.log2(abs({i}) + 1).floor().int()",
    "({i} + torch.full_like({i}, {n}))",
]
BOOLEANS = [
    *(f"({{i}} {sign} {{i}})" for sign in ("<", "<=", ">", ">=", "==", "!=")), "({n} < {i})", "({i} % 3 == 0)",
    "({i} > {x})", "({b} & {b})", "({b} | {b})", "({b} ^ {b})", "(~{b})", "({b} == {b})", "({b} > {b})", "({b} + {b})",
    "({b} * {b})", "({b} & True)", "torch.logical_and({i}, {b})", "{b}.logical_or({b})", "torch.logical_not({i})",
    "torch.logical_xor({b}, {b})", "({i} % 2).bool()", "flags[{i} % 11]", "torch.where({b}, {b}, {b})",
    "(i.new_ones((), dtype=torch.bool) & {b})", "torch.isfinite(1 / {i})", "torch.isnan({i} % 2 / ({i} % 2))",
    "torch.isinf(1 / ({i} % 3))", "({i}.long() < 2**40)", "torch.less_equal({i}, other={n})",
]
FLOATS = [
    "({f} + {f})", "({f} - {x})", "({x} - {f})", "({f} * {x})", "({f} * torch.tanh({f}))", "({f} / {p})", "(-{f})",
    "({f} / (1 + {f} ** 2))", "({x} / (2 + torch.sin({f})))", "({f} + {i} % 7 * {x})", "({i} % 9 / 4)", "{b}.float()",
    "torch.cos({f})", "torch.erf({f})", "torch.sigmoid({f})", "F.silu({f})", "F.gelu({f})", "F.softplus({f})",
    "F.logsigmoid({f})", "torch.exp(-{f}.square())", "torch.exp2({f}.tanh())", "torch.expm1({f}.tanh())",
    "torch.log(1 + {f} ** 2)", "torch.log1p({f}.square())", "torch.log2(2 + {f}.tanh())", "(2 + {f}.cos()).log10()",
    "torch.sqrt(1 + {f} ** 2)", "torch.rsqrt(1 + {f} ** 2)", "(2 + {f}.tanh()).reciprocal()", "(2 ** {f}.tanh())",
    "((2 + {f}.tanh()) ** -2)", "((2 + {f}.tanh()) ** {x})", "((2 + {f}.tanh()) ** 0.5)",
    "(({i} % 3 - 1.0) ** ({i} % 3))", "torch.where({b}, {f}, {f})", "torch.where({b}, {f}, {x})",
    "{f}.masked_fill({b}, {x})", "weights[{i} % 11]", "(weights[h] * {f})", "table[h, {i} % 11]", "({f} * gain)",
    "({i} % 7 * 0.375).bfloat16().to(s.dtype)", "({i} * 0.5 % 3)", "({f} + {f}.detach())",
]
# Their derivatives jump, so a kernel's rounding of the score could put it on the other side.
CORNERS = [
    "abs({f})", "F.relu({f})", "F.leaky_relu({f}, 0.25)", "torch.maximum({f}, {f})", "torch.min({f}, {f})",
    "{f}.clamp(-1, {x} ** 2)", "torch.where({f} > {x}, {f}, {f})",
]
# fmt: on
LEAVES = {"i": ["b", "h", "i", "j", "i", "j", "(i - j)"], "b": ["(i >= j)", "(j < 7)"], "f": ["s"]}
LEARNED = ("weights", "table", "gain")


class Expression:
    """`function` is a `score_mod` or a `mask_mod`. The root takes the forms in turn, so enough seeds reach them all."""

    def __init__(self, seed, kind, device="cpu", dtype=torch.float32, corners=True):
        self._random = random.Random(f"{seed} {kind}")
        self._forms = {"i": INTEGERS, "b": BOOLEANS, "f": FLOATS + CORNERS * corners}
        if kind == "score_mod":
            roots = self._forms["f"]
            self.source = f"lambda s, b, h, i, j: s / 2 + {self._expand(roots[seed % len(roots)], 2)}"
        else:
            roots = [f"({form} % 5 < 3)" for form in INTEGERS] + BOOLEANS
            self.source = f"lambda b, h, i, j: {self._expand(roots[seed % len(roots)], 2)}"
        generator = torch.Generator().manual_seed(seed)
        tensors = {
            "ids": torch.randint(-9, 9, (TABLE,), generator=generator),
            "grid": torch.randint(-9, 9, (TABLE, HEADS), generator=generator, dtype=torch.int32).T,
            "bytes_": torch.randint(256, (TABLE,), generator=generator, dtype=torch.uint8),
            "flags": torch.rand(TABLE, generator=generator) < 0.6,
            "offset": torch.tensor(3),
            "weights": torch.randn(TABLE, generator=generator, dtype=dtype),
            "table": torch.randn(HEADS, TABLE, generator=generator, dtype=dtype),
            "gain": torch.tensor(0.75, dtype=dtype),
        }
        self.tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        self.function = self.over(self.tensors)

    def over(self, tensors):
        return eval(self.source, {"torch": torch, "F": F, **tensors})

    def _expand(self, form, depth):
        pieces = form.split("{")
        return pieces[0] + "".join(self._draw(piece[0], depth) + piece[2:] for piece in pieces[1:])

    def _draw(self, kind, depth):
        dice = self._random
        if kind in "np":
            return f"({dice.choice([-7, -4, -1, 1, 2, 3, 8, *[0] * (kind == 'n')])})"
        if kind == "x":
            return f"({dice.choice([-1.5, -0.25, 0.125, 0.5, 1.25])})"
        if depth == 0 or dice.random() < 0.3:
            return dice.choice(LEAVES[kind])
        return self._expand(dice.choice(self._forms[kind]), depth - 1)


ROOTS = {"score_mod": len(FLOATS + CORNERS), "mask_mod": len(INTEGERS + BOOLEANS)}


def indices(batch, heads, queries, keys, device="cpu"):
    """int32 tensors that broadcast to [B, H, Sq, Sk]."""
    sizes = batch, heads, queries, keys
    return [
        torch.arange(size, dtype=torch.int32, device=device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(sizes)
    ]
