"""FlashAttention-2's interface, served by Headlong. `docs/migration.md` lists the differences."""

from headlong.integrations._flash import aliases as _aliases
from headlong.integrations.flash_attn import _distributed, _extension, bert_padding, flash_attn_interface, layers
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
    """Make `import flash_attn` give these functions in this process, whether or not the real package is on the path.

    If it is, the submodules that Headlong lacks come from it. Call this before importing the code that looks for
    `flash_attn`. Calling it again does nothing.

    Raises:
        RuntimeError: If the real package is already imported.
    """
    modules = {
        "flash_attn.bert_padding": bert_padding,
        "flash_attn.flash_attn_interface": flash_attn_interface,
        "flash_attn.layers.rotary": layers.rotary,
        "flash_attn.ops.triton.rotary": layers.rotary,  # for `apply_rotary`
        "flash_attn.utils.distributed": _distributed,
        "flash_attn_2_cuda": _extension,
    }
    members = {name: globals()[name] for name in (*flash_attn_interface.__all__, "__version__", "__file__")}
    packages: dict[str, dict[str, object]] = {"flash_attn": members}
    packages |= {f"flash_attn.{name}": {} for name in ("layers", "ops", "ops.triton", "utils")}
    _aliases.install("flash-attn", __version__, modules, packages)
