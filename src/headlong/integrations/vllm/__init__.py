"""vLLM's attention back end `HEADLONG`. vLLM finds it by its entry point, and imports the rest only if it is chosen."""

import logging
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Name the back end. Every vLLM process calls this, whatever its version, so it never raises."""
    try:
        _member()
    except Exception as error:
        logging.getLogger(__name__).info("this vLLM cannot take Headlong's attention back end: %s", error)


def _member() -> Any:
    """Return the back end's member of vLLM's enumeration, which is added if need be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "HEADLONG" not in AttentionBackendEnum.__members__:
        register_backend("HEADLONG", f"{__name__}._backend.for_this_model")
        # A process that vLLM spawns unpickles the configuration before it loads any plug-in.
        AttentionBackendEnum["HEADLONG"].__reduce_ex__ = lambda protocol: (_member, ())
    return AttentionBackendEnum["HEADLONG"]
