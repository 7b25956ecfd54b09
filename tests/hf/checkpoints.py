"""Tiny checkpoints on disk: plain ones of many families, and MXFP4 and FP8 ones laid out as the published ones are."""

import json

import torch
from safetensors.torch import load_file, save_file

from moiety.kernels import FrozenWeight
from tests.hf.tiny import SETTINGS, tiny_model

E = 11  # so that 10 has to sort after 9


def with_eleven_experts(family, **changes):
    if family == "dbrx":
        changes["ffn_config"] = SETTINGS[family]["ffn_config"] | {"moe_num_experts": E}
    elif family == "deepseek_v3":
        changes |= {"n_routed_experts": E, "n_group": 1}
    else:
        changes |= {name: E for name in ("num_experts", "num_local_experts") if name in SETTINGS[family]}
    return tiny_model(family, **changes)


def saved(folder, family="mixtral", dtype=torch.float32, **changes):
    with_eleven_experts(family, **changes).to(dtype).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()  # a model may still map it
    save_file(tensors, path, {"format": "pt"})


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def saved_as_mxfp4(folder):
    def encode(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, width, out = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = random_bytes((experts, out, width // 32, 16))
            tensors[f"{name}_scales"] = random_bytes((experts, out, width // 32), 120, 124)

    edit_tensors(saved(folder, "gpt_oss", torch.bfloat16, hidden_size=64, intermediate_size=96), encode)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, dtype=None, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return folder


def saved_as_fp8(folder, family, block=(4, 4), **changes):
    """The first layer's output projection is left out, as `modules_to_not_convert` allows."""
    kept = ["lm_head", "model.layers.0.self_attn.o_proj"]

    def encode(tensors):
        for name, weight in list(tensors.items()):
            if weight.dim() == 2 and ("proj" in name or ".experts." in name) and not name.startswith(tuple(kept)):
                rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
                scales = (torch.rand(rows[-1] + 1, columns[-1] + 1) + 0.5) / 100
                tensors[name] = (weight / scales[rows[:, None], columns]).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales

    edit_tensors(saved(folder, family, **changes), encode)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    edit_config(folder, quantization_config=settings | {"modules_to_not_convert": kept})
    return folder


def encodings(model):
    return {name: weight.encoding for name, weight in model.named_parameters() if isinstance(weight, FrozenWeight)}


def values(model):
    """Every parameter and buffer as a plain tensor, by each of its names."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: each.dequantize() if isinstance(each, FrozenWeight) else each.detach() for name, each in tensors}


def assert_same_values(model, expected):
    actual, expected = values(model), values(expected)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name].view_as(tensor), tensor), name


def mapped_file(tensor):
    """The file in which the tensor's memory lies, or an empty string."""
    with open("/proc/self/maps") as lines:
        for span, *fields in map(str.split, lines):
            start, stop = (int(address, 16) for address in span.split("-"))
            if start <= tensor.data_ptr() < stop:
                return "".join(fields[4:])
