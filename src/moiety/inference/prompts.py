"""From a conversation to the tokens that the model reads."""

import re
from bisect import bisect_left
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moiety.hf.context import context_length
from moiety.inference.reasoning import Markers

_MARK = "\udc00"  # no valid text holds a lone surrogate


class Turn(NamedTuple):
    question: str
    answer: str
    reasoning: str = ""


class Prompts:
    """Applies the chat template. Without one, or if `raw`, each text stands alone and the model continues it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, system: str | None = None, raw: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.context = context_length(config)
        self.is_chat = bool(tokenizer.chat_template) and not raw
        if system is not None and not self.is_chat:
            reason = "raw text has none" if raw else "this model has none"
            raise ValueError(f"a system message needs a chat template, and {reason}")
        self.markers = Markers(tokenizer)
        self._opening = [] if system is None else [{"role": "system", "content": _valid(system)}]
        specials = self.markers.special.values()
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        self._room_for_reply = 0 if config.is_encoder_decoder else 1

    def encode(self, text: str, turns: list[Turn] | None = None) -> list[int]:
        """Raises ValueError if the text is empty, or if the result leaves no room to reply."""
        if not text.strip():
            raise ValueError("the prompt is empty")
        tokens = self._tokens(text, turns or [])
        if not tokens:
            raise ValueError("the prompt has no tokens that this model knows")
        if self.context is not None and len(tokens) + self._room_for_reply > self.context:
            raise ValueError(
                f"the prompt has {len(tokens):,} tokens, but the model's context holds {self.context:,}, reply included"
            )
        return tokens

    def turns_to_forget(self, text: str, turns: list[Turn], max_new_tokens: int) -> int:
        """How many of the oldest turns must go, for the text and a reply to fit."""
        if self.context is None or not turns:
            return 0
        if len(self._tokens(text, turns)) + min(max_new_tokens, self.context // 4) <= self.context:
            return 0
        # Forgetting voids the cache, so make room for many turns at once.
        half = self.context // 2
        return bisect_left(range(len(turns)), True, key=lambda first: len(self._tokens(text, turns[first:])) <= half)

    def _tokens(self, text: str, turns: list[Turn]) -> list[int]:
        if not self.is_chat:
            return self.tokenizer(_valid(text), verbose=False)["input_ids"]
        said = [message for turn in turns for message in _messages(turn)]
        # Text that spells a special token stays text, or a pasted document could end the turn and start another.
        messages = [
            {key: self._special.sub(f"{_MARK}\\g<0>{_MARK}", value) for key, value in message.items()}
            for message in (*self._opening, *said, {"role": "user", "content": _valid(text)})
        ]
        try:
            rendered = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refused the conversation: {error}") from error
        tokens = []
        for index, part in enumerate(rendered.split(_MARK)):
            options = {"add_special_tokens": False, "split_special_tokens": index % 2 == 1, "verbose": False}
            tokens += self.tokenizer(part, **options)["input_ids"]
        return tokens


def _messages(turn: Turn) -> list[dict[str, str]]:
    """A template that wants earlier reasoning looks for it under one of two names. Most leave it out."""
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning) if turn.reasoning else {}
    return [{"role": "user", "content": turn.question}, {"role": "assistant", "content": turn.answer, **reasoning}]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8 text") from None
    return text
