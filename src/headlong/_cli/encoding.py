"""Turns a prompt into tokens. Special tokens come from the chat template, and never from the prompt's text."""

import copy
import re
import uuid
from functools import cached_property
from typing import Any

import tokenizers
import transformers


class PromptEncoder:
    """Raises `ValueError`, or whatever a broken chat template does."""

    def __init__(self, tokenizer: Any, stops: set[int]) -> None:
        self._tokenizer = tokenizer
        self._fast = isinstance(tokenizer, transformers.PreTrainedTokenizerFast)
        self._nonce = uuid.uuid4().hex  # text that no prompt has
        if self._nonce not in self._render(self._nonce):
            raise ValueError("it leaves out the prompt")

        # Some tokenizers do not flag their turn markers as special, but the template names them. Other added tokens,
        # such as runs of spaces, are ordinary text.
        ids, template = stops | set(tokenizer.all_special_ids), str(tokenizer.chat_template or "")
        self._special: dict[int, Any] = {
            number: token
            for number, token in (tokenizer.added_tokens_decoder if self._fast else {}).items()
            if token.content.strip()
            and (token.special or number in ids or (token.content[0] in "<[" and token.content in template))
        }
        self._ids = set(self._special if self._fast else tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        longest_first = sorted((token.content for token in self._special.values()), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, prompt: str) -> list[int]:
        if self._pattern.search(prompt):
            return self._encode_as_text(prompt)
        # A special token may appear only once the text is normalised.
        if found := self._ids.intersection(self._tokenizer(prompt, add_special_tokens=False)["input_ids"]):
            if self._fast:
                return self._encode_as_text(prompt)
            name = self._tokenizer.convert_ids_to_tokens(min(found))
            raise ValueError(f"its tokenizer cannot keep the special token {name!r} as text")
        if self._tokenizer.chat_template is None:
            return list(self._tokenizer(prompt)["input_ids"])
        return list(self._tokenizer(self._render(prompt), add_special_tokens=False)["input_ids"])

    def _render(self, prompt: str) -> str:
        if self._tokenizer.chat_template is None:
            return prompt
        messages = [{"role": "user", "content": prompt}]
        return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def _encode_as_text(self, prompt: str) -> list[int]:
        """Encode the whole text at once, since a part on its own may gain a space or merge differently."""
        backend, aliases, originals = self._aliased
        text, templated = prompt, self._tokenizer.chat_template is not None
        if templated:
            # The prompt's special tokens are hidden behind placeholders while the template's get their aliases.
            typed = {content: f"({self._nonce}:{n})" for n, content in enumerate(set(self._pattern.findall(prompt)))}
            text = self._render(self._pattern.sub(lambda match: typed[match[0]], prompt))
            text = self._pattern.sub(lambda match: aliases[match[0]], text)
            for content, placeholder in typed.items():
                text = text.replace(placeholder, content)

        encoding, tokens = backend.encode(text, add_special_tokens=not templated), []
        for token, added, (start, end) in zip(
            encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True
        ):
            # A special token may also be a word of the vocabulary, as in a Unigram model.
            letters = self._special[token].content if token in self._special and not added else None
            if letters and (token in self._ids or letters == text[start:end]):  # else it stands for an unknown letter
                tokens += [part.id for letter in letters for part in backend.model.tokenize(letter)]
            else:
                tokens.append(originals.get(token, token))
        return tokens

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the special tokens by aliases alone, each one's alias, and each alias's true id."""
        backend = copy.deepcopy(self._tokenizer.backend_tokenizer)
        aliases = {token.content: f"<{self._nonce}:{number}>" for number, token in self._special.items()}
        special, renamed = [], []
        for token in self._special.values():
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            special.append(tokenizers.AddedToken(token.content, special=True, **flags))
            renamed.append(tokenizers.AddedToken(aliases[token.content], special=False, **flags))
        backend.add_special_tokens(special)
        backend.add_tokens(renamed)
        backend.encode_special_tokens = True  # which means as text
        originals = {backend.token_to_id(aliases[token.content]): number for number, token in self._special.items()}
        return backend, aliases, originals
