"""The folder that holds a quantised model. docs/quantisation.md describes it, and what is there is a promise."""

import json
import os
import shutil
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from moiety.hf.policy import INTEGER_ENCODINGS
from moiety.hf.stored import frozen
from moiety.hf.swap import _subclass
from moiety.hf.weights import Weights
from moiety.kernels import FrozenWeight
from moiety.kernels.weights import is_transposed
from moiety.storage import MappedFile, check_format, new_folder, stream_tensors

METHOD, FORMAT, VERSION = "moiety", "moiety-weights", 1
FILE = "moiety.safetensors"  # transformers looks for another name, and so fails instead of making up weights


def check_settings(name: str, quantization: dict[str, Any], weights: str | None) -> None:
    """`quantization` is a folder's `quantization_config`, and `weights` is what the caller asks for."""
    if (version := quantization.get("version")) != VERSION:
        raise ValueError(f"{name} has {FORMAT} version {version!r}; this release reads {VERSION}, so upgrade Moiety")
    if (own := quantization.get("weights")) not in INTEGER_ENCODINGS:
        raise ValueError(f"{name} has weights in the encoding {own!r}, which this release does not know")
    if weights not in (None, own):
        raise ValueError(f"{name} is already quantised to {own}; for {weights}, start from the original checkpoint")


def read_tensors(file: MappedFile) -> dict[str, Tensor]:
    check_format(file.path, file.metadata, FORMAT, VERSION)
    tensors = dict(file.tensors)
    try:
        for name, entry in json.loads(file.metadata["encoded"]).items():
            weight = frozen(name, entry["encoding"], entry["shape"], torch.float32, tensors[name])
            tensors[name] = weight.mT if entry["transposed"] else weight
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise OSError(f"{file.path} is damaged: its list of encoded tensors does not fit them ({error})") from error
    return tensors


def write_weights(out: str | os.PathLike[str], weights: Weights, encoding: str, others: dict[str, Path]) -> None:
    """Quantise into a new folder, with copies of the files in `others`."""
    layout = {entry.names[0]: entry.layout() for entry in weights.entries}
    encoded = {
        entry.names[0]: _description(entry.encoding, entry.slot.shape, entry.slot.transposed)
        for entry in weights.entries
        if entry.slot and entry.encoding
    }
    chunks = ((entry.names[0], chunk) for entry in weights.in_turn() for chunk in weights.chunks(entry))
    with new_folder(out) as folder:
        for name, path in others.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        _write(folder, weights.model, encoding, layout, encoded, chunks)


def _description(encoding: str, shape: Iterable[int], transposed: bool) -> dict[str, Any]:
    return {"encoding": encoding, "shape": list(shape), "transposed": transposed}


def _write(
    folder: Path,
    model: PreTrainedModel,
    encoding: str,
    layout: dict[str, Tensor],
    encoded: dict[str, Any],
    chunks: Iterable[tuple[str, Tensor]],
) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "encoded": json.dumps(encoded, separators=(",", ":"))}
    stream_tensors(folder / FILE, layout, chunks, metadata)
    # Last, since a folder with no config is no model.
    config: PreTrainedConfig = deepcopy(model.config)
    for name in ("transformers_weights", "auto_map"):  # they name files that are not here
        vars(config).pop(name, None)
    config.architectures = [type(model).__name__]
    config.quantization_config = {"quant_method": METHOD, "version": VERSION, "weights": encoding}
    config.save_pretrained(folder)


class SavesFrozen(nn.Module):
    """Mixed into a model with frozen weights, which transformers cannot write."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # pickle cannot find a generated class by name, so it gets a blank of the class beneath.
        return _with_saving, (object.__new__(type(self).__bases__[1]),), self.__getstate__()

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        weights = {name: tensor for name, tensor in self.named_parameters() if isinstance(tensor, FrozenWeight)}
        if not weights or getattr(self, "_hf_peft_config_loaded", False):  # then only the adapters are saved
            return super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        if any(weight.encoding not in INTEGER_ENCODINGS for weight in weights.values()):
            raise ValueError(
                "this model reads its weights from the checkpoint's own files, and cannot be saved; to save it, load "
                "it with weights='int8' or 'int4' or, if the checkpoint is not quantised, with mapped=False"
            )
        if args or any(options.get(name) for name in ("state_dict", "push_to_hub", "variant")):
            raise ValueError("a quantised model is saved whole, so save_pretrained takes only the folder")
        if options.get("is_main_process", True):
            _save(self, save_directory)


def _save(model: PreTrainedModel, out: str | os.PathLike[str]) -> None:
    first_names = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    tensors, encoded = {name: tensor for tensor, name in reversed(first_names.items())}, {}
    for name, weight in tensors.items():
        if isinstance(weight, FrozenWeight):
            flipped = is_transposed(weight.parts)
            encoded[name] = _description(weight.encoding, (weight.mT if flipped else weight).shape, flipped)
            tensors[name] = weight.parts[1]
    narrowest = min(entry["encoding"] for entry in encoded.values())
    model.config.dtype = model.dtype  # as transformers does
    with new_folder(out) as folder:
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        _write(folder, model, narrowest, tensors, encoded, tensors.items())


def guard_saving(model: PreTrainedModel) -> PreTrainedModel:
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and any(isinstance(weight, FrozenWeight) for weight in each.parameters()):
            _with_saving(each)
    return model


def _with_saving(model: PreTrainedModel) -> PreTrainedModel:
    bases: tuple[type, type] = SavesFrozen, type(model)
    model.__class__ = _subclass(*bases)
    return model
