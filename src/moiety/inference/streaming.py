"""From tokens, as they come, to text."""

from collections.abc import Callable, Mapping
from time import perf_counter

from torch import Tensor
from transformers import PreTrainedTokenizerBase

# A character takes at most four tokens. Text that is still incomplete after many more is not going to be.
_MOST_HELD = 16


class TextStream:
    """A streamer for transformers' `generate` that notes when each token came.

    A token's text depends on its neighbours (a leading space, a character split in bytes), so each is decoded
    together with the piece before it. `lead` is that piece for the first token. The `special` tokens are left out of
    the text, and go to `write_special`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        write: Callable[[str], object],
        lead: list[int],
        special: Mapping[int, str],
        write_special: Callable[[str], object],
    ) -> None:
        self.tokens: list[int] = []
        self.times: list[float] = []
        self._tokenizer, self._write = tokenizer, write
        self._special, self._write_special = special, write_special
        self._shown, self._held = lead, list[int]()
        self._in_prompt = True

    def put(self, tokens: Tensor) -> None:
        if self._in_prompt:  # `generate` starts by passing its input
            self._in_prompt = False
            return
        for token in tokens.flatten().tolist():
            self.tokens.append(token)
            self.times.append(perf_counter())
            if token in self._special:
                self._release(force=True)
                self._write_special(self._special[token])
            else:
                self._held.append(token)
                self._release(force=len(self._held) >= _MOST_HELD)

    def end(self) -> None:
        self._release(force=True)

    def _release(self, force: bool) -> None:
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._shown, self._shown + self._held)
        )
        piece = after[len(before) :]
        if not piece:
            if force:
                self._held = []
        elif force or not after.endswith("\N{REPLACEMENT CHARACTER}"):
            self._shown, self._held = self._held, []
            self._write(piece)
