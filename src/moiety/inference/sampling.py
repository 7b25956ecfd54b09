"""How the next token is chosen."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from moiety.inference.sampler import Sampler

# Logits divided by less than this can overflow, and the choice is all but greedy anyway.
_COLDEST = 1e-4
_LONGEST, _LONGEST_WITH_REASONING = 512, 8192
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
# What only transformers' own sampling does, and the value that turns each off.
_RARE_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "watermarking_config": None}


@dataclass(frozen=True)
class Sampling:
    """None keeps the model's own setting. A temperature of 0 is greedy; any other, or a filter, turns sampling on."""

    max_new_tokens: int | None = None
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

    def longest_reply(self, reasons: bool) -> int:
        return self.max_new_tokens or (_LONGEST_WITH_REASONING if reasons else _LONGEST)

    def arguments(self, defaults: GenerationConfig, device: torch.device) -> dict[str, Any]:
        """For transformers' `generate`."""
        arguments: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        if self.repetition_penalty is not None:
            arguments["repetition_penalty"] = float(self.repetition_penalty)
        given, filters = _filters(self), {"top_k": 0} | _filters(defaults)  # transformers would otherwise keep just 50
        filters |= given
        if not (given or defaults.do_sample) or filters.get("temperature", 1) < _COLDEST:
            return arguments
        has_rare = any(getattr(defaults, name, None) not in (None, off) for name, off in _RARE_FILTERS.items())
        if device.type != "cpu" or has_rare:
            return arguments | filters | {"do_sample": True}
        return arguments | {"logits_processor": LogitsProcessorList([Sampler(**filters)])}


def _filters(settings: Sampling | GenerationConfig) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _FILTERS}
    return {name: value if name == "top_k" else float(value) for name, value in values.items() if value is not None}
