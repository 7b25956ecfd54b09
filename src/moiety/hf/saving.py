"""`save_pretrained` for a model with frozen weights, which transformers would have to decode all at once."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from moiety.hf import quantised
from moiety.hf.acceleration import kernel_layers
from moiety.hf.families import DbrxExperts
from moiety.hf.swap import subclass
from moiety.kernels import FrozenWeight
from moiety.kernels.encodings import INTEGER_ENCODINGS
from moiety.kernels.weights import is_transposed
from moiety.storage import new_files

_MODEL_FILES = (CONFIG_NAME, quantised.FILE, "model*.safetensors*")


class SavesFrozen(nn.Module):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # pickle cannot find a generated class by name, so it gets a blank of the class beneath.
        return _with_saving, (object.__new__(type(self).__bases__[1]),), self.__getstate__()

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        if not _has_frozen(self) or getattr(self, "_hf_peft_config_loaded", False):  # then only the adapters are saved
            return super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        own = self.state_dict(keep_vars=True)
        state = options.get("state_dict") or own
        if args or state.keys() != own.keys() or options.get("push_to_hub") or options.get("variant"):
            raise ValueError("a quantised or mapped model is saved whole, so save_pretrained takes only the folder")
        if options.get("is_main_process", True):
            first_names = {tensor: name for name, tensor in reversed(own.items())}
            _save(self, {name: state[name] for name in own if first_names[own[name]] == name}, Path(save_directory))


def _save(model: PreTrainedModel, tensors: dict[str, Tensor], out: Path) -> None:
    if taken := [path for pattern in _MODEL_FILES for path in out.glob(pattern)]:
        raise FileExistsError(f"{taken[0]} already exists, and is never overwritten; choose a folder with no model")
    flat = tuple(f"{name}." for name, _, mixin in kernel_layers(model) if mixin is DbrxExperts)  # [E * n, d]
    layout, encoded = dict(tensors), {}
    for name, weight in tensors.items():
        if isinstance(weight, FrozenWeight) and weight.encoding in INTEGER_ENCODINGS:
            flipped = is_transposed(weight.parts)
            encoded[name] = quantised.description(weight.encoding, (weight.mT if flipped else weight).shape, flipped)
            layout[name] = tensors[name] = weight.parts[1]
        elif isinstance(weight, FrozenWeight):
            empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            layout[name] = empty.flatten(0, -2) if name.startswith(flat) else empty
    chunks = ((name, chunk) for name, tensor in tensors.items() for chunk in _decoded(tensor))
    # `model.dtype` is that of the first parameter, which a family may keep in float32.
    model.config.dtype = next(weight.dtype for weight in model.parameters() if isinstance(weight, FrozenWeight))
    with new_files(out, last=CONFIG_NAME) as folder:
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        quantised.write_model(folder, model, layout, encoded, chunks)


def _decoded(tensor: Tensor) -> Iterator[Tensor]:
    if isinstance(tensor, FrozenWeight):
        return map(tensor.matrix, range(tensor.shape[:-2].numel()))
    return iter([tensor])


def guard_saving(model: PreTrainedModel) -> PreTrainedModel:
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and _has_frozen(each):
            _with_saving(each)
    return model


def _has_frozen(model: nn.Module) -> bool:
    return any(isinstance(weight, FrozenWeight) for weight in model.parameters())


def _with_saving(model: PreTrainedModel) -> PreTrainedModel:
    bases: tuple[type, type] = SavesFrozen, type(model)
    model.__class__ = subclass(*bases)
    return model
