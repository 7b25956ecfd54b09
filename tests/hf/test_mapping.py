"""Experts that stay in the checkpoint's files: plain, MXFP4 and FP8. transformers' own loading is the reference."""

import codecs
import copy
import pickle
import re
import sys

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModelForCausalLM

import moiety
from moiety.hf import layer_paths
from moiety.hf.loading import Checkpoint
from moiety.hf.policy import EXPERTS, slots
from moiety.kernels.quantizer import quantize
from tests.hf.checkpoints import (
    E,
    assert_same_values,
    edit_config,
    edit_tensors,
    encodings,
    mapped_file,
    random_bytes,
    saved,
    saved_as_fp8,
    saved_as_mxfp4,
    values,
)
from tests.hf.families import BLOCKS, whole_model
from tests.hf.tiny import SETTINGS, TOKENS, logits, operators_run
from tests.inference.folders import TEMPLATE, byte_tokenizer, talking_model
from tests.kernels.problems import assert_near


def assert_lies_in_its_files(model, folder):
    for name in encodings(model) if sys.platform == "linux" else ():
        assert all(mapped_file(part).startswith(str(folder)) for part in model.get_parameter(name).parts[1:]), name


def experts_of(model):
    return {name for name, slot in slots(model).items() if slot.role == EXPERTS}


@pytest.mark.parametrize("family", SETTINGS)
def test_mapped_experts_compute_and_pass_gradients_as_stacked_ones_do(tmp_path, family):
    model, stock = moiety.load(saved(tmp_path, family), mapped=True), Checkpoint(tmp_path).load_stock_model()
    assert encodings(model) == dict.fromkeys(experts_of(stock), "plain") != {}
    assert_lies_in_its_files(model, tmp_path)
    assert_same_values(model, stock)
    assert layer_paths(model) == layer_paths(moiety.load(tmp_path))
    assert model.generation_config.to_dict() == stock.generation_config.to_dict() and not model.training
    assert_near(logits(model), logits(stock), torch.float32)
    for each in (model, stock):
        each(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert_near(model.get_input_embeddings().weight.grad, stock.get_input_embeddings().weight.grad, torch.float32)
    torch.optim.SGD(model.parameters()).step()  # the rest is trainable, though the files are read-only


_MODULES = sorted({module for module, _ in BLOCKS})
_UNUSUAL = re.compile(r"\.(deepseek_v4|ergo|longcat_flash|nemotron_h|olmoe|phimoe|qwen3_next)\.")


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=() if _UNUSUAL.search(name) else pytest.mark.slow) for name in _MODULES]
)
def test_any_family_loads_as_in_transformers(tmp_path, module):
    if (original := whole_model(module, input_ids=TOKENS)) is None:
        pytest.skip("no config shrinks to a model")
    try:
        original.bfloat16().save_pretrained(tmp_path / "plain")
        stock = Checkpoint(tmp_path / "plain").load_stock_model()
    except (ValueError, StrictDataclassError) as error:
        pytest.skip(f"the shrunken model does not survive transformers' own saving and loading: {error}")
    model = moiety.load(tmp_path / "plain", mapped=True)
    assert_same_values(model, stock)
    model.save_pretrained(tmp_path / "saved")
    assert_same_values(Checkpoint(tmp_path / "saved").load_stock_model(), stock)
    moiety.hf.quantize(tmp_path / "plain", "int8", tmp_path / "int8")
    model = moiety.load(tmp_path / "int8")
    assert experts_of(stock) <= encodings(model).keys()
    for (name, tensor), expected in zip(values(model).items(), values(stock).values(), strict=True):
        assert (tensor - expected).float().norm() <= 0.02 * expected.float().norm(), name
    assert model.float()(input_ids=TOKENS)[0].isfinite().all()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("stored", "asked"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16")])
def test_another_dtype_needs_no_copy(tmp_path, family, stored, asked):
    model = moiety.load(saved(tmp_path, family, stored), dtype=asked, mapped=True)
    assert_lies_in_its_files(model, tmp_path)
    assert_same_values(model, Checkpoint(tmp_path, asked).load_stock_model())


def test_experts_spread_over_shards(tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "whole"))
    stock.save_pretrained(folder := tmp_path / "shards", max_shard_size="20KB")
    assert_same_values(moiety.load(folder, mapped=True), stock)
    shard = sorted(folder.glob("*.safetensors"))[2]
    for damage in (lambda: shard.write_bytes(shard.read_bytes()[:-1]), shard.unlink):
        damage()
        for mapped in (True, False):
            with pytest.raises(OSError, match=shard.name):
                moiety.load(folder, mapped=mapped)


@pytest.mark.parametrize("options", [{"mapped": True}, {"mapped": False}, {"weights": "int8"}], ids=str)
@pytest.mark.parametrize("key", ["experts.0.w1.weight", "experts.10.w3.weight", "experts.9.w2.weight", "norm.weight"])
@pytest.mark.parametrize("fault", ["is missing", "has the shape"])
def test_a_bad_tensor_is_named(tmp_path, key, fault, options):
    key = f"model.layers.1.block_sparse_moe.{key}" if "experts" in key else f"model.{key}"
    change = {"is missing": lambda t: t.pop(key), "has the shape": lambda t: t.update({key: t[key][1:]})}[fault]
    edit_tensors(saved(tmp_path), change)
    with pytest.raises(ValueError, match=f"{key} {fault}"):
        moiety.load(tmp_path, **options)


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_that_is_stored_too_stays_tied_only_if_equal(tmp_path, differs):
    edit_tensors(
        saved(tmp_path, "granitemoe"), lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + differs})
    )
    model = moiety.load(tmp_path, mapped=True)
    assert (model.lm_head.weight is not model.model.embed_tokens.weight) == differs
    assert_same_values(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_mapped_model_copies_and_converts(tmp_path):
    model = moiety.load(saved(tmp_path / "source"), mapped=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))
    plain = AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict(model.state_dict())
    assert_same_values(model.bfloat16(), plain.bfloat16())


@pytest.mark.parametrize("family", [*SETTINGS, "mxfp4", "fp8"])
def test_what_was_trained_is_saved_for_transformers(tmp_path, family):
    special = {"mxfp4": saved_as_mxfp4, "fp8": lambda folder: saved_as_fp8(folder, "deepseek_v3")}
    model = moiety.load(special.get(family, lambda folder: saved(folder, family))(tmp_path / "source"), mapped=True)
    model.get_input_embeddings().weight.data += 1
    model.save_pretrained(tmp_path / "out")
    assert_same_values(model, Checkpoint(tmp_path / "out").load_stock_model())
    assert_same_values(model, moiety.load(tmp_path / "out", mapped=True))


def test_unused_tensors_are_reported(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(transformers.logging.get_logger(), "warning", said.append)
    moiety.load(saved(tmp_path, "granitemoe"), mapped=True)
    assert not said
    edit_config(tmp_path, num_hidden_layers=1)
    moiety.load(tmp_path, mapped=True)
    assert "unused, such as model.layers.1." in said[0]


@pytest.mark.parametrize("mapped", [False, True])
def test_byte_order_marks_and_crlf_change_nothing(tmp_path, mapped):
    original = talking_model()
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    byte_tokenizer(template := f"System\n{TEMPLATE}").save_pretrained(tmp_path)
    for path in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_values(moiety.load(tmp_path, mapped=mapped), original)
    for folder in (str(tmp_path), moiety.hf.quantize(tmp_path, "int8", tmp_path / "int8").folder):
        checkpoint = Checkpoint(folder, mapped=mapped)
        model, tokenizer = checkpoint.load_model(), checkpoint.load_tokenizer()
        assert model.generation_config.suppress_tokens == original.generation_config.suppress_tokens
        assert tokenizer.chat_template == template and model.name_or_path == tokenizer.name_or_path == folder


def dequantised_by_transformers(folder, settings):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, dtype=torch.float32)


def assert_quantises_like(folder, stock):
    model = moiety.load(folder, weights="int4", dtype="float32")
    moiety.hf.quantize(folder, "int4", folder / "int4")
    assert encodings(moiety.load(folder / "int4")) == encodings(model)
    for name, encoding in encodings(model).items():
        flip = (lambda w: w.mT) if slots(stock)[name].transposed else (lambda w: w)
        expected = quantize(flip(stock.get_parameter(name)), encoding)
        assert torch.equal(model.get_parameter(name).parts[1], expected.parts[1]), name


def test_mxfp4(tmp_path):
    assert moiety.load(saved_as_mxfp4(tmp_path)).dtype == torch.bfloat16
    model = moiety.load(tmp_path, dtype="float32")
    stock = dequantised_by_transformers(tmp_path, transformers.Mxfp4Config(dequantize=True)).float()
    assert encodings(model) == dict.fromkeys(experts_of(stock), "mxfp4") != {}
    assert_lies_in_its_files(model, tmp_path)
    assert_same_values(model, stock)
    assert_near(logits(model), logits(stock), torch.float32)
    assert "aten::stack" not in operators_run(lambda: model.model.layers[0].mlp(torch.ones(1, 3, 64)))  # no decoding
    assert_quantises_like(tmp_path, stock)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj_scales is missing"):
        moiety.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"), [("deepseek_v3", {}), ("qwen3_moe", {"moe_intermediate_size": 128}), ("minimax_m2", {})]
)
def test_fp8(tmp_path, family, changes):
    model = moiety.load(saved_as_fp8(tmp_path, family, **changes))
    stock = dequantised_by_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    encoded = encodings(model)
    assert set(encoded.values()) == {"fp8"} and experts_of(stock) < encoded.keys()
    assert [f"model.layers.{layer}.self_attn.o_proj.weight" in encoded for layer in (0, 1)] == [False, True]
    assert_lies_in_its_files(model, tmp_path)
    assert_same_values(model, stock)
    assert_near(logits(model), logits(stock), torch.float32)
    assert_quantises_like(tmp_path, stock)


def test_kimi_k2_with_blocks_that_overhang_and_a_layer_to_spare(tmp_path, monkeypatch):
    """DeepSeek-V3's projection to 576 latents overhangs its blocks, and its last layer only predicts further tokens."""
    monkeypatch.setattr(moiety.hf.weights, "_WEIGHTS_AT_ONCE", 1)
    original = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "plain", "deepseek_v3", intermediate_size=200))
    folder = saved_as_fp8(tmp_path / "fp8", "deepseek_v3", (24, 16), intermediate_size=200)
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    edit_tensors(folder, lambda t: t.update({k.replace(".1.", ".2.", 1): t[k].clone() for k in t if "layers.1." in k}))
    for weights, error in ((None, 0.04), ("int8", 0.05)):
        model = moiety.load(folder, weights)
        assert isinstance(model, transformers.DeepseekV3ForCausalLM)
        for (name, tensor), expected in zip(values(model).items(), values(original).values(), strict=True):
            assert (tensor - expected).norm() <= error * tensor.norm(), name


def test_fp4_experts_in_an_fp8_checkpoint(tmp_path):
    def encode(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith("weight")]:
            out, width = tensors[name].shape
            del tensors[f"{name}_scale_inv"]
            tensors[name] = random_bytes((out, width // 2)).view(torch.int8)
            tensors[name.replace("weight", "scale")] = random_bytes((out, width // 32), 120, 124)

    edit_tensors(saved_as_fp8(tmp_path, "qwen3_moe", moe_intermediate_size=64), encode)
    model = moiety.load(tmp_path)
    assert model.model.layers[0].mlp.experts.gate_up_proj.encoding == "mxfp4"
    assert_lies_in_its_files(model, tmp_path)
    stock = dequantised_by_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    assert_near(logits(model), logits(stock), torch.float32)


def test_a_config_that_names_fp8_as_its_dtype(tmp_path):
    edit_config(saved_as_fp8(tmp_path, "qwen3_moe"), dtype="float8_e4m3fn")
    assert logits(moiety.load(tmp_path)).dtype == torch.bfloat16


def test_fp8_values_are_never_taken_without_their_scales(tmp_path):
    key = f"model.layers.1.mlp.experts.{E - 1}.up_proj.weight_scale_inv"
    edit_tensors(saved_as_fp8(tmp_path, "qwen3_moe"), lambda tensors: tensors.update({key: tensors[key][1:]}))
    with pytest.raises(ValueError, match=f"{key.removesuffix('_scale_inv')} does not fit"):
        moiety.load(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=f"{key} is missing"):
        moiety.load(tmp_path)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match="encoding that the config does not name"):
        moiety.load(tmp_path, mapped=True)


_TEXT = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 12, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2, "pad_token_id": 0,
}  # fmt: skip
_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_REARRANGED = {
    "qwen3_vl_moe": (_TEXT | {"num_experts": E}, _VISION | {"out_hidden_size": 32, "deepstack_visual_indexes": []}),
    "step3p7": (
        _TEXT
        | {"n_routed_experts": E, "share_expert_dim": 12, "sliding_window": 8, "mlp_layer_types": ["dense", "sparse"]},
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56},
    ),
    "ernie4_5_vl_moe": (
        _TEXT
        | {"moe_num_experts": E, "moe_intermediate_size": [12, 8], "rope_parameters": {"mrope_section": [3, 3, 2]}},
        _VISION,
    ),
}


@pytest.mark.parametrize("family", _REARRANGED)
def test_experts_that_transformers_transposes_joins_or_splits(tmp_path, family):
    """Only ERNIE's, which one list holds for two modules, have to be copied."""
    text, vision = copy.deepcopy(_REARRANGED[family])
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    original = transformers.AutoModelForImageTextToText.from_config(config)
    if not experts_of(original):
        pytest.skip("in this release of transformers, its experts are not on the hook")
    original.save_pretrained(tmp_path)
    if family == "qwen3_vl_moe":  # as published
        edit_tensors(tmp_path, lambda t: t.update({k: t[k].mT.contiguous() for k in t if k.endswith("_proj")}))
    model, stock = moiety.load(tmp_path, mapped=True), Checkpoint(tmp_path).load_stock_model()
    assert experts_of(stock) and encodings(model).keys() == (set() if "ernie" in family else experts_of(stock))
    assert_lies_in_its_files(model, tmp_path)
    assert_same_values(model, stock)
    assert_near(model(TOKENS).logits, stock(TOKENS).logits, torch.float32)
    assert_quantises_like(tmp_path, stock)
