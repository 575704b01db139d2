"""`quantize`."""

from typing import Any, Literal

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, select
from headlong._core import checks
from headlong._core.calls import QuantizeCall
from headlong._core.limits import FLOAT_DTYPES, FP8_DTYPES
from headlong._core.records import Quantized
from headlong._core.spec import Arguments
from headlong._ops.launch_cache import execute, for_op
from headlong._ops.library import define_op, needs_dispatcher
from headlong._ops.signatures import implemented_by


@implemented_by(lambda arguments: Quantized(*execute(arguments, _in_full)))
def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, per: Literal["head", "tensor"] = "head"
) -> Quantized:
    """Round `x` to FP8, with the scales that put its largest finite size at the format's. No gradient is recorded.

    Infinities saturate and NaN stays NaN; neither affects a scale. Zeros and empty tensors get a scale of 1.

    Args:
        x: `[..., heads, head_dim]`, with any strides, in fp16, bf16, fp32 or fp64.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        per: "head" gives a scale of shape `[heads, 1]`. "tensor" gives one value, and takes an `x` of any shape.

    Returns:
        `Quantized(data, scale)`, where the data is contiguous and has the shape of `x`.
    """


def _in_full(arguments: Arguments, plain: bool) -> tuple[Any, ...]:
    call = describe_quantize(arguments)
    return (*_op(*call), None) if not plain and needs_dispatcher(call) else _run(call)


def describe_quantize(arguments: Arguments) -> QuantizeCall:
    x, dtype, per = checks.check_tensor("x", arguments["x"], FLOAT_DTYPES), arguments["dtype"], arguments["per"]
    if not isinstance(dtype, torch.dtype) or dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be {checks.dtype_names(FP8_DTYPES)}")
    if not isinstance(per, str) or per not in ("head", "tensor"):
        raise ValueError(f"per is {per!r}; it must be 'head' or 'tensor'")
    if per == "head" and x.dim() < 2:
        raise ValueError(f"x has shape {list(x.shape)}; with per='head' it must be [..., heads, head_dim]")
    checks.refuse_gradients({"x": x})
    return QuantizeCall(x, dtype, per == "head", forced_backend())


def _run(call: QuantizeCall) -> tuple[Any, ...]:
    data, scale = call.new_outputs()
    if not data.numel():
        return data, scale.fill_(1), None
    return data, scale, select("quantize", call).run(call, data, scale)


_op = define_op("quantize", QuantizeCall, for_op(QuantizeCall, _run))
