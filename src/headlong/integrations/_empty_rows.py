"""The LSE of a query that sees no key is `-inf` in Headlong, and `+inf` in FlashAttention-2 and so in PyTorch.

The backward pass and `merge_states` take either, so nothing converts it back.
"""

import math

from torch import Tensor


def to_positive(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)
