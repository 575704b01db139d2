"""From a short description of a call with FP8 to its tensors."""

import dataclasses
import zlib

import torch

import headlong
from tests.fp8_oracle import assert_fp8_matches
from tests.inputs import Case, attend, poison, relayout
from tests.oracle import assert_same_bits, bits, data_and_scale
from tests.targets import FP8

E4M3, E5M2 = FP8
SCALE_KINDS = ("head", "sequence", "number", "one", None)


def check_fp8(backend, *tensors, **arguments):
    """Call with poisoned memory, compare the output and LSE with the oracle's, and return them."""
    arguments.setdefault("return_lse", True)
    poison(backend.device)
    result = attend(*tensors, **arguments)
    assert_fp8_matches(result, backend.name, *tensors, **arguments)
    return result


def assert_same_results(result, expected):
    """Two outputs, or two tuples of them, in FP8 or not, are equal and hold no NaN."""
    for one, other in zip(*(x if isinstance(x, tuple) else (x,) for x in (result, expected)), strict=True):
        assert type(one) is type(other)
        (data, scale), (other_data, other_scale) = data_and_scale(one), data_and_scale(other)
        assert data.dtype == other_data.dtype
        assert_same_bits((data.double(), scale), (other_data.double(), other_scale))


def with_data(value, change):
    """`value` with the same scale, after `change` has edited a copy of its bytes in place."""
    data = data_and_scale(value)[0].clone()
    change(bits(data))
    return data if torch.is_tensor(value) else headlong.Quantized(data, value.scale)


def draw_scale(kind, size, batch, heads, generator, device):
    """A number or a strided tensor, near `size`. The kind "signed" has negative scales and zeros among the others."""
    if kind in (None, "number"):
        return kind and size
    shape = {"one": (), "head": (heads, 1)}.get(kind, (batch, 1, heads, 1))
    scale = size * (0.75 + torch.rand((*shape, 2), generator=generator) / 2)
    if kind == "signed":
        scale *= torch.tensor([-1, 1, 0, -1, 1])[torch.randint(5, scale.shape, generator=generator)]
    return scale.to(device)[..., 1]


def to_fp8(values, dtype, scale=None, size=1.0, layout="contiguous"):
    """`values / size` in FP8, bare or with `scale`."""
    largest = torch.finfo(dtype).max
    data = relayout((values if scale is None else values / size).clamp(-largest, largest).to(dtype), layout)
    return data if scale is None else headlong.Quantized(data, scale)


@dataclasses.dataclass(frozen=True)
class FP8Case(Case):
    """A `Case` whose inputs are then rounded to FP8. Its `dtype` is that of the inputs that are not."""

    formats: tuple[torch.dtype | None, torch.dtype | None] = (E4M3, E4M3)  # q's, and k's and v's
    scales: str | tuple[str | None, ...] | None = "head"  # a kind that `draw_scale` takes, for all or for each input
    signs: tuple[int, int, int] = (1, 1, 1)  # multiply the scales
    out_scale: tuple[str, float] | None = None  # a kind and a size

    @classmethod
    def of(cls, case, **fields):
        return cls(**vars(case) | {"dtype": None} | fields)

    def build(self, device="cpu", dtype=torch.bfloat16):
        plain = dataclasses.replace(self, layout="expanded" if self.layout == "expanded" else "contiguous")
        arguments = Case.build(plain, device, dtype)
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()) + 1)
        batch = len(self.queries) if self.packed else self.batch
        kinds = self.scales if isinstance(self.scales, tuple) else (self.scales,) * 3
        formats = *self.formats, self.formats[1]
        for name, own, kind, sign, size in zip("qkv", formats, kinds, self.signs, (1 / 4, 1 / 2, 1 / 8), strict=True):
            values = arguments[name]
            if own is None:
                arguments[name] = values if self.layout == "expanded" else relayout(values, self.layout)
                continue
            scale = draw_scale(kind, sign * size, batch, values.shape[-2], generator, device)
            if self.layout == "expanded":
                first = values[tuple(slice(None if stride else 1) for stride in values.stride())]
                data = data_and_scale(to_fp8(first.float(), own, scale, size))[0].expand(values.shape)
                arguments[name] = data if scale is None else headlong.Quantized(data, scale)
            else:
                arguments[name] = to_fp8(values.float(), own, scale, size, self.layout)
        if self.out_scale is not None:
            arguments["out_scale"] = draw_scale(*self.out_scale, batch, self.heads[0], generator, device)
        return arguments
