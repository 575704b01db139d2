"""What happens to each score, in both directions: scale, softcap, `score_mod`, ALiBi, bias, masks, and dropout.

A tile of scores is [ROWS, KEYS], or [KEYS, ROWS] where `KEY_AXIS` is 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headlong._backends.triton import functions
from headlong._backends.triton.arguments import Value, View, head_view, score_view
from headlong._backends.triton.kernels.mask import Rows
from headlong._backends.triton.kernels.memory import load_rows, row_pointers
from headlong._backends.triton.kernels.primitives import tanh
from headlong._backends.triton.kernels.sequences import Sequence
from headlong._backends.triton.kernels.softmax import LOG2_E
from headlong._backends.triton.kernels.sparse import Sparse, describe_sparse, function_indices, hide
from headlong._backends.triton.kernels.tree import along_branch
from headlong._core.spec import Spec


class Score(NamedTuple):
    scale: Value  # with the factors of q and k, and already divided by the softcap
    softcap: Value
    alibi_slopes: View | None
    bias: View | None
    mask: View | None
    sparse: Sparse
    mod: functions.Function
    end: None = None


def describe_scores(call: Spec) -> Score:
    score, scales, keys = call.score, call.scales, call.k.shape[-3]
    scale, softcap = float(score.scale * scales.q.factor * scales.k.factor), score.softcap
    if softcap is not None:
        # A cap beyond these acts as they do, and it or its inverse would overflow fp32.
        softcap = min(max(float(softcap), 2.0**-100), 2.0**100)
        scale /= softcap
    bias, mask = score_view(score.bias, keys), score_view(call.mask.dense, keys)
    mod = functions.describe(score.function, call.captured)
    return Score(scale, softcap, head_view(score.alibi_slopes), bias, mask, describe_sparse(call), mod)


def score_unit(call: Spec) -> float:
    """Return what the kernels multiply scores by."""
    # Scores in base 2 save a multiplication each. But that rounds them, which fp32 cannot afford, and would
    # overflow a bias of the lowest finite number.
    return 1.0 if call.q.dtype == torch.float32 or call.score.unbounded else float(LOG2_E.value)


@triton.jit
def load_slopes(score: Score, sequence: Sequence, rows: Rows) -> tl.tensor:
    """Load the rows' ALiBi slopes, or zeros without ALiBi."""
    slopes = tl.zeros(rows.head.shape, tl.float32)
    if score.alibi_slopes is not None:
        pointers = row_pointers(score.alibi_slopes, sequence.number, rows.query, rows.head)
        slopes = tl.load(pointers, sequence.real, other=0).to(tl.float32)
    return slopes


@triton.jit
def _load_per_score(view: View, sequence: Sequence, rows: Rows, keys: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    tile = load_rows(view, row_pointers(view, sequence.number, rows.query, rows.head), keys)
    if KEY_AXIS == 0:
        tile = tl.trans(tile)
    return tile


@triton.jit
def compute_scores(
    qk: tl.tensor,
    score: Score,
    scale: tl.tensor,
    slopes: tl.tensor,
    sequence: Sequence,
    rows: Rows,
    keys: tl.tensor,
    UNIT: tl.constexpr,
    KEY_AXIS: tl.constexpr = 1,
    branches: "tl.tensor | None" = None,
) -> tl.tensor:
    """Return the scores times `UNIT`, with -inf where a mask or the ranges hide them. `scale` includes Q's and K's."""
    scores = qk * (scale * UNIT) if score.softcap is None else tanh(qk * scale) * (score.softcap * UNIT)
    if score.mod.apply is not None:  # under which `UNIT` is 1
        number, head, query, key = function_indices(sequence, rows, keys, KEY_AXIS)
        scores = tl.broadcast_to(score.mod.apply(score.mod.arguments, scores, number, head, query, key), qk.shape)
    if score.alibi_slopes is not None:
        distance = tl.expand_dims(rows.position, KEY_AXIS) - tl.expand_dims(keys, 1 - KEY_AXIS)
        if branches is not None:
            distance = along_branch(distance, branches, sequence, keys)
        scores = tl.fma(tl.abs(distance.to(tl.float32)), tl.expand_dims(slopes * -UNIT, KEY_AXIS), scores)
    if score.bias is not None:
        scores += _load_per_score(score.bias, sequence, rows, keys, KEY_AXIS).to(tl.float32) * UNIT
    if score.mask is not None:
        scores = tl.where(_load_per_score(score.mask, sequence, rows, keys, KEY_AXIS), scores, float("-inf"))
    if score.sparse.ranges is not None or score.sparse.states is not None:
        scores = hide(scores, score.sparse, sequence, rows, keys, KEY_AXIS)
    return scores


@triton.jit
def plain_scale(score: Score) -> tl.tensor:
    """Return the factor on q·k that small scores have."""
    return score.scale if score.softcap is None else score.scale * score.softcap


@triton.jit
def chain_rule(
    gradients: tl.tensor,
    qk: tl.tensor,
    score: Score,
    sequence: Sequence,
    rows: Rows,
    keys: tl.tensor,
    counted: "tl.tensor | None" = None,
    KEY_AXIS: tl.constexpr = 1,
) -> tl.tensor:
    """Turn the gradients of the scores into those of the scaled q·k. `counted` rows add to any captured tensors'."""
    if score.mod.apply is not None:
        given = qk * score.scale if score.softcap is None else tanh(qk * score.scale) * score.softcap
        number, head, query, key = function_indices(sequence, rows, keys, KEY_AXIS)
        gradients = score.mod.chain_rule(score.mod.arguments, given, number, head, query, key, gradients, counted)
    if score.softcap is not None:
        capped = tanh(qk * score.scale)  # which the compiler shares with `compute_scores`
        gradients *= tl.fma(-capped, capped, 1.0)
    return gradients


class Dropout(NamedTuple):
    """Which elements of P are kept: a function of the seed, sequence, head, query and key, whatever the tiles.

    Philox gives each row two random words, which key a short hash of each key's index. Philox for every element would
    cost several times the rest of attention.
    """

    seed: Value  # None for no dropout
    threshold: Value  # an element is kept if 31 random bits reach this
    rescale: Value  # multiplies those that are kept


def describe_dropout(call: Spec) -> Dropout:
    probability = call.score.dropout_p
    seed = call.score.dropout_seed if probability > 0 else None
    return Dropout(seed, round(probability * 2**31), 1 / (1 - probability) if probability < 1 else 0.0)


@triton.jit
def row_words(dropout: Dropout, sequence: Sequence, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    zero = tl.zeros(rows.query.shape, tl.uint32)
    first, second = zero, zero
    if dropout.seed is not None:
        number = zero + sequence.number.to(tl.uint32)
        first, second, _, _ = tl.philox(
            tl.load(dropout.seed), rows.query.to(tl.uint32), rows.head.to(tl.uint32), number, zero
        )
    return first, second


@triton.jit
def kept(
    dropout: Dropout, words: "tuple[tl.tensor, tl.tensor]", keys: tl.tensor, KEY_AXIS: tl.constexpr = 1
) -> tl.tensor:
    """Return a boolean for each score. The multipliers are MurmurHash3's (Austin Appleby, public domain)."""
    bits = (tl.expand_dims(keys.to(tl.uint32), 1 - KEY_AXIS) ^ tl.expand_dims(words[0], KEY_AXIS)) * 0xCC9E2D51
    bits = ((bits ^ (bits >> 16)) ^ tl.expand_dims(words[1], KEY_AXIS)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 1) >= dropout.threshold.to(tl.uint32)
