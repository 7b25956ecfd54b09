"""Where a model's weights go, and whether its experts stay mapped, as far as its config tells."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from moiety.hf.acceleration import kernel_layers
from moiety.hf.experts import HookedExperts
from moiety.hf.families import Llama4Block
from moiety.hf.memory import free_memory
from moiety.hf.policy import DENSE, EXPERTS, Slot, encoding_for, packed_layout, slots

CPU = torch.device("cpu")
_ROOM = 1.15  # for the activations and the cache, where there is another device to choose
_COMFORT = 1.25  # and also for the pages of the file that a copy is made from


class Footprint(NamedTuple):
    """In bytes."""

    total: int
    experts: int
    movable: int  # of the experts, those that can run on the CPU while the rest is on a GPU


class Placement(NamedTuple):
    device: torch.device
    experts_device: torch.device
    mapped: bool


def footprint(skeleton: PreTrainedModel, weights: str | None, quantization: dict[str, Any]) -> Footprint:
    """`quantization` is the checkpoint's `quantization_config`, and `weights` the integer encoding, if any."""
    roles, movable = slots(skeleton), movable_tensors(skeleton)
    sizes = {name: _size(name, w, roles.get(name), weights, quantization) for name, w in skeleton.named_parameters()}
    experts = {name: size for name, size in sizes.items() if name in roles and roles[name].role == EXPERTS}
    return Footprint(sum(sizes.values()), sum(experts.values()), sum(experts[name] for name in movable & {*experts}))


def _size(name: str, weight: torch.Tensor, slot: Slot | None, weights: str | None, quantization: dict[str, Any]) -> int:
    if slot is None:
        return weight.nbytes
    if weights:
        encoding = encoding_for(name, slot, weights)
        return packed_layout(slot, encoding).nbytes if encoding else weight.nbytes
    method, skipped = quantization.get("quant_method"), quantization.get("modules_to_not_convert") or ()
    if method == "mxfp4" and slot.role == EXPERTS:
        return weight.numel() * 17 // 32
    if method == "fp8" and slot.role in (EXPERTS, DENSE) and not any(f".{each}." in f".{name}" for each in skipped):
        return weight.numel()
    return weight.nbytes


def movable_tensors(model: PreTrainedModel) -> set[str]:
    """The names of all that is in the experts modules whose tokens can be dispatched to the CPU."""
    owners = [
        f"{name}.experts" if mixin is Llama4Block else name
        for name, _, mixin in kernel_layers(model)
        if mixin in (HookedExperts, Llama4Block)
    ]
    modules = {owner: model.get_submodule(owner) for owner in owners}
    return {
        n for owner, each in modules.items() for n, _ in (*each.named_parameters(owner), *each.named_buffers(owner))
    }


def place(
    name: str, size: Footprint, devices: list[torch.device], split: bool | None, mapped: bool | None
) -> Placement:
    """The first choice that fits. `split` says whether a GPU must, may (None) or must not leave the experts behind."""
    if split and not size.movable and devices != [CPU]:
        raise ValueError(f"the experts of {name} cannot run apart from the rest, so experts_device must be None")
    choices = [
        (device, home)
        for device in devices
        for home in dict.fromkeys([device, CPU])
        if device.type == "cpu" or (split is None and (size.movable or home == device)) or split == (home == CPU)
    ]
    free = {device: free_memory(device) for choice in choices for device in choice}
    for device, home in choices:
        on_cpu = size.experts if device.type == "cpu" else size.movable * (home == CPU)
        needs = Counter({device: size.total - on_cpu})
        needs[home] += on_cpu
        is_tight = free[home] is not None and needs[home] * _COMFORT > free[home]  # type: ignore[operator]
        maps = bool(on_cpu) and (is_tight if mapped is None else mapped)
        needs[home] -= on_cpu * maps
        room = {each: _ROOM if each.type != "cpu" and len(devices) > 1 else 1 for each in needs}
        if all((limit := free[each]) is None or need * room[each] <= limit for each, need in needs.items()):
            return Placement(device, home, maps)
    what = "the weights that cannot stay mapped" if maps else "its weights"
    shortfalls = " and ".join(f"{each} has {left / 1e9:.1f} GB free" for each, left in free.items() if left is not None)
    raise MemoryError(f"{name} needs {needs.total() / 1e9:.1f} GB of memory for {what}, but {shortfalls}")


def candidate_devices(device: torch.device | str) -> list[torch.device]:
    if device == "auto":
        return [torch.device("cuda"), CPU] if torch.cuda.is_available() else [CPU]
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be auto or a torch device such as cpu or cuda:0; got {device!r}") from None
    if device.type == "cpu":
        return [CPU]
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"the device {device} is not available")
    return [device]
