"""Where each of a model's tensors lies in a checkpoint, by transformers' own tables of renamings and conversions."""

import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils import logging

from moiety.hf.stored import joined, kind_of
from moiety.kernels import FrozenWeight
from moiety.kernels.checks import FLOATS

# A view of the files or, where transformers has to rearrange the numbers, a function that makes the copy.
Source = Tensor | Callable[[], Tensor]
_Inputs = dict[str, dict[str, Tensor]]  # of one conversion: by its source pattern, then by the key in the file
_OLD = (r"rotary_emb\.inv_freq$", r"position_ids$")  # buffers that transformers used to save


def find_sources(model: PreTrainedModel, tensors: dict[str, Tensor], is_converted: bool) -> dict[str, Source]:
    """By the model's names. Reads no numbers. Tensors that the model has no place for are left out.

    `is_converted` says that the tensors have a model's own layouts, though perhaps the names of an older release.
    """
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter) and not is_converted]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, Source] = {}
    to_convert: dict[str, _Inputs] = defaultdict(lambda: defaultdict(dict))
    unused: list[str] = []
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if key in state and (is_converted or name not in state):
            name, pattern = key, None
        if name in state and pattern is None:
            sources[name] = tensors[key]
        elif name in state:
            to_convert[name][pattern][key] = tensors[key]
        elif not any(
            re.search(ignored, name) for ignored in (*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD)
        ):
            unused.append(key)
    if is_converted and (lost := [key for key in unused if isinstance(tensors[key], FrozenWeight)]):
        raise ValueError(f"the model has no place for {lost[0]}")
    if unused:  # where and how transformers reports them
        logging.get_logger().warning(f"{model.name_or_path}: {len(unused)} tensors are unused, such as {unused[0]}")

    for name, inputs in to_convert.items():
        converter, empty = by_pattern[next(iter(inputs))], state[name]
        view = _view(name, empty, converter, inputs)
        if view is not None:
            sources[name] = view
            continue
        targets = [name]
        if len(converter.target_patterns) > 1 or "*" in converter.target_patterns[0]:
            targets = list(_convert(model, name, converter, inputs, empty.dtype, "meta"))
        convert = partial(_convert, model, name, converter, inputs, empty.dtype, "cpu")
        sources |= {target: partial(_pick, convert, target) for target in targets}
    return sources


def _view(name: str, empty: Tensor, converter: WeightConverter, inputs: _Inputs) -> Tensor | None:
    """The conversions that experts usually need, without their copy."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if empty.dim() != 3:
        return None
    if steps == [(Transpose, None)] and {(step := converter.operations[0]).dim0, step.dim1} == {1, 2}:
        (stack,) = (tensor for group in inputs.values() for tensor in group.values())
        return stack if stack.dim() != 3 or (step.check_dims and stack.shape == empty.shape) else stack.mT
    if steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        pieces = [_each_expert(name, empty, pattern, inputs, converter) for pattern in converter.source_patterns]
    elif steps == [(Concatenate, 1)]:
        stacks = [tensor for pattern in converter.source_patterns for tensor in inputs.get(pattern, {}).values()]
        if any(
            isinstance(stack, FrozenWeight) or stack.dim() != 3 or stack.shape != stacks[0].shape for stack in stacks
        ):
            return None
        pieces = [list(stack) for stack in stacks]
    else:
        return None
    matrices = [matrix for expert in zip(*pieces, strict=True) for matrix in expert]
    if len(set(map(kind_of, matrices))) > 1 or matrices[0].dtype not in FLOATS[:3]:
        return None
    return joined(matrices, len(pieces[0]), torch.float32)


def _each_expert(name: str, empty: Tensor, pattern: str, inputs: _Inputs, converter: WeightConverter) -> list[Tensor]:
    """Stacking what is there would shift every expert after a gap."""
    if pattern not in inputs:
        raise ValueError(f"{pattern.replace(chr(92), '')} is missing, which {name} needs")
    found, (experts, out, width) = inputs[pattern], empty.shape
    first = next(iter(found))
    number = [*re.finditer(r"(?<=\.)\d+(?=\.)", first)][-1]
    keys = [f"{first[: number.start()]}{expert}{first[number.end() :]}" for expert in range(experts)]
    shape = (out // len(converter.source_patterns), width)
    for key in keys:
        if key not in found:
            raise ValueError(f"{key} is missing")
        if found[key].shape != shape:
            raise ValueError(f"{key} has the shape {list(found[key].shape)}, and not {list(shape)}")
    if len(found) > experts:
        raise ValueError(f"{[*found][-1]} is beyond the {experts} experts of {name}")
    return [found[key] for key in keys]


def _convert(
    model: PreTrainedModel, name: str, converter: WeightConverter, inputs: _Inputs, dtype: torch.dtype, device: str
) -> dict[str, Tensor]:
    converter = deepcopy(converter)
    for pattern, group in inputs.items():
        for key, tensor in group.items():
            tensor = tensor.to(device)
            plain = tensor.dequantize() if isinstance(tensor, FrozenWeight) else tensor
            converter.add_tensor(name, key, pattern, plain.to(dtype))
    try:
        results = converter.convert(name, model=model, config=model.config)
    except (RuntimeError, LookupError) as error:
        raise ValueError(f"the tensors in the checkpoint do not make {name}: {error}") from error
    return {target: result[0] if isinstance(result, list) else result for target, result in results.items()}


def _pick(convert: Callable[[], dict[str, Tensor]], target: str) -> Tensor:
    return convert()[target]
