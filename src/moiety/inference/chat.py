"""A conversation with a model, or a single answer."""

from dataclasses import dataclass
from time import perf_counter
from typing import Literal

import torch
from transformers import PreTrainedModel

from moiety.hf.context import PrefixCache
from moiety.inference.prompts import Prompts, Turn
from moiety.inference.reasoning import Splitter, Write
from moiety.inference.sampling import Sampling
from moiety.inference.streaming import TextStream

Stop = Literal["end", "max_new_tokens", "context", "interrupted"]


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    stop: Stop
    stopped_in_reasoning: bool  # so there is no answer
    prompt_tokens: int
    new_tokens: int
    seconds_to_first_token: float | None
    tokens_per_second: float | None  # None for a single token
    forgotten_turns: int


def _ignore(piece: str) -> None:
    pass


class Chat:
    def __init__(self, model: PreTrainedModel, prompts: Prompts, sampling: Sampling) -> None:
        self.model, self.prompts, self.sampling = model, prompts, sampling
        self.turns: list[Turn] = []
        self._cache = PrefixCache()
        self._replies = 0

    def reply(self, text: str, write: Write = _ignore, write_reasoning: Write = _ignore) -> Reply:
        """Answer the text, passing on each piece as it comes. Ctrl-C ends the answer and keeps its start."""
        prompts = self.prompts
        most = self.sampling.longest_reply(prompts.is_chat and prompts.markers.expects_reasoning)
        forgotten = prompts.turns_to_forget(text, self.turns, most)
        prompt = prompts.encode(text, self.turns[forgotten:])
        if max(prompt) >= (known := len(self.model.get_input_embeddings().weight)):
            raise ValueError(f"the prompt has the token {max(prompt)}, but the model knows only {known} tokens")
        del self.turns[:forgotten]
        continues = not self.model.config.is_encoder_decoder
        room = most if prompts.context is None else min(most, prompts.context - (len(prompt) if continues else 1))
        prompt_end = (
            prompts.tokenizer.decode(prompt[-32:], clean_up_tokenization_spaces=False) if prompts.is_chat else None
        )
        parts = Splitter(prompts.markers, prompt_end, write, write_reasoning)
        lead = prompt[-8:] if continues and not prompts.is_chat else []
        stream = TextStream(prompts.tokenizer, parts.add_text, lead, prompts.markers.special, parts.add_special)

        stop: Stop = "end"
        start = perf_counter()
        try:
            self._generate(prompt, room, stream)
        except KeyboardInterrupt:
            stop = "interrupted"
        else:
            if len(stream.tokens) >= room and stream.tokens[-1] not in self._end_tokens():
                stop = "max_new_tokens" if room == most else "context"
        parts.end()

        if prompts.is_chat:
            self.turns.append(Turn(text, parts.answer, parts.reasoning))
        times = stream.times
        steady = times[1:] if len(times) > 2 else times  # the second token may wait for its step to be traced
        return Reply(
            parts.answer,
            parts.reasoning,
            stop,
            parts.is_reasoning,
            prompt_tokens=len(prompt),
            new_tokens=len(times),
            seconds_to_first_token=times[0] - start if times else None,
            tokens_per_second=(len(steady) - 1) / (steady[-1] - steady[0]) if len(set(steady)) > 1 else None,
            forgotten_turns=forgotten,
        )

    def _generate(self, prompt: list[int], room: int, stream: TextStream) -> None:
        model, seed = self.model, self.sampling.seed
        input_ids = torch.tensor([prompt], device=model.device)
        self._replies += 1
        with torch.inference_mode(), torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                torch.manual_seed((seed + 0x9E3779B9 * (self._replies - 1)) % 2**64)  # each reply draws afresh
            output = model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=room,
                eos_token_id=self._end_tokens() or None,
                streamer=stream,
                use_cache=True,  # a checkpoint saved during training often has it off
                return_dict_in_generate=True,
                **self.sampling.arguments(model.generation_config, model.device),
                **self._tokenizer_if_needed(),
                **self._cache.take(prompt),
            )
        if self.prompts.is_chat:
            self._cache.keep(output)

    def _tokenizer_if_needed(self) -> dict[str, object]:
        """`generate` passes it on to every layer, and an unknown argument keeps a layer off its fast path."""
        settings = self.model.generation_config
        return {"tokenizer": self.prompts.tokenizer} if settings.stop_strings or settings.token_healing else {}

    def _end_tokens(self) -> list[int]:
        """The model's, and the tokenizer's: a chat fine-tune often names its end of turn only there."""
        own = self.model.generation_config.eos_token_id
        tokens = [*(own if isinstance(own, list) else [own]), self.prompts.tokenizer.eos_token_id]
        return sorted({token for token in tokens if token is not None})
