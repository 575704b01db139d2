"""Runs a model that the engine lacks through transformers' `generate`, one prompt at a time."""

from typing import Any

import torch
import transformers
from torch import Tensor

import headlong
from headlong._cli.answers import Answers
from headlong._cli.models import Model
from headlong._engine import NO_TOKEN, Sampler
from headlong.integrations.transformers import register
from headlong.integrations.transformers._layer import translate


class _Watcher(transformers.StoppingCriteria):
    """Stands in for one prompt's attention and its choice of tokens, and passes the tokens on."""

    def __init__(self, model: Model, answers: Answers, index: int, sampler: Sampler) -> None:
        self._model, self._answers, self._index, self._sampler = model, answers, index, sampler
        self._seed = torch.tensor([answers.requests[index].stream], device=model.network.device)
        self._steps, self._failed = 0, False
        self.backends: set[str] = set()

    def attend(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        call = translate(*arguments, **keywords)
        if self._steps < 2:  # later steps differ from the second only in length, which picks no back end
            self.backends.add(headlong.explain(call.function, *call.tensors, **call.options).backend)
        return call.run()

    def choose(self, text: Tensor, logits: Tensor) -> Tensor:
        """Scores whose greedy choice is the sampler's."""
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


def run(model: Model, answers: Answers, sampler: Sampler) -> set[str]:
    """Returns the back ends that served."""
    network, backends = model.network, set[str]()
    # A new configuration, because a model's own may ask for sampling, beams or penalties.
    network.generation_config = transformers.GenerationConfig(eos_token_id=sorted(answers.stops) or None)
    answers.start_clock()
    try:
        for index, request in enumerate(answers.requests):
            watcher = _Watcher(model, answers, index, sampler)
            transformers.AttentionInterface.register("headlong", watcher.attend)
            tokens = torch.tensor([request.prompt], device=network.device)
            network.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=request.max_new_tokens,
                do_sample=False,
                logits_processor=[watcher.choose],
                stopping_criteria=[watcher],
            )
            backends |= watcher.backends
    finally:
        register()
    return backends
