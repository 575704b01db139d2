"""Loads a language model for `headlong generate`, and says in one line why it could not."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from huggingface_hub import errors, try_to_load_from_cache
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars

from headlong._cli import checkpoint
from headlong._cli.common import CommandError, default_device, first_line
from headlong.integrations.transformers import register


class Model(NamedTuple):
    name: str
    network: Any
    tokenizer: Any

    def irreplaceable(self) -> CommandError:
        return _irreplaceable(self.name)

    def stops(self) -> set[int]:
        """Return the tokens that end an answer."""
        stops = self.network.generation_config.eos_token_id
        return {*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id} - {None}

    def context(self) -> int | None:
        """Return the most tokens in a prompt and its answer, if the model has a limit."""
        context: int | None = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        return context if context is not None and context > 0 else None


def load_config(name: str) -> Any:
    if not os.path.isdir(name) and (os.path.exists(name) or name.startswith((".", "/", "~")) or not name):
        raise CommandError(f"cannot load {name!r}: there is no such folder")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise CommandError(f"cannot load {name!r}: the folder has no config.json")
    _silence_libraries()
    try:
        if (folder := _folder(name)) is not None:
            checkpoint.check_text_file(folder / "config.json")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise CommandError(f"cannot load {name!r}: {_reason(error)}") from error


def load(name: str) -> Model:
    config = load_config(name)
    register()
    # For weights in a .bin file, transformers would ask a service on the Hub to open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    device, dtype = default_device()
    try:
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"it is a {config.model_type} model, and not a decoder-only language model")
        if local := os.path.isdir(name):
            checkpoint.check_folder(Path(name), config)
        tokenizer = _load_tokenizer(name)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            attn_implementation="headlong",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
        network, loading = loaded
        if not local and (folder := _folder(name)) is not None:  # its files have arrived
            checkpoint.check_folder(folder, config)
        checkpoint.check_loaded(network, loading)
        return Model(name, network.to(device), tokenizer)
    except Exception as error:  # each file format's reader has errors of its own
        if isinstance(error, ValueError) and "lets Headlong replace" in str(error):  # without advice for programs
            raise _irreplaceable(name) from error
        raise CommandError(f"cannot load {name!r}: {_reason(error)}") from error


@contextlib.contextmanager
def intercepted(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, layers call `wrapper(attend, ...)` in place of Headlong's `attend(...)`."""
    attend = transformers.AttentionInterface()["headlong"]
    transformers.AttentionInterface.register("headlong", functools.partial(wrapper, attend))
    try:
        yield
    finally:
        transformers.AttentionInterface.register("headlong", attend)


def _folder(name: str) -> Path | None:
    """Return where the model's files are, unless it is on the Hub and none has been fetched."""
    if os.path.isdir(name):
        return Path(name)
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(
            f"its tokenizer files are missing or cannot be read: {' '.join(str(error).split())}"
        ) from error
    checkpoint.check_tokenizer(_folder(name) or Path(name), tokenizer)
    return tokenizer


def _irreplaceable(name: str) -> CommandError:
    return CommandError(f"cannot run {name!r}: it has no attention that transformers lets Headlong replace")


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, errors.GatedRepoError):
            return "the model is gated; accept its terms on the Hugging Face Hub, then run `hf auth login`"
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "it is neither a folder nor a model that the Hugging Face Hub offers you"
        if isinstance(cause, errors.LocalEntryNotFoundError):
            if isinstance(cause.__cause__, errors.HfHubHTTPError):
                status = cause.__cause__.response.status_code
                return f"it is not a folder or in the cache, and the Hugging Face Hub refused it (HTTP {status})"
            return "it is not a folder or in the cache, and the Hugging Face Hub cannot be reached"
        cause = cause.__cause__
    if isinstance(error, KeyError):  # an activation or a kind of RoPE, say
        return f"it names or lacks {error}, which transformers does not expect"
    return first_line(error)


def _silence_libraries() -> None:
    """Only the progress of downloads is shown."""
    shown = not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if shown:
        enable_progress_bars()
