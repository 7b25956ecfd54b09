import json

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

import moiety
from moiety.hf import configs, layer_paths
from moiety.hf.memory import cgroup_headroom
from tests.hf.checkpoints import edit_config
from tests.hf.tiny import tiny_config, tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("asked", "dtype"), [(None, torch.bfloat16), ("float32", torch.float32), (torch.float16, torch.float16)]
)
def test_dtype(folder, asked, dtype):
    model = moiety.load(folder, dtype=asked)
    assert (model.dtype, model.training) == (dtype, False)
    assert "fused" in layer_paths(model).values()


def test_shards_and_the_class_that_saved_them(tmp_path):
    transformers.MixtralForSequenceClassification(tiny_config()).save_pretrained(tmp_path, max_shard_size="20KB")
    assert isinstance(moiety.load(tmp_path), transformers.MixtralForSequenceClassification)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"weights": "int3"}, "weights must be None"),
        ({"mapped": "no"}, "mapped must be"),
        ({"experts_device": "cuda"}, "experts_device must be"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": "half precision"}, "dtype must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_bad_arguments(folder, arguments, words):
    with pytest.raises(ValueError, match=words):
        moiety.load(folder, **arguments)


def test_the_config_alone_refuses_dense_and_huge_models(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        moiety.load(tmp_path / "dense")
    tiny_config(num_local_experts=2**20, intermediate_size=2**20).save_pretrained(tmp_path / "huge")
    with pytest.raises(MemoryError, match=r"needs 422212\.\d GB"):  # 2 layers of 3 · 32 · 2^40 weights, 2 bytes each
        moiety.load(tmp_path / "huge", mapped=False)


@pytest.mark.parametrize(
    ("line", "base", "limit", "used", "unlimited"),
    [
        ("0::/jobs/mine", "", "memory.max", "anon", "max"),
        ("4:memory:/jobs/mine", "memory", "memory.limit_in_bytes", "total_rss", str(2**63 - 4096)),
    ],
)
def test_a_parent_cgroups_limit_counts(tmp_path, line, base, limit, used, unlimited):
    (tmp_path / "membership").write_text(f"1:cpu:/other\n{line}\n")
    (own := tmp_path / base / "jobs/mine").mkdir(parents=True)
    (own / limit).write_text(f"{unlimited}\n")
    (own.parent / limit).write_text("1000\n")
    (own.parent / "memory.stat").write_text(f"file 600\n{used} 300\n")
    assert min(cgroup_headroom(tmp_path / "membership", tmp_path)) == 700
    assert list(cgroup_headroom(tmp_path / "absent", tmp_path)) == []


def test_missing_models(folder):
    (folder / "empty").mkdir()
    for path, words in [("absent", "neither a folder"), ("empty", "has no config"), ("config.json", "is a file")]:
        with pytest.raises(OSError, match=words):
            moiety.load(folder / path)


@pytest.mark.parametrize(("cause", "words"), [(RepositoryNotFoundError, "no such model"), (GatedRepoError, "is gated")])
def test_the_hubs_refusals(monkeypatch, cause, words):
    def refuse(*_):
        raise OSError("a long story") from cause.__new__(cause)

    monkeypatch.setattr(configs, "cached_file", refuse)
    with pytest.raises(OSError, match=words):
        moiety.load("someone/model")


@pytest.mark.parametrize("named_by", ["default", "index", "config"])
def test_pickles_are_never_opened(folder, monkeypatch, named_by):
    weights = load_file(folder / "model.safetensors")
    file = "adapter_model.bin" if named_by == "config" else "pytorch_model.bin"
    torch.save(weights, folder / file)
    (folder / "model.safetensors").unlink()
    if named_by == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, file)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if named_by == "config":
        edit_config(folder, transformers_weights=file)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(OSError, match="no pickles"):
        moiety.load(folder)


def test_a_checkpoint_cannot_name_code(folder):
    (folder / "own.py").write_text("raise SystemExit('ran')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config"}, attn_implementation="own", experts_implementation="own")
    assert moiety.load(folder).config._attn_implementation == "sdpa"
    edit_config(folder, model_type="own")
    with pytest.raises(ValueError, match="runs no code"):
        moiety.load(folder)


def test_weights_are_never_made_up(folder):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for changed in ({}, {"model.norm.weight": torch.ones(3)}):
        save_file({name: tensor for name, tensor in weights.items() if name != "model.norm.weight"} | changed, path)
        with pytest.raises(ValueError, match=r"model\.norm\.weight"):
            moiety.load(folder)
    save_file({name: tensor for name, tensor in weights.items() if "experts.1.w1" not in name}, path)
    with pytest.raises(ValueError, match="do not match its config"):
        moiety.load(folder)


def test_damaged_files(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match="damaged"):
        moiety.load(folder)
    edit_config(folder, hidden_size="wide")
    with pytest.raises(ValueError, match="hidden_size"):
        moiety.load(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        moiety.load(folder)
