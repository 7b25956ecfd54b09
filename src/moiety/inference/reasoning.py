"""Keeps a model's reasoning apart from its answer, as the text streams.

transformers' response parser needs a `response_template`, which few checkpoints have, and it takes a marker in the
middle of an answer for the start of reasoning. Only the markers of such a template are used here.
"""

from collections.abc import Callable
from typing import Literal

from transformers import PreTrainedTokenizerBase

Write = Callable[[str], object]

# What opens a block of reasoning, and what closes it.
_BLOCKS = {
    "<think>": "</think>",  # Qwen3, DeepSeek, GLM, Kimi K2, MiniMax M2, Nemotron
    "◁think▷": "◁/think▷",  # Kimi VL
    "<mm:think>": "</mm:think>",  # MiniMax M3
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
}
# gpt-oss writes several messages, each with a header that names its channel. The one on `final` is the answer.
_CHANNEL, _MESSAGE, _END = "<|channel|>", "<|message|>", "<|end|>"


class Markers:
    """Those that a model may write around its reasoning."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        own = fields.get("reasoning_content") or fields.get("thinking") or {}
        ends = [end.strip() for end in (own.get("open"), own.get("close")) if isinstance(end, str) and end.strip()]
        declared = {ends[0]: ends[1]} if len(ends) == 2 and not ends[0].startswith(_CHANNEL) else {}
        self.blocks = _BLOCKS | declared
        self.special = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        template = str(tokenizer.chat_template)
        self.expects_reasoning = any(marker in template for marker in (*self.blocks.values(), _CHANNEL))


class Splitter:
    """Reasoning is a block at the very start of a reply, which the end of the prompt may have opened already.

    `prompt_end` is None for text that the model simply continues, all of which is the answer.
    """

    def __init__(self, markers: Markers, prompt_end: str | None, write_answer: Write, write_reasoning: Write) -> None:
        self._blocks, self._special = {} if prompt_end is None else markers.blocks, set(markers.special.values())
        self._write = {"answer": write_answer, "reasoning": write_reasoning}
        self._pieces: dict[str, list[str]] = {"answer": [], "reasoning": []}
        self._part: Literal["start", "header", "reasoning", "answer"] = "start" if self._blocks else "answer"
        self._held = self._closer = ""
        self._is_blank = False  # whether the part has begun with a marker, and has had only white space since
        prompt_end = (prompt_end or "").rstrip()
        for opener, closer in self._blocks.items():
            if prompt_end.endswith(opener):
                self._begin("reasoning", closer)
            elif prompt_end.endswith(closer):
                self._begin("answer")

    @property
    def answer(self) -> str:
        return "".join(self._pieces["answer"])

    @property
    def reasoning(self) -> str:
        return "".join(self._pieces["reasoning"])

    @property
    def is_reasoning(self) -> bool:
        return self._part in ("header", "reasoning")

    def add_text(self, piece: str) -> None:
        self._held += piece
        if self._part == "start":
            self._open()
        if self._part == "reasoning":
            self._reason()
        if self._part == "answer":
            self._release(len(self._held))

    def add_special(self, token: str) -> None:
        """A special token is dropped, unless it is a marker or the start of one."""
        if self._part == "start" and token == _CHANNEL:
            self._held = ""
            self._begin("header")
        elif self._part == "header" and token == _MESSAGE:
            is_final, self._held = "final" in self._held and "to=" not in self._held, ""
            if not is_final and self._pieces["reasoning"]:
                self._show("reasoning", "\n\n")
            self._begin("answer" if is_final else "reasoning", _END)
        elif self._part == "reasoning" and token == self._closer:
            self._close(len(self._held), 0)
        elif any(marker.startswith(token) for block in self._blocks.items() for marker in block):
            self.add_text(token)

    def end(self) -> None:
        """What looked like the start of a marker was text."""
        if self._part == "start":
            self._part = "answer"
        if self._part != "header":
            self._release(len(self._held.rstrip() if self._part == "reasoning" else self._held))

    def _open(self) -> None:
        text = self._held.lstrip()  # GLM starts with a newline
        for opener, closer in self._blocks.items():
            if text.startswith(opener):
                self._held = text.removeprefix(opener)
                return self._begin("reasoning", closer)
        if not any(opener.startswith(text) for opener in self._blocks):
            self._part = "answer"

    def _reason(self) -> None:
        # A special token that the model spells out letter by letter is one that it talks about.
        held, closer = self._held, "" if self._closer in self._special else self._closer
        if closer and closer in held:
            return self._close(held.index(closer), len(closer))
        doubtful = next((size for size in range(len(closer) - 1, 0, -1) if held.endswith(closer[:size])), 0)
        self._release(len(held[: len(held) - doubtful].rstrip()))

    def _close(self, at: int, size: int) -> None:
        rest = self._held[at + size :]
        self._release(len(self._held[:at].rstrip()))
        self._held = rest
        self._begin("header" if self._closer == _END else "answer")

    def _begin(self, part: Literal["header", "reasoning", "answer"], closer: str = "") -> None:
        self._part, self._closer, self._is_blank = part, closer, True

    def _release(self, size: int) -> None:
        text, self._held = self._held[:size], self._held[size:]
        if text := text.lstrip() if self._is_blank else text:
            self._is_blank = False
            self._show(self._part, text)

    def _show(self, part: str, text: str) -> None:
        self._pieces[part].append(text)
        self._write[part](text)
