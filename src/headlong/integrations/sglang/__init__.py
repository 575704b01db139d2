"""Headlong as an attention back end of SGLang: `--attention-backend headlong`."""

from typing import Any

NAME = "headlong"


def register() -> None:
    """Make the name known. SGLang calls this in each of its processes, whichever back end is chosen."""
    try:
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.server_args import add_attention_backend_choices
    except ImportError:  # a version without these hooks, which must still start
        return
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)


def _create(runner: Any) -> Any:
    from headlong.integrations._engines import check_version

    check_version("sglang", "1.0")
    raise NotImplementedError("Headlong has no attention back end for SGLang yet")
