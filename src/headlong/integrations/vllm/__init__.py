"""vLLM's attention back end `HEADLONG`. vLLM finds it by its entry point, and imports the rest only if it is chosen."""

import logging


def register() -> None:
    """Name the back end. Every vLLM process calls this, whatever its version, so it never raises."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if "HEADLONG" not in AttentionBackendEnum.__members__:
            register_backend("HEADLONG", f"{__name__}._backend.HeadlongBackend")
    except Exception as error:
        logging.getLogger(__name__).info("this vLLM cannot take Headlong's attention back end: %s", error)
