"""Headlong as an attention back end of SGLang: `--attention-backend headlong`."""

from contextlib import suppress
from typing import Any

__all__ = ["register"]

_NAME = "headlong"


def register() -> None:
    """Make the name known. SGLang calls this in each of its processes, whichever back end is chosen."""
    with suppress(Exception):  # a version with other hooks must still start
        from sglang.srt import server_args
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        register_attention_backend(_NAME)(_create)
        server_args.add_attention_backend_choices([_NAME])
        server_args.add_deterministic_attention_backend_choices([_NAME])


def _create(runner: Any) -> Any:
    from headlong.integrations._engines import check_version

    check_version("sglang", "1.0")  # before the imports that another version may lack
    from sglang.srt.configs.model_config import is_deepseek_dsa

    if is_deepseek_dsa(runner.model_config.hf_config):
        from headlong.integrations.sglang._sparse import SparseBackend

        return SparseBackend(runner)
    if runner.use_mla_backend:
        from headlong.integrations.sglang._mla import MLABackend

        return MLABackend(runner)
    from headlong.integrations.sglang._backend import HeadlongBackend

    return HeadlongBackend(runner)
