"""How the next token is chosen."""

from dataclasses import dataclass
from math import inf
from typing import Any

from transformers import GenerationConfig

# Logits divided by less than this can overflow, and the choice is all but greedy anyway.
_COLDEST = 1e-4


@dataclass(frozen=True)
class Sampling:
    """None keeps the model's own setting. A temperature of 0 is greedy; any other, or a filter, turns sampling on."""

    max_new_tokens: int = 512
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, allowed, rule in (
            ("max_new_tokens", lambda value: value >= 1, "at least 1"),
            ("temperature", lambda value: 0 <= value < inf, "0 or more"),
            ("top_k", lambda value: value >= 0, "0 (no limit) or more"),
            ("top_p", lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("min_p", lambda value: 0 <= value <= 1, "between 0 and 1"),
            ("repetition_penalty", lambda value: 0 < value < inf, "above 0"),
            ("seed", lambda value: 0 <= value < 2**64, "between 0 and 2^64 - 1"),
        ):
            setting = getattr(self, name)
            if setting is not None and not allowed(setting):
                raise ValueError(f"{name} must be {rule}; got {setting}")

    def arguments(self, defaults: GenerationConfig) -> dict[str, Any]:
        """For transformers' `generate`."""
        filters = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        filters = {name: v if name == "top_k" else float(v) for name, v in filters.items() if v is not None}
        sample = bool(filters or defaults.do_sample) and filters.get("temperature", 1) >= _COLDEST
        arguments: dict[str, Any] = {"do_sample": sample, "num_beams": 1, "num_return_sequences": 1}
        if sample:
            arguments |= {"top_k": defaults.top_k or 0} | filters  # transformers would otherwise keep just 50
        if self.repetition_penalty is not None:
            arguments["repetition_penalty"] = float(self.repetition_penalty)
        return arguments
