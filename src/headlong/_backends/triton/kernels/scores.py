"""From products of queries and keys to scores: scale, softcap, ALiBi, bias, and the masks."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View, head_view, score_view
from headlong._backends.triton.kernels.memory import load_rows, row_pointers
from headlong._backends.triton.kernels.sequences import Rows, Sequence, within
from headlong._backends.triton.kernels.softmax import LOG2_E
from headlong._core.calls import AttentionCall


class Modifiers(NamedTuple):
    scale: Value  # already divided by the softcap
    softcap: Value
    alibi_slopes: View | None
    bias: View | None
    mask: View | None
    end: None = None


def describe_scores(call: AttentionCall) -> Modifiers:
    scale, softcap, keys = float(call.scale), call.softcap, call.k.shape[-3]
    if softcap is not None:
        # A cap beyond these acts as they do, and it or its inverse would overflow fp32.
        softcap = min(max(float(softcap), 2.0**-100), 2.0**100)
        scale /= softcap
    bias, mask = score_view(call.bias, keys), score_view(call.mask, keys)
    return Modifiers(scale, softcap, head_view(call.alibi_slopes), bias, mask)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To fp32 accuracy on every target. Near 0 the exponential form cancels, so a fitted polynomial serves there."""
    square = x * x
    series = tl.fma(square, -0.00570404252, 0.0206378615)
    series = tl.fma(square, series, -0.0537391565)
    series = tl.fma(square, series, 0.133314318)
    series = tl.fma(square, series, -0.333332813)
    far = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
    return tl.where(tl.abs(x) < 0.625, tl.fma(x * square, series, x), far)


@triton.jit
def load_slopes(modifiers: Modifiers, sequence: Sequence, rows: Rows) -> tl.tensor:
    """[ROWS]; zeros without ALiBi."""
    slopes = tl.zeros(rows.head.shape, tl.float32)
    if modifiers.alibi_slopes is not None:
        pointers = row_pointers(modifiers.alibi_slopes, sequence.number, rows.query, rows.head)
        slopes = tl.load(pointers, sequence.real, other=0).to(tl.float32)
    return slopes


@triton.jit
def modify(
    products: tl.tensor,
    modifiers: Modifiers,
    scale: tl.tensor,
    slopes: tl.tensor,
    sequence: Sequence,
    rows: Rows,
    keys: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """[ROWS, KEYS] scores times `UNIT`, with -inf where the boolean mask is false. `scale` includes K's."""
    if modifiers.softcap is None:
        scores = products * (scale * UNIT)
    else:
        scores = _tanh(products * scale) * (modifiers.softcap * UNIT)
    if modifiers.alibi_slopes is not None:
        distance = tl.abs((rows.position[:, None] - keys[None, :]).to(tl.float32))
        scores = tl.fma(distance, (slopes * -UNIT)[:, None], scores)
    if modifiers.bias is not None:
        bias_rows = row_pointers(modifiers.bias, sequence.number, rows.query, rows.head)
        scores += load_rows(modifiers.bias, bias_rows, keys).to(tl.float32) * UNIT
    if modifiers.mask is not None:
        mask_rows = row_pointers(modifiers.mask, sequence.number, rows.query, rows.head)
        scores = tl.where(load_rows(modifiers.mask, mask_rows, keys), scores, float("-inf"))
    return scores


@triton.jit
def hide_unseen(scores: tl.tensor, rows: Rows, first: tl.tensor) -> tl.tensor:
    """The scores of the keys from `first`, with -inf outside each row's window or its sequence's key range."""
    seen = within(first, tl.arange(0, scores.shape[1])[None, :], rows.first_key[:, None], rows.end_key[:, None])
    return tl.where(seen, scores, float("-inf"))
