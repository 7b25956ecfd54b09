"""A tiny block and a tiny model of every family on the experts hook, found in the installed transformers."""

import importlib
import inspect
import os
import re

import torch
from torch import nn
from transformers import PreTrainedConfig

from tests.hf.test_experts import SOURCES

E, K, D = 8, 2, 32
# Each class that holds experts on the hook, and so their router.
BLOCKS = [
    (module, match[1])
    for module, source in SOURCES.items()
    for match in re.finditer(r"^class (\w+)\(.*?(?=^\S)", source, re.MULTILINE | re.DOTALL)
    if re.search(r"self\.experts = \w+Experts\(", match[0])
]
_SIZES = [
    (r"^(num_(local_|routed_)?|n_routed_|moe_num_)experts$", E),
    (r"experts_per_tok|^top_k_experts$|^moe_(top_?)?k$", K),
    (r"^hidden_size$|^embed_dim$", D),
    (r"intermediate_size|ffn_hidden_size|latent_size|router_hidden_size", 16),
    (r"^(n|num|num_expert)_groups?$", 4),
    (r"^topk_group$|^zero_expert_num$", 2),
    (r"^vocab_size", 64),
]
_OPTIONS = {"enable_moe_block": True, "topk_method": "group_limited_greedy", "n_shared_experts": 1}


def shrunken(config_class):
    config = config_class()
    settings = vars(config)
    settings.setdefault("shared_expert_intermediate_size", 16)
    for name, value in settings.items():
        for pattern, size in _SIZES:
            if re.search(pattern, name) and not (name == "num_experts_per_tok" and config.model_type == "zaya"):
                settings[name] = [size] * len(value) if isinstance(value, list) else size
        settings[name] = _OPTIONS.get(name, settings[name])
    return config


def blocks(module_name, name):
    """The block of the first layer, and of a later one if the family tells them apart."""
    module = importlib.import_module(module_name)
    cls = getattr(module, name)
    parameters = inspect.signature(cls.__init__).parameters
    configs = [c for c in vars(module).values() if isinstance(c, type) and issubclass(c, PreTrainedConfig)]
    configs += [sub for c in configs for sub in c.sub_configs.values() if issubclass(sub, PreTrainedConfig)]
    errors = []
    for config in sorted(configs, key=lambda c: -len(os.path.commonprefix([c.__name__, name]))):
        extra = {"intermediate_size": 16} if "intermediate_size" in parameters else {}
        layers = [{"layer_idx": 0}, {"layer_idx": 3}] if "layer_idx" in parameters else [{}]
        try:
            with torch.device("meta"):
                made = [cls(shrunken(config), **layer, **extra) for layer in layers]
            return [_filled(block) for block in made]
        except Exception as error:  # the config of another part of the model
            errors.append(error)
    raise ExceptionGroup(f"no config builds {name}", errors)


def _filled(block):
    assert sum(p.numel() for p in block.parameters()) < 2e7
    block.to_empty(device="cpu").eval()
    torch.manual_seed(0)
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), E).topk(K).indices)
        else:
            nn.init.normal_(tensor, mean=float("scale" in name or "norm" in name), std=0.05 if "bias" in name else 0.2)
    return block


def router_of(block):
    return block._modules.get("router", block._modules.get("gate"))
