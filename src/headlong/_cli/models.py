"""Loads a language model for `headlong generate`, and says in one line why it could not."""

import logging
import os
from typing import Any, NamedTuple

import transformers
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars

from headlong._cli.common import CommandError, default_device, first_line
from headlong._engine import unsupported
from headlong.integrations.transformers import register


class Model(NamedTuple):
    name: str
    network: Any
    tokenizer: Any

    def irreplaceable(self) -> CommandError:
        return _irreplaceable(self.name)

    def stops(self) -> set[int]:
        """The tokens that end an answer."""
        stops = self.network.generation_config.eos_token_id
        return {*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id} - {None}

    def context(self) -> int | None:
        """The most tokens in a prompt and its answer, if the model has a limit."""
        context: int | None = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        return context if context is not None and context > 0 else None

    def encode(self, prompt: str) -> list[int]:
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer(prompt)["input_ids"])
        messages = [{"role": "user", "content": prompt}]
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def load_config(name: str) -> Any:
    if not os.path.isdir(name) and (os.path.exists(name) or name.startswith((".", "/", "~")) or not name):
        raise CommandError(f"cannot load {name!r}: there is no such folder")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise CommandError(f"cannot load {name!r}: the folder has no config.json")
    _silence_libraries()
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise CommandError(f"cannot load {name!r}: {_reason(error)}") from error


def load(name: str) -> Model:
    config = load_config(name)
    register()
    device, dtype = default_device()
    try:
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"it is a {config.model_type} model, and not a decoder-only language model")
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
        _check_weights(network, loading)
        return Model(name, network.to(device), tokenizer)
    except Exception as error:  # each file format's reader has errors of its own
        if isinstance(error, KeyError) and error.args == ("headlong",):  # it picks from a fixed table of classes
            raise _irreplaceable(name) from error
        raise CommandError(f"cannot load {name!r}: {_reason(error)}") from error


def _load_tokenizer(name: str) -> Any:
    """Without its files, some tokenizers raise, and others come out with no words."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(
            f"its tokenizer files are missing or cannot be read: {' '.join(str(error).split())}"
        ) from error
    if not set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def _check_weights(network: Any, loading: dict[str, Any]) -> None:
    """transformers only warns of these. It draws missing weights at random, and drops those that it cannot place."""
    quantisation = getattr(network.config, "quantization_config", None)
    if quantisation is not None and getattr(network, "hf_quantizer", None) is None:
        raise ValueError("its weights are quantised in a way that transformers does not know")
    if unfit := sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}):
        raise ValueError(f"{len(unfit)} of its weights are missing or have the wrong shape, such as {unfit[0]}")
    # Other architectures' checkpoints often carry layers that generation does not use.
    spare = sorted(key for key in loading["unexpected_keys"] if key.startswith("model.layers."))
    if spare and unsupported(network) is None:
        raise ValueError(f"config.json has no place for {len(spare)} of its weights, such as {spare[0]}")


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
