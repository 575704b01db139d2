"""Storing tokens by indexing, with no look at the slots from the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from headlong._backends.torch.quantize import find_scale, saturated
from headlong._core.calls import Plan, StoreCall
from headlong._core.latent import Layout, layout_of
from headlong._core.limits import FP8_DTYPES, MIN_SCALE, lse_dtype
from headlong._core.spec import Scale


def decline(call: StoreCall) -> str | None:
    return None


def plan(call: StoreCall) -> Plan:
    return Plan(kernel="PyTorch's indexed assignment", tiles="all keys at once, then all values")


@torch.inference_mode()  # so that, like a kernel, it can write to a cache made in that mode
def run(call: StoreCall) -> None:
    pages, page_size = call.cache.k.shape[:2]
    if pages * page_size == 0:
        return
    slots = call.slots.flatten().long()
    kept = (slots >= 0) & (slots < pages * page_size)
    # Dropping tokens would wait for the device. Instead a skipped token repeats the first kept one, and if there is
    # none, every token writes back what slot 0 holds.
    source = torch.where(kept, torch.arange(len(slots), device=call.device), kept.byte().argmax())
    slots = (slots * kept)[source]

    def put(tokens: Tensor, cache: Tensor) -> None:
        tokens = tokens.flatten(0, -3)[source].to(cache.dtype)
        cache[slots // page_size, slots % page_size] = torch.where(kept.any(), tokens, cache[0, 0])

    if (layout := layout_of(call.cache.k)) is not None:
        for tokens, part in zip(_encode(call.k, layout), layout.parts(call.cache.k), strict=True):
            put(tokens.view(torch.uint8), part[:, :, None])
        return
    for tokens, cache, scale in call.sides():
        if scale.dynamic and scale.tensor is not None:
            put(found := find_scale(tokens, (-1,), cache.dtype, MIN_SCALE), scale.tensor)
            scale = Scale(1.0, found)
        if cache.dtype in FP8_DTYPES:  # PyTorch indexes FP8 only on some devices
            tokens, cache = _quantize(tokens, cache.dtype, scale).view(torch.uint8), cache.view(torch.uint8)
        put(tokens, cache)


def _encode(rows: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows' FP8 columns, scales and bf16 columns, each contiguous."""
    rows = rows.float().contiguous()
    blocks = rows[..., : layout.fp8_dim].unflatten(-1, (layout.blocks, layout.block))
    # 448 is 1.75 × 2^8, so the exponent is 8 less than the size's, or 7 less if the sum carries.
    exponents = (blocks.abs().nan_to_num_(0, 0, 0).amax(-1).view(torch.int32) + 0x1FFFFF >> 23) - 8
    scales = (exponents.clamp_(min=127 + layout.least_exponent) << 23).view(torch.float32)
    fp8 = saturated(blocks, scales[..., None], torch.float8_e4m3fn).to(torch.float8_e4m3fn).flatten(-2)
    rope = rows[..., layout.fp8_dim :].bfloat16().contiguous()
    return fp8, pad(exponents.byte(), (0, 1)) if layout.e8m0 else scales, rope


def _quantize(tokens: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    # A tensor, since on a GPU PyTorch turns division by a number into a product, which rounds twice.
    divisor = tokens.new_full((1,), scale.factor, dtype=lse_dtype(tokens.dtype))
    if (tensor := scale.tensor) is not None:
        divisor = divisor * (tensor.reshape(1) if tensor.numel() == 1 else tensor)
    return saturated(tokens, divisor, dtype).to(dtype)
