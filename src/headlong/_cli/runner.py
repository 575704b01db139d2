"""One run of `headlong generate`: fits the prompts to the model, and gives them to the engine.

A model that the engine lacks goes through transformers' `generate`, one prompt at a time.
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import headlong
from headlong._cli.answers import Answer, Answers
from headlong._cli.common import CommandError, complain, first_line
from headlong._cli.encoding import PromptEncoder
from headlong._cli.models import Model, intercepted
from headlong._cli.prompts import Prompt
from headlong._cli.streams import OutputError
from headlong._engine import NO_TOKEN, PAGE_SIZE, Batch, Decoder, Request, Sampler, generate, unsupported


def run(
    model: Model, prompts: Sequence[Prompt], options: argparse.Namespace, kv_dtype: torch.dtype | None, numbered: bool
) -> int:
    """Print the answers and a report, and return how many prompts were answered."""
    lacked = unsupported(model.network)
    if lacked and (kv_dtype or options.cache_tokens):
        flag = "--kv-dtype" if kv_dtype else "--cache-tokens"
        raise CommandError(f"{flag} needs Headlong's engine, which cannot run {model.name!r}: it has {lacked}")
    planned = _plan(model, prompts, options)
    if not planned:
        return 0

    answers, sampler = Answers(model, planned, numbered), Sampler(options.temperature, options.top_p)
    try:
        if lacked:
            backends = _run_transformers(model, answers, sampler)
        else:
            backends = _run_engine(model, answers, sampler, options, kv_dtype)
    except CommandError:
        raise
    except Exception as error:  # a lack of memory, or an error in a model's own code
        reason = first_line(error)
        if not lacked and (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in reason):
            reason = "out of memory; lower --batch-size, --max-new-tokens or --cache-tokens"
        raise CommandError(f"cannot run {model.name!r}: {reason}") from error
    finally:
        with contextlib.suppress(OutputError):  # only an error leaves answers waiting, and that is the one to report
            answers.flush()

    if answers.succeeded():
        device, dtype = model.network.device, str(model.network.dtype).removeprefix("torch.")
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        route = f" Run by transformers, since the engine lacks {lacked}." if lacked else ""
        names = " and ".join(sorted(backends))
        print(f"Back end: {names}, on {place}, in {dtype}.{route} {answers.report()}", file=sys.stderr)
    return answers.succeeded()


def _plan(model: Model, prompts: Sequence[Prompt], options: argparse.Namespace) -> list[Answer]:
    """Return an empty answer for each prompt that fits. The others get a line that says why not."""
    known = model.network.get_input_embeddings().weight.shape[0]
    room, limit, holder = model.context() or sys.maxsize, "the length of its context", repr(model.name)
    if options.cache_tokens and options.cache_tokens < room:
        room, limit, holder = options.cache_tokens, "--cache-tokens", "the cache"
    try:
        encode = PromptEncoder(model.tokenizer, model.stops())
    except Exception as error:  # a chat template may raise anything
        raise CommandError(f"cannot use the chat template of {model.name!r}: {first_line(error)}") from error
    answers, repeats = [], Counter[str]()
    for prompt in prompts:
        try:
            tokens = encode(prompt.text)
        except Exception as error:  # a chat template may raise anything
            complain(f"{model.name!r} cannot encode {prompt.name}: {first_line(error)}")
            continue
        if not tokens:
            complain(f"{model.name!r} makes no tokens of {prompt.name}")
        elif max(tokens) >= known:
            complain(f"{prompt.name} has token {max(tokens)}, but the weights of {model.name!r} know only {known}")
        elif len(tokens) >= room:
            complain(
                f"{prompt.name} is too long: it has {len(tokens)} tokens, and {holder} holds {room} with its answer"
            )
        else:
            budget = min(options.max_new_tokens, room - len(tokens))
            request = Request(tokens, budget, options.seed + repeats[prompt.text])  # a repeat gets another sample
            answers.append(Answer(prompt, request, "--max-new-tokens" if budget == options.max_new_tokens else limit))
            repeats[prompt.text] += 1
    return answers


def _run_engine(
    model: Model, answers: Answers, sampler: Sampler, options: argparse.Namespace, kv_dtype: torch.dtype | None
) -> set[str]:
    """Return the back ends that served."""
    lengths = sorted((len(one.prompt) + one.max_new_tokens for one in answers.requests), reverse=True)
    lengths = lengths[: options.batch_size]
    pages = sum(-(-length // PAGE_SIZE) for length in lengths)
    if options.cache_tokens:
        pages = min(pages, -(-options.cache_tokens // PAGE_SIZE))
    decoder = Decoder(model.network)
    batch = Batch(decoder, sampler, rows=len(lengths), max_length=lengths[0], pages=pages, kv_dtype=kv_dtype)
    answers.start_clock()
    for token in generate(batch, answers.requests, answers.stops):
        answers.add(token.request, token.value)
    return decoder.backends


class _GenerationHooks(transformers.StoppingCriteria):
    """Stands in for one prompt's attention and its choice of tokens, and passes the tokens on."""

    def __init__(self, model: Model, answers: Answers, index: int, sampler: Sampler) -> None:
        self._model, self._answers, self._index, self._sampler = model, answers, index, sampler
        self._seed = torch.tensor([answers.requests[index].stream], device=model.network.device)
        self._steps, self._failed = 0, False
        self.backends: set[str] = set()

    def attend(self, attend: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self._steps >= 2:  # these differ from the second only in length, which picks no back end
            return attend(*arguments, **keywords)
        with headlong.record() as calls:
            result = attend(*arguments, **keywords)
        self.backends.update(call.backend for call in calls)
        return result

    def choose(self, text: Tensor, logits: Tensor) -> Tensor:
        """Return scores whose greedy choice is the sampler's."""
        if not self.backends:
            raise self._model.irreplaceable()
        token = int(self._sampler(logits, self._seed, torch.full_like(self._seed, text.shape[1])))
        self._steps, self._failed = self._steps + 1, token == NO_TOKEN
        self._answers.add(self._index, token)
        scores = torch.zeros_like(logits)
        scores[0, token] = 1
        return scores

    def __call__(self, text: Tensor, scores: Any, **keywords: Any) -> Any:
        return torch.tensor([self._failed], device=text.device)


def _run_transformers(model: Model, answers: Answers, sampler: Sampler) -> set[str]:
    """Return the back ends that served."""
    network, backends = model.network, set[str]()
    # A new configuration, because a model's own may ask for sampling, beams or penalties.
    network.generation_config = transformers.GenerationConfig(eos_token_id=sorted(answers.stops) or None)
    answers.start_clock()
    for index, request in enumerate(answers.requests):
        hooks = _GenerationHooks(model, answers, index, sampler)
        tokens = torch.tensor([request.prompt], device=network.device)
        with intercepted(hooks.attend):
            network.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=request.max_new_tokens,
                do_sample=False,
                logits_processor=[hooks.choose],
                stopping_criteria=[hooks],
            )
        backends |= hooks.backends
    return backends
