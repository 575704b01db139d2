"""Streams a model's answer, and notes which back end ran and how fast."""

import time
from typing import Any

import torch
import transformers
from torch import Tensor

import headlong
from headlong._cli.common import CommandError, first_line
from headlong._cli.models import Model
from headlong.integrations.transformers import register
from headlong.integrations.transformers._layer import translate


class _Watcher(transformers.TextStreamer):
    """Prints the tokens, and notes when they came and which back ends the layers' calls went to."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._model = model
        self.backends: dict[str, None] = {}
        self.times: list[float] = []  # of the prompt, then of each token

    def attend(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        call = translate(*arguments, **keywords)
        if len(self.times) <= 2:  # later steps differ from the second only in length, which picks no back end
            self.backends[headlong.explain(call.function, *call.tensors, **call.options).backend] = None
        return call.run()

    def put(self, value: Tensor) -> None:
        if self.times and not self.backends:
            raise self._model.irreplaceable()
        self.times.append(time.perf_counter())
        super().put(value)


def stream(model: Model, prompt: str, max_new_tokens: int) -> str:
    """Print the greedy answer as it comes, and return a line about the run."""
    network, watcher = model.network, _Watcher(model)
    # A new configuration, because a model's own may ask for sampling, beams or penalties.
    stops = network.generation_config.eos_token_id
    stops = [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop is not None]
    stops += [model.tokenizer.eos_token_id] if model.tokenizer.eos_token_id is not None else []
    network.generation_config = transformers.GenerationConfig(eos_token_id=stops or None, do_sample=False)

    transformers.AttentionInterface.register("headlong", watcher.attend)
    try:
        tokens = _encode(model, prompt).to(network.device)
        limit = min(max_new_tokens, _room(model, tokens.shape[1]) or max_new_tokens)
        text = network.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, streamer=watcher)
    except (CommandError, BrokenPipeError):
        raise
    except Exception as error:  # a chat template's, a model's own code's, or a lack of memory
        raise CommandError(f"cannot run {model.name!r}: {first_line(error)}") from error
    finally:
        register()

    start, first, *rest = watcher.times
    place = torch.cuda.get_device_name(network.device) if network.device.type == "cuda" else "the CPU"
    parts = [
        f"Back end: {' and '.join(watcher.backends)}, on {place}, in {str(network.dtype).removeprefix('torch.')}.",
        f"Prompt: {tokens.shape[1]} tokens in {first - start:.2f} s.",
        f"Answer: {len(rest) + 1} tokens at {len(rest) / (rest[-1] - first):.1f} tokens/s."
        if rest
        else "Answer: 1 token.",
    ]
    if int(text[0, -1]) not in stops:
        parts.append(f"Cut short by {'--max-new-tokens' if limit == max_new_tokens else 'the length of its context'}.")
    return " ".join(parts)


def _encode(model: Model, prompt: str) -> Tensor:
    tokenizer = model.tokenizer
    if tokenizer.chat_template is None:
        encoded = tokenizer(prompt, return_tensors="pt")
    else:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens: Tensor = encoded["input_ids"]
    if not tokens.numel():
        raise ValueError("its tokenizer makes no tokens of the prompt")
    if int(tokens.max()) >= (known := model.network.get_input_embeddings().weight.shape[0]):
        raise ValueError(f"its tokenizer gives token {int(tokens.max())}, but its weights know only {known} tokens")
    return tokens


def _room(model: Model, prompt_tokens: int) -> int | None:
    """How many tokens fit after the prompt, if the model has a limit."""
    context: int | None = getattr(model.network.config.get_text_config(), "max_position_embeddings", None)
    if context is None or context < 1:
        return None
    if prompt_tokens >= context:
        raise CommandError(
            f"the prompt is too long: it has {prompt_tokens} tokens, and {model.name!r} holds {context} with its answer"
        )
    return context - prompt_tokens
