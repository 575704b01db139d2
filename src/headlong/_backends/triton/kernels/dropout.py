"""Which weights dropout keeps: a function of the seed, sequence, head, query and key, whatever the tiles.

Philox gives each row two random words, which key a short hash of each key's index. Philox for every weight would cost
several times the rest of attention.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value
from headlong._backends.triton.kernels.sequences import Sequence
from headlong._backends.triton.kernels.visibility import Rows
from headlong._core.spec import Spec


class Dropout(NamedTuple):
    seed: Value  # None for no dropout
    threshold: Value  # a weight is kept if 31 random bits reach this
    gain: Value  # for the weights that are kept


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
    """A boolean for each score. The multipliers are MurmurHash3's (Austin Appleby, public domain)."""
    bits = (tl.expand_dims(keys.to(tl.uint32), 1 - KEY_AXIS) ^ tl.expand_dims(words[0], KEY_AXIS)) * 0xCC9E2D51
    bits = ((bits ^ (bits >> 16)) ^ tl.expand_dims(words[1], KEY_AXIS)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 1) >= dropout.threshold.to(tl.uint32)
