"""Fast, exact transformer attention for PyTorch."""

from headlong._backends.selection import use_backend
from headlong._ops.attention import attention, varlen_attention
from headlong._ops.explain import Explanation, explain
from headlong._ops.merge import merge_states

__version__ = "0.1.0"

__all__ = ["Explanation", "attention", "explain", "merge_states", "use_backend", "varlen_attention"]
