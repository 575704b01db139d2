"""Finds the damage to a model's files that transformers would pass over. Each check raises `ValueError`."""

import copy
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from headlong._cli.common import MIB
from headlong._engine import unsupported

MAX_FILE_BYTES = 128 * MIB  # the largest tokenizers have about a quarter of this
MAX_LAYERS = 1024

# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TEXT_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", *_WEIGHTS[1::2]),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)
_IN_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<number>\d+)\.(?P<module>.+)\.(?P<name>\w+)")


def check_text_file(path: Path) -> None:
    """transformers takes a file that it cannot read for one that is absent, and goes on with its defaults."""
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise ValueError(f"its {path.name} is a broken link, or not an ordinary file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"its {path.name} is larger than the limit of {MAX_FILE_BYTES // MIB} MiB")
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text) if path.suffix == ".json" else {}
    except (ValueError, RecursionError) as error:
        kind = "JSON" if path.suffix == ".json" else "UTF-8"
        raise ValueError(f"its {path.name} is not valid {kind}: {error}") from error
    if not text.strip():
        raise ValueError(f"its {path.name} is empty")
    if not isinstance(content, dict):
        raise ValueError(f"its {path.name} is not a JSON object")
    if path.name == "config.json":
        for section in (content, content.get("text_config")):
            for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
                if isinstance(section, dict) and isinstance(section.get(key), int) and section[key] > MAX_LAYERS:
                    raise ValueError(f"its config.json has {section[key]} layers, and the limit is {MAX_LAYERS}")


def check_folder(folder: Path, config: Any) -> None:
    """Check all that can be told without loading the weights."""
    for name in _TEXT_FILES:
        check_text_file(folder / name)
    if (folder / "adapter_config.json").exists() and importlib.util.find_spec("peft") is None:
        raise ValueError("it has an adapter, which needs the package peft")
    if not _is_quantised(config) and (stored := _stored_tensors(folder, config)):
        _check_stored_tensors(stored, config)


def _is_quantised(config: Any) -> bool:
    return any(getattr(part, "quantization_config", None) is not None for part in (config, config.get_text_config()))


def _stored_tensors(folder: Path, config: Any) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, on the meta device."""
    names = [explicit] if (explicit := getattr(config, "transformers_weights", None)) else _WEIGHTS
    files = [folder / name for name in names if (folder / name).is_file()][:1]
    if files and files[0].suffix == ".json":
        files = [folder / shard for shard in sorted(set(json.loads(files[0].read_bytes())["weight_map"].values()))]
    stored: dict[str, Tensor] = {}
    for file in files:
        if not file.is_file():
            raise ValueError(f"its weights file {file.name} is missing")
        stored |= load_state_dict(str(file), map_location="meta")
    return stored


def _check_stored_tensors(stored: dict[str, Tensor], config: Any) -> None:
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="headlong", trust_remote_code=False
        )
    weights = {_relative(network, key): value for key, value in network.named_parameters() if value.is_floating_point()}

    # transformers would cast these as they are, with no scales. Buffers, such as masks, may well be integers.
    for key, tensor in stored.items():
        is_weight = key.endswith(".weight") or _relative(network, key) in weights
        if is_weight and not (tensor.is_floating_point() and tensor.element_size() > 1):
            dtype = str(tensor.dtype).removeprefix("torch.")
            raise ValueError(f"{key} is stored in {dtype}, but config.json has no quantization_config")

    # `check_loaded` names a missing weight, but only after transformers has found the memory to draw it at random.
    wanted, held = (sum(tensor.numel() for tensor in tensors.values()) for tensors in (weights, stored))
    if wanted > 2 * held:
        raise ValueError(f"most of its weights are missing: config.json describes {wanted:,}, and there are {held:,}")


def check_loaded(network: Any, loading: dict[str, Any]) -> None:
    """transformers only warns of these. It draws missing weights at random, and drops those that it cannot place."""
    if _is_quantised(network.config) and getattr(network, "hf_quantizer", None) is None:
        raise ValueError("its weights are quantised in a way that transformers does not know")
    if unfit := sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}):
        raise ValueError(f"{len(unfit)} of its weights are missing or have the wrong shape, such as {unfit[0]}")
    if spare := _spare_weights(network, loading["unexpected_keys"]):
        raise ValueError(f"config.json has no place for {len(spare)} of its weights, such as {spare[0]}")
    stops = network.generation_config.eos_token_id
    if stops is not None and not all(type(stop) is int for stop in (stops if isinstance(stops, list) else [stops])):
        raise ValueError(f"its eos_token_id is {stops!r}, and not a token's number or a list of them")


def _spare_weights(network: Any, unexpected: list[str]) -> list[str]:
    """List the unexpected weights in the decoder's layers. Checkpoints also carry parts that generation skips."""
    if unsupported(network) is None:
        return sorted(key for key in unexpected if key.startswith("model.layers."))

    # Layers for multi-token prediction are numbered on from the decoder's.
    settings = network.config.get_text_config().to_dict()
    has_draft_layers = any(value for name, value in settings.items() if "nextn" in name or "mtp" in name)
    known = [match for key in network.state_dict() if (match := _IN_LAYER.fullmatch(_relative(network, key)))]
    stacks, layers = {match["stack"] for match in known}, {match.group("stack", "number") for match in known}
    modules = {match.group("stack", "number", "module") for match in known if match["name"] == "weight"}

    def is_spare(key: str) -> bool:
        if (match := _IN_LAYER.fullmatch(_relative(network, key))) is None:
            return False
        if match.group("stack", "number") not in layers:
            return match["stack"] in stacks and not has_draft_layers
        # A bias or a scale, say. A method of quantisation may leave some of its own unused.
        return match.group("stack", "number", "module") in modules and not _is_quantised(network.config)

    return sorted(filter(is_spare, unexpected))


def _relative(network: Any, key: str) -> str:
    """A checkpoint may name its weights from the base model."""
    return key.removeprefix(f"{network.base_model_prefix}.")


def check_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Without its files, some tokenizers come out with no words. With half of merges.txt, they split words wrongly."""
    words = set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(tokenizer.all_special_tokens)
    if not words:
        raise ValueError("its tokenizer files are missing")
    if (folder / "merges.txt").exists() and not (folder / "tokenizer.json").exists() and "Ġ" in words:
        # In byte-level BPE, each word of several bytes comes from a merge, but for a few that pad the vocabulary.
        merged = {line.replace(" ", "") for line in (folder / "merges.txt").read_text(encoding="utf-8").splitlines()}
        if (unmerged := sum(len(word) > 1 for word in words - merged)) > len(words) // 100:
            raise ValueError(f"its merges.txt is cut short: it lacks {unmerged} of the words in vocab.json")
