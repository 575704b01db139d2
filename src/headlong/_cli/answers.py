"""Prints answers in the order of their prompts, whatever the order of their tokens, and reports on them."""

import time
from collections import Counter
from dataclasses import dataclass, field

from headlong._cli.common import complain
from headlong._cli.models import Model
from headlong._cli.prompts import Prompt
from headlong._engine import NO_TOKEN, Request


@dataclass
class Answer:
    prompt: Prompt
    request: Request
    limit: str  # what set the request's `max_new_tokens`
    tokens: list[int] = field(default_factory=list)
    ended: bool = False
    failure: str | None = None


class Answers:
    """The first answer that has not ended streams, and later ones wait their turn."""

    def __init__(self, model: Model, answers: list[Answer], numbered: bool) -> None:
        self._tokenizer, self._numbered, self._answers = model.tokenizer, numbered, answers
        self.requests, self.stops = [answer.request for answer in answers], model.stops()
        self._turn = 0
        self._shown: int | None = None  # the characters printed of the answer whose turn it is, once it has begun
        self._start = self._first = self._last = 0.0

    def start_clock(self) -> None:
        self._start = time.perf_counter()

    def add(self, index: int, token: int) -> None:
        answer = self._answers[index]
        if answer.ended:  # transformers may take a step more before it sees the end
            return
        self._last = time.perf_counter()
        self._first = self._first or self._last
        if token == NO_TOKEN:
            answer.failure = f"the model's logits for {answer.prompt.name} are not finite; its weights may be damaged"
        else:
            answer.tokens.append(token)
        answer.ended = token == NO_TOKEN or token in self.stops or len(answer.tokens) == answer.request.max_new_tokens
        # Showing decodes the whole answer, so a long one is shown less often.
        if index == self._turn and (answer.ended or len(answer.tokens) % (1 + len(answer.tokens) // 512) == 0):
            while self._turn < len(self._answers) and self._show(self._answers[self._turn]):
                self._turn += 1

    def flush(self) -> None:
        """Print what there is of the answers that an error or an interruption has left waiting."""
        for answer in self._answers[self._turn :]:
            answer.ended = True
            self._show(answer)

    def _show(self, answer: Answer) -> bool:
        """Print its new text, and return whether that was the last."""
        if answer.tokens:
            if self._shown is None and self._numbered:
                print(f"--- {answer.prompt.number} ---")
            text = self._tokenizer.decode(answer.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            text = text + "\n" if answer.ended else text.rstrip("\ufffd")  # the rest of a character may yet come
            print(text[self._shown :], end="", flush=True)
            self._shown = max(self._shown or 0, len(text))
        if answer.failure:
            complain(answer.failure)
        if answer.ended:
            self._shown = None
        return answer.ended

    def succeeded(self) -> int:
        return sum(not answer.failure for answer in self._answers)

    def report(self) -> str:
        read = sum(len(request.prompt) for request in self.requests)
        written = sum(len(answer.tokens) for answer in self._answers)
        cut = Counter(one.limit for one in self._answers if not one.failure and one.tokens[-1] not in self.stops)
        if len(self._answers) > 1:
            seconds = self._last - self._start
            return " ".join([
                f"Prompts: {len(self._answers)}, with {read} tokens.",
                f"Answers: {written} tokens in {seconds:.2f} s, at {written / seconds:.1f} tokens/s.",
                *(f"{count} cut short by {limit}." for limit, count in cut.items()),
            ])  # fmt: skip
        rate = f"s at {(written - 1) / (self._last - self._first):.1f} tokens/s" if written > 1 else ""
        return " ".join([
            f"Prompt: {read} tokens in {self._first - self._start:.2f} s.",
            f"Answer: {written} token{rate}.",
            *(f"Cut short by {limit}." for limit in cut),
        ])  # fmt: skip
