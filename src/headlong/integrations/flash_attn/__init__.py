"""FlashAttention-2's interface, served by Headlong. `docs/migration.md` lists the differences."""

import sys as _sys

from headlong.integrations._flash import aliases as _aliases
from headlong.integrations.flash_attn import bert_padding, flash_attn_interface, layers
from headlong.integrations.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "layers",
]
__version__ = "2.8.3"  # the release whose interface this is


def install() -> None:
    """Make `import flash_attn` give this package in this process, whether or not the real one is on the path.

    Call it before importing the code that looks for `flash_attn`. Calling it again does nothing.

    Raises:
        RuntimeError: If the real package is already imported.
    """
    modules = _sys.modules[__name__], bert_padding, flash_attn_interface, layers, layers.rotary
    by_name = {module.__name__.removeprefix("headlong.integrations."): module for module in modules}
    _aliases.install("flash-attn", __version__, by_name)
