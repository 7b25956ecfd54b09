"""`load(weights=...)`, and the folder that `quantize` and `save_pretrained` write."""

import copy
import errno
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import moiety
from moiety.hf import layer_paths, quantize
from moiety.hf import weights as weights_module
from moiety.hf.loading import Checkpoint
from moiety.hf.policy import slots
from moiety.kernels import quantizer
from moiety.storage import streaming
from tests.hf.checkpoints import assert_same_values, edit_config, edit_tensors, encodings, mapped_file, saved, values
from tests.hf.tiny import SETTINGS, TOKENS, logits
from tests.inference.folders import TEMPLATE, byte_tokenizer

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "source")


@pytest.fixture
def folder(source):
    return Path(quantize(source, "int4", source.with_name("int4")).folder)


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_loading_quantising_and_saving_agree(tmp_path, family, weights):
    source = saved(tmp_path / "source", family)
    model, stock = moiety.load(source, weights), Checkpoint(source).load_stock_model()
    decoded, encoded = values(model), encodings(model)
    for name, weight in stock.named_parameters():
        error = (decoded[name].view_as(weight) - weight).norm()
        assert error <= {"int8": 0.01, "int4": 0.08, None: 0}[encoded.get(name)] * weight.norm(), name
        if weight.dim() == 1 or any(word in name for word in ("router", ".gate.", "bias")):
            assert name not in encoded
        elif weight.dim() == 3 or ".experts." in name:
            assert encoded[name] == weights
    assert layer_paths(model) == layer_paths(moiety.load(source))

    # With the same values in the stock model, only the rounding of the products' inputs is left.
    stock.load_state_dict({name: decoded[name].view_as(each) for name, each in stock.state_dict().items()})
    assert relative_error(logits(model), logits(stock)) < 0.2
    assert (logits(model) - logits(stock)).abs().median() < 0.03 * logits(stock).std()

    model.save_pretrained(tmp_path / "saved")
    for out in (quantize(source, weights, tmp_path / "quantised").folder, tmp_path / "saved"):
        again = moiety.load(out, weights)
        assert_same_values(again, model)
        assert encodings(again) == encodings(model) and torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_working_in_pieces_changes_no_byte(tmp_path, monkeypatch, family):
    monkeypatch.setattr(weights_module, "_WEIGHTS_AT_ONCE", 1)
    saved(tmp_path, family, vocab_size=200, intermediate_size=72)
    model, stock = moiety.load(tmp_path, "int4"), AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, encoding in encodings(model).items():
        weight = stock.get_parameter(name)
        whole = quantizer.quantize(weight.mT if slots(stock)[name].transposed else weight, encoding)
        assert torch.equal(model.get_parameter(name).parts[1], whole.parts[1]), name


def test_what_gets_which_encoding(tmp_path):
    found = encodings(moiety.load(saved(tmp_path, "qwen2_moe", num_key_value_heads=4), "int4"))
    by_layer = {name.removesuffix(".weight").rpartition(".")[2]: encoding for name, encoding in found.items()}
    assert {name for name in by_layer if by_layer[name] == "int8"} == {"embed_tokens", "k_proj", "v_proj"}
    assert by_layer["lm_head"] == by_layer["q_proj"] == "int4" and "shared_expert_gate" not in by_layer


def test_a_quantised_model_behaves_as_any_other(tmp_path):
    model = moiety.load(quantize(saved(tmp_path / "source", "granitemoe"), "int8", tmp_path / "int8").folder)
    expected = logits(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float()):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight and encodings(twin) == encodings(model)
        assert torch.equal(logits(twin), expected)
        twin.save_pretrained(tmp_path / "twin")
        assert torch.equal(logits(moiety.load(tmp_path / "twin")), expected)
        shutil.rmtree(tmp_path / "twin")
    assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3).shape == (2, 14)
    model.model.save_pretrained(tmp_path / "stack")
    assert_same_values(moiety.load(tmp_path / "stack"), model.model)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        model.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="takes only the folder"):
        model.save_pretrained(tmp_path / "twin", state_dict={"lm_head.weight": torch.zeros(1)})

    # What is left can be trained, through the frozen weights, and is saved as it is then.
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.bfloat16().save_pretrained(tmp_path / "trained")
    assert moiety.load(tmp_path / "trained").dtype == torch.bfloat16
    assert torch.equal(moiety.load(tmp_path / "trained").model.norm.weight, model.model.norm.weight)


def test_saving_beside_a_tokenizer_and_with_a_state_dict(tmp_path, monkeypatch):
    """As `Trainer` and the `accelerate` package do."""
    model, out = moiety.load(saved(tmp_path / "source", "granitemoe"), "int8"), tmp_path / "out"
    byte_tokenizer().save_pretrained(out)
    before = sorted(out.iterdir())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk has"):
        patch.setattr(streaming.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        model.save_pretrained(out)
    assert sorted(out.iterdir()) == before
    model.save_pretrained(out, state_dict=model.state_dict() | {"model.norm.weight": torch.zeros(32)})
    model.model.norm.weight.data.zero_()
    assert_same_values(moiety.load(out), model)
    assert Checkpoint(out).load_tokenizer().chat_template == TEMPLATE
    with pytest.raises(FileExistsError):
        model.save_pretrained(tmp_path / "source")


@pytest.mark.parametrize("options", [{"weights": "int4"}, {"mapped": True}], ids=str)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_write_raises_or_takes_effect(tmp_path, family, options):
    model = moiety.load(saved(tmp_path, family), **options)
    weight = model.model.layers[0].mlp.experts.down_proj
    assert torch.equal(weight[-2], weight.dequantize()[-2])
    for write in (
        lambda: weight.__setitem__((1, 2), 0),
        lambda: weight.data[1].zero_(),
        lambda: torch.neg(weight, out=weight),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write()

    def reply():
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(TOKENS[:1], **options).logits[-1]

    before = reply()
    weight.data = weight.dequantize() * 0
    assert not weight.any() and not torch.equal(after := reply(), before)
    model = copy.deepcopy(model)  # which has no step to replay
    assert torch.equal(reply(), after)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_lora_learns_through_checkpointed_quantised_layers(tmp_path):
    peft = pytest.importorskip("peft")
    model = moiety.load(saved(tmp_path, dtype=torch.bfloat16), "int4")
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)  # casts through `.data`
    assert logits(model).dtype == torch.float32 and encodings(model)
    assert all(model.get_parameter(name).dequantize().dtype == torch.float32 for name in encodings(model))
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    (before := model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss < before


def test_a_tied_quantised_embedding_can_grow(tmp_path):
    model = moiety.load(saved(tmp_path / "source", "granitemoe"), "int8")
    before = values(model)["lm_head.weight"]
    model.resize_token_embeddings(70, mean_resizing=False)
    assert logits(model).shape[-1] == 70 and torch.equal(model.lm_head.weight[:64], before)
    model.save_pretrained(tmp_path / "out")
    assert moiety.load(tmp_path / "out").lm_head.weight.shape == (70, 32)


def test_a_config_from_another_folder_is_refused(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"no place for model\.layers\.1\."):
        moiety.load(folder)
    edit_config(folder, quantization_config={"quant_method": "moiety", "version": 1, "weights": "int8"})
    with pytest.raises(ValueError, match="holds int4 weights, but the config beside it is for int8"):
        moiety.load(folder, "int8")
    edit_config(folder, quantization_config=None)
    with pytest.raises(ValueError, match="weights that Moiety quantised"):
        moiety.load(folder)


def test_the_folder_is_whole_aligned_and_mapped(source, tmp_path):
    byte_tokenizer().save_pretrained(source)
    (source / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}')
    (source / "modeling.py").touch()
    (out := tmp_path / "empty").mkdir()
    assert "modeling.py" not in quantize(source, "int4", out).files
    model = moiety.load(out)
    assert model.generation_config.top_k == 7 and AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    stored = load_file(out / "moiety.safetensors")
    for name in encodings(model):
        blocks = model.get_parameter(name).parts[1]
        assert blocks.data_ptr() % 64 == 0 and torch.equal(blocks, stored[name])
        assert not Path("/proc/self/maps").exists() or mapped_file(blocks) == str(out / "moiety.safetensors")


def test_a_folder_of_version_1_keeps_its_meaning():
    """Never write that folder again. It was quantised from `waves`, and holds every kind of entry."""
    model = moiety.load(VERSION_1)
    assert set(encodings(model).values()) == {"int4", "int8"} and logits(model).isfinite().all()
    for name, weight in model.named_parameters():
        error = relative_error(values(model)[name], waves(weight.shape, len(name)))
        assert error < {"int4": 0.08, "int8": 0.01, None: 1e-6}[encodings(model).get(name)], name


def waves(shape, phase):
    return (torch.arange(shape.numel(), dtype=torch.float64) * 0.7 + phase).sin().view(shape).float() / 8


def test_transformers_alone_refuses_the_folder(folder):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="transformers alone"):
        Checkpoint(folder).load_stock_model()


def test_no_second_quantisation(folder, source, tmp_path):
    for attempt in (lambda: moiety.load(folder, "int8"), lambda: quantize(folder, "int4", tmp_path / "again")):
        with pytest.raises(ValueError, match="already quantised to int4"):
            attempt()
    edit_config(source, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="quantised with gptq"):
        moiety.load(source, "int4")


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors, path, metadata)


def test_a_newer_version_is_refused(folder):
    rewrite(folder / "moiety.safetensors", version="2")
    with pytest.raises(ValueError, match=r"moiety\.safetensors has moiety-weights version '2'"):
        moiety.load(folder)
    edit_config(folder, quantization_config={"quant_method": "moiety", "version": 3})
    with pytest.raises(ValueError, match="moiety-weights version 3"):
        moiety.load(folder)


def test_a_damaged_folder_names_the_file(folder):
    path = folder / "moiety.safetensors"
    whole = path.read_bytes()
    for damage in (
        lambda: rewrite(path, encoded=json.dumps({"lm_head.weight": {"encoding": "int4", "shape": [999, 32]}})),
        lambda: path.write_bytes(whole[:-1]),
        lambda: path.write_bytes(whole[:100]),
        lambda: path.write_bytes(b""),
        path.unlink,
    ):
        damage()
        with pytest.raises(OSError, match=r"moiety\.safetensors"):
            moiety.load(folder)


def test_nothing_is_overwritten(source, folder, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    (loop := tmp_path / "loop").symlink_to("loop")
    for out in (folder, source, source / "config.json", loop):
        with pytest.raises(FileExistsError, match="never overwritten"):
            quantize(source, "int8", out)
    with pytest.raises(FileExistsError):
        moiety.load(folder).save_pretrained(folder)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(FileExistsError, match="in use"):
        quantize(source, "int8", ".")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_run_that_stops_leaves_nothing(source, tmp_path, monkeypatch, error):
    packed = weights_module._packed

    def stop(name, *arguments):
        if name != "lm_head.weight":
            return packed(name, *arguments)
        (partial,) = tmp_path.glob("out*")  # all that a killed process would leave
        with pytest.raises(OSError, match="holds no model"):
            moiety.load(partial)
        raise error

    monkeypatch.setattr(weights_module, "_packed", stop)
    with pytest.raises(type(error)):
        quantize(source, "int4", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_small_disk_and_a_broken_weight_are_refused(source, tmp_path, monkeypatch):
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"lm_head\.weight.*NaN"):
        quantize(source, "int4", tmp_path / "out")
    monkeypatch.setattr(streaming.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="the disk has"):
        quantize(source, "int4", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
