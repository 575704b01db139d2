"""From products of queries and keys to scores: scale, softcap, ALiBi, bias, and the masks.

A tile of scores is [ROWS, KEYS], or [KEYS, ROWS] where `KEY_AXIS` is 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View, head_view, score_view
from headlong._backends.triton.kernels.memory import load_rows, row_pointers
from headlong._backends.triton.kernels.sequences import Sequence
from headlong._backends.triton.kernels.softmax import LOG2_E
from headlong._backends.triton.kernels.visibility import Rows, within
from headlong._core.spec import Spec


class Modifiers(NamedTuple):
    scale: Value  # with the factors of q and k, and already divided by the softcap
    softcap: Value
    alibi_slopes: View | None
    bias: View | None
    mask: View | None
    end: None = None


def describe_scores(call: Spec) -> Modifiers:
    scale, softcap, keys = (
        float(call.score.scale * call.scales.q.factor * call.scales.k.factor),
        call.score.softcap,
        call.k.shape[-3],
    )
    if softcap is not None:
        # A cap beyond these acts as they do, and it or its inverse would overflow fp32.
        softcap = min(max(float(softcap), 2.0**-100), 2.0**100)
        scale /= softcap
    bias, mask = score_view(call.score.bias, keys), score_view(call.mask.dense, keys)
    return Modifiers(scale, softcap, head_view(call.score.alibi_slopes), bias, mask)


def score_unit(call: Spec) -> float:
    """What the kernels multiply scores by."""
    # Scores in base 2 save a multiplication each. But that rounds them, which fp32 cannot afford, and would
    # overflow a bias of the lowest finite number.
    return 1.0 if call.q.dtype == torch.float32 or call.score.bias is not None else float(LOG2_E.value)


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
def _load_per_score(view: View, sequence: Sequence, rows: Rows, keys: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    tile = load_rows(view, row_pointers(view, sequence.number, rows.query, rows.head), keys)
    if KEY_AXIS == 0:
        tile = tl.trans(tile)
    return tile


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
    KEY_AXIS: tl.constexpr = 1,
) -> tl.tensor:
    """The scores times `UNIT`, with -inf where the boolean mask is false. `scale` includes Q's and K's."""
    if modifiers.softcap is None:
        scores = products * (scale * UNIT)
    else:
        scores = _tanh(products * scale) * (modifiers.softcap * UNIT)
    if modifiers.alibi_slopes is not None:
        distance = tl.abs((tl.expand_dims(rows.position, KEY_AXIS) - tl.expand_dims(keys, 1 - KEY_AXIS)).to(tl.float32))
        scores = tl.fma(distance, tl.expand_dims(slopes * -UNIT, KEY_AXIS), scores)
    if modifiers.bias is not None:
        scores += _load_per_score(modifiers.bias, sequence, rows, keys, KEY_AXIS).to(tl.float32) * UNIT
    if modifiers.mask is not None:
        scores = tl.where(_load_per_score(modifiers.mask, sequence, rows, keys, KEY_AXIS), scores, float("-inf"))
    return scores


@triton.jit
def plain_scale(modifiers: Modifiers) -> tl.tensor:
    """Return the factor on q·k that small scores have."""
    return modifiers.scale if modifiers.softcap is None else modifiers.scale * modifiers.softcap


@triton.jit
def chain_rule(gradients: tl.tensor, products: tl.tensor, modifiers: Modifiers) -> tl.tensor:
    """From the gradients of the scores to those of the scaled products."""
    if modifiers.softcap is not None:
        capped = _tanh(products * modifiers.scale)  # which the compiler shares with `modify`
        gradients *= tl.fma(-capped, capped, 1.0)
    return gradients


@triton.jit
def hide_unseen(scores: tl.tensor, rows: Rows, first: tl.tensor) -> tl.tensor:
    """The scores of the keys from `first`, with -inf outside each row's window or its sequence's key range."""
    seen = within(first, tl.arange(0, scores.shape[1])[None, :], rows.first_key[:, None], rows.end_key[:, None])
    return tl.where(seen, scores, float("-inf"))
