"""Whole models: the same answers, and everything around them still working."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch import nn

import moiety
from moiety.hf import layer_paths
from tests.hf.tiny import (
    SETTINGS,
    TOKENS,
    assert_same_model,
    assert_same_results,
    build,
    logits,
    logits_and_gradients,
    operators_run,
    tiny_config,
    tiny_model,
    twins,
)
from tests.kernels.problems import assert_near

pytestmark = pytest.mark.usefixtures("dense_kernels_at_any_size")

KINDS = ["mixtral", "llama4_text", "switch_transformers"]  # one for each way of attaching


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_gradients_and_generation(family):
    model, original = twins(family)
    general = family in ("dbrx", "jetmoe")
    assert ("grouped" if general else "fused") in layer_paths(model).values()
    assert ("moiety::grouped_linear" if general else "moiety::expert_ffn") in operators_run(lambda: logits(model))
    assert_same_model(model, original)
    mask = torch.ones_like(TOKENS)
    mask[0, :3] = 0
    assert torch.equal(*(m.generate(TOKENS, attention_mask=mask, max_new_tokens=6) for m in (model, original)))


@pytest.mark.parametrize("family", SETTINGS)
def test_saving_writes_the_same_files_and_they_load_again(family, tmp_path):
    model, original = twins(family)
    model.save_pretrained(tmp_path / "fast")
    original.save_pretrained(tmp_path / "original")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("fast", "original")]
    assert files[0] == files[1]
    loaded = moiety.load(tmp_path / "fast")
    assert layer_paths(loaded) == layer_paths(model)
    assert_same_model(loaded, original)


@pytest.mark.parametrize("family", KINDS)
def test_copies_are_accelerated_and_independent(family):
    model, original = twins(family)
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    copies = [copy.deepcopy(model), torch.load(buffer, weights_only=False)]
    for parameter in model.parameters():
        parameter.detach().zero_()
    for other in copies:
        assert layer_paths(other) == layer_paths(model)
        assert_same_model(other, original)


@pytest.mark.parametrize("family", KINDS)
def test_twice_is_once_and_no_parameter_moves(family):
    model = tiny_model(family)
    parameters, printed = dict(model.named_parameters()), repr(model)
    assert moiety.accelerate(model) is model
    classes = [type(module) for module in model.modules()]
    moiety.accelerate(model)
    assert [type(module) for module in model.modules()] == classes
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert repr(model) == printed


def test_models_that_share_a_config_do_not_see_each_other():
    config = tiny_config()
    first, second = build(config), build(config)
    before, settings = logits(second), dict(vars(config))
    moiety.accelerate(first)
    assert vars(config) == settings
    assert torch.equal(logits(second), before)
    assert not any(name.startswith("moiety") for name in operators_run(lambda: logits(second)))


def test_weights_are_freed_without_the_cycle_collector():
    model = moiety.accelerate(tiny_model())
    logits(model)
    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", [*KINDS, "dbrx", "jetmoe"])
def test_to_switches_paths(family):
    model, original = twins(family)
    paths = layer_paths(model)
    for each in (model, original):
        each.double()
    assert set(layer_paths(model).values()) == {"original"}
    assert torch.equal(logits(model), logits(original))
    assert layer_paths(model.float()) == paths
    assert set(layer_paths(model.to("meta")).values()) == {"original"}


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_compiles_to_one_graph(family):
    model, original = twins(family)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_near(logits(compiled), logits(original), torch.float32)
    assert "moiety.expert_ffn" in graphs[0]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpointing_and_router_outputs():
    model, original = twins(output_router_logits=True, use_cache=False)
    model.gradient_checkpointing_enable()
    assert_same_model(model.train(), original.train())
    assert len(model(TOKENS).router_logits) == 2


def test_trainer_takes_the_same_steps(tmp_path):
    both = twins()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    before = logits(both[0])
    for model in both:
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS]).train()
    assert not torch.allclose(logits(both[0]), before, atol=1e-2)
    assert_same_results(*(model.state_dict() for model in both))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
@pytest.mark.parametrize("hooks_first", [True, False])
def test_offloading_hooks(family, hooks_first):
    model = tiny_model(family, num_hidden_layers=1)
    expected = logits(model)
    steps = [lambda: cpu_offload(model.model.layers[0], torch.device("cpu")), lambda: moiety.accelerate(model)]
    for step in steps if hooks_first else reversed(steps):
        step()
    assert_near(logits(model), expected, torch.float32)
    # Llama 4's experts get their weights only when they are called themselves.
    assert ("moiety::expert_ffn" in operators_run(lambda: logits(model))) == (family == "mixtral")


class Adapter(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    @property
    def weight(self):
        return self.base_layer.weight

    def forward(self, *args):
        return 1.5 * self.base_layer(*args)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "model.layers.0.mlp.experts"),
        ("mixtral", "model.layers.0.self_attn.q_proj"),
        ("llama4_text", "model.layers.0.feed_forward.experts"),
        ("llama4_text", "model.layers.0.feed_forward.shared_expert"),
        ("switch_transformers", "encoder.block.1.layer.1.mlp.experts.expert_1"),
        ("switch_transformers", "encoder.block.1.layer.1.mlp.experts.expert_1.wi"),
    ],
)
@pytest.mark.parametrize("change", ["adapter", "hook"])
def test_adapters_and_hooks_take_effect(family, name, change):
    both = twins(family)
    before = logits(both[0])
    for model in both:
        if change == "adapter":
            model.set_submodule(name, Adapter(model.get_submodule(name)))
        else:
            model.get_submodule(name).register_forward_hook(lambda _, __, y: 1.5 * y)
    assert not torch.allclose(logits(both[0]), before, atol=1e-3)
    assert_same_model(*both)


def test_switch_leaves_unchosen_experts_without_gradients():
    model, original = twins("switch_transformers", num_experts=40)
    assert len(logits_and_gradients(model)) < len(list(model.parameters()))
    assert_same_model(model, original)


def test_switch_applies_the_dropout_inside_its_experts():
    experts = twins("switch_transformers", dropout_rate=0.5)[0].encoder.block[1].layer[1].mlp.experts
    routed = torch.randn(1, 32).expand(4000, 32), torch.eye(4).long()[1].expand(4000, 1, 4), torch.ones(4000, 1)
    kept = experts(*routed)[0]
    dropped = experts.train()(*routed)
    assert layer_paths(experts)[""] == "grouped"
    assert dropped.std(0).min() > 0
    assert ((dropped.mean(0) - kept).abs() < 5 * dropped.std(0) / 4000**0.5).all()


def test_routers_keep_their_own_product():
    for family, router in [
        ("switch_transformers", "encoder.block.1.layer.1.mlp.router.classifier"),
        ("llama4_text", "model.layers.0.feed_forward.router"),
        ("dbrx", "transformer.blocks.0.ffn.router.layer"),
        ("jetmoe", "model.layers.0.mlp.router.layer"),
    ]:
        paths = layer_paths(twins(family)[0])
        assert (paths[router], paths["lm_head"]) == ("original", "dense")


def test_a_gated_layer_is_not_taken_for_a_router():
    class SomeMoeGatedDeltaNet(nn.Sequential):
        pass

    model = nn.Sequential(SomeMoeGatedDeltaNet(nn.Linear(4, 4)), tiny_model())
    assert layer_paths(moiety.accelerate(model))["0.0"] == "dense"


def test_a_model_with_nothing_to_speed_up_is_refused_untouched():
    dense = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="Sequential has no experts"):
        moiety.accelerate(dense)
    assert type(dense[0]) is nn.Linear
    with torch.device("meta"):
        nllb = transformers.NllbMoeModel(transformers.NllbMoeConfig(encoder_layers=4, decoder_layers=1, num_experts=2))
    with pytest.raises(ValueError, match="cannot run NllbMoeExperts"):
        moiety.accelerate(nllb)
    with pytest.raises(TypeError, match=r"moiety\.load"):
        moiety.accelerate("a/name")


def test_a_model_with_moietys_own_layer_gets_the_dense_kernels():
    layer = moiety.MoE(moiety.TopKRouter(d_model=8, num_experts=4, top_k=2), d_expert=8)
    assert layer_paths(moiety.accelerate(nn.Sequential(nn.Linear(8, 8), layer)))["0"] == "dense"
