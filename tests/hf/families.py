"""A tiny block and a tiny model of every family on the experts hook, found in the installed transformers."""

import importlib
import inspect
import re
from contextlib import suppress
from difflib import SequenceMatcher

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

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
    for config in sorted(configs, key=lambda c: -SequenceMatcher(None, c.__name__, name).find_longest_match().size):
        extra = {"intermediate_size": 16} if "intermediate_size" in parameters else {}
        layers = [{"layer_idx": 0}, {"layer_idx": 3}] if "layer_idx" in parameters else [{}]
        try:
            with torch.device("meta"):
                made = [cls(shrunken(config), **layer, **extra) for layer in layers]
            return [_filled(block) for block in made]
        except Exception as error:  # the config of another part of the model
            errors.append(error)
    raise ExceptionGroup(f"no config builds {name}", errors)


def whole_model(module_name, **inputs):
    """A model of five layers that transformers can run on these inputs, or None if no config shrinks to one."""
    module = importlib.import_module(module_name)
    names = [name for name in vars(module) if re.search("ForCausalLM$|(?<!Trained)(?<!Vision)Model$", name)]
    for name in sorted(names, key=lambda name: "CausalLM" not in name):
        cls = getattr(module, name)
        if issubclass(cls, PreTrainedModel) and cls.__module__ == module_name:
            with suppress(Exception), torch.no_grad():
                config = _with_few_layers(shrunken(cls.config_class))
                with torch.device("meta"):
                    assert sum(p.numel() for p in cls(config).parameters()) < 3e7
                torch.manual_seed(0)
                model = cls(config).eval()
                model(**inputs)
                return model
    return None


def _with_few_layers(config):
    settings = vars(config)
    layers = settings.get("num_hidden_layers")
    for name, value in settings.items():
        if isinstance(value, list | tuple) and len(value) == layers:
            settings[name] = [2] * 5 if "heads" in name else list(value[:5])
        elif name.endswith("token_id"):
            settings[name] = None
        elif isinstance(value, int) and value:
            sizes = {"_heads$": 2, "lora_rank": 16, "vocab": 64, "^num_hidden_layers$": 5, "^num_layers$": 2}
            sizes |= {"^loop_layer_index_start$|^loop_num_passes$": 2, "^loop_layer_index_end$": 4}
            settings[name] = next((size for pattern, size in sizes.items() if re.search(pattern, name)), value)
    return config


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
