"""How many tokens a model can see, and keeping their keys and values from one generation to the next."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


def context_length(config: PreTrainedConfig) -> int | None:
    """None for a model with no bound on positions."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    stretched = int((rope.get("original_max_position_embeddings") or 0) * (rope.get("factor") or 0))
    return max(length, stretched) if length and rope.get("rope_type") == "yarn" else length


class PrefixCache:
    """The last generation's cache, so that a chat does not compute all its earlier turns again."""

    def __init__(self) -> None:
        self._arguments: dict[str, DynamicCache] = {}
        self._tokens: list[int] = []

    def keep(self, output: Mapping[str, Any]) -> None:
        """Takes the result of `generate(..., return_dict_in_generate=True)`."""
        # The name, which varies with the release, is also that of the argument.
        self._arguments = {name: value for name, value in output.items() if type(value) is DynamicCache}
        self._tokens = output["sequences"][0].tolist()

    def take(self, prompt: list[int]) -> dict[str, Any]:
        """Arguments for `generate`. The cache is given up, since an interrupted call leaves it half updated."""
        arguments, self._arguments = self._arguments, {}
        if len(arguments) != 1:
            return {}
        (cache,) = arguments.values()
        held = cache.get_seq_length()
        # At least one token has to pass through the model.
        limit = min(held, len(prompt) - 1)
        shared = next((i for i in range(limit) if prompt[i] != self._tokens[i]), limit)
        # A sliding window can go on but not back. Recurrent and compressed states are left alone altogether.
        usable = (DynamicLayer, DynamicSlidingWindowLayer) if shared == held else (DynamicLayer,)
        if shared == 0 or any(type(layer) not in usable for layer in cache.layers):
            return {}
        if shared < held:
            cache.crop(shared - held)
        return arguments
