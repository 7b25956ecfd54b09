import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers import DynamicCache, MinLengthLogitsProcessor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.mixtral import modeling_mixtral

import moiety
from moiety.hf import decoding_paths
from moiety.hf.decoding import rooms, steps
from moiety.hf.decoding.guard import STEPS
from moiety.hf.routers import AdaptedRouter
from moiety.kernels.step.program import Program
from tests.hf.families import BLOCKS, router_of, whole_model
from tests.hf.tiny import TOKENS, twins
from tests.kernels.problems import assert_near

MASK = torch.arange(11) >= torch.tensor([[3], [0]])
WHOLE = ("mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "gpt_oss", "glm4_moe", "olmoe", "minimax_m2", "gemma4")


def generated(model, tokens=TOKENS, mask=MASK, count=5, **options):
    """The logits of each step."""
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False} | options
    output = model.generate(tokens, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings)
    return torch.stack(output.logits)


def assert_same_steps(model, original, *inputs, **options):
    assert_near(generated(model, *inputs, **options), generated(original, *inputs, **options), torch.float32)


def is_replayed(model):
    return decoding_paths(model)[""] == "replayed"


@pytest.mark.parametrize("module", sorted({module for module, _ in BLOCKS}), ids=lambda name: name.split(".")[2])
def test_every_family_decodes_as_it_did(module):
    original = whole_model(module, input_ids=TOKENS, attention_mask=MASK.long())
    if original is None or not hasattr(original, "generate"):
        pytest.skip("it does not generate, or its config does not shrink by the common rules")
    for block in original.modules():  # some start at zero, where every expert ties
        for weight in router_of(block).parameters() if router_of(block) else ():
            nn.init.normal_(weight, std=0.3)
    model = moiety.accelerate(copy.deepcopy(original))
    assert_same_steps(model, original, mask=MASK.long(), count=3)
    has_routers = any(isinstance(each, AdaptedRouter) for each in model.modules())  # an older Jamba has none
    assert "replayed" in decoding_paths(model).values() or not has_routers
    assert module.split(".")[2] not in WHOLE or is_replayed(model)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_the_cache_outgrows_its_room_and_its_window(family, options, monkeypatch):
    monkeypatch.setattr(rooms, "_SPARE", 1)
    inputs = (TOKENS[:1, 2:6], MASK[:1, 2:6]) if options else (TOKENS[:, 2:6], MASK[:, 2:6])
    model, original = twins(family)
    assert_same_steps(model, original, *inputs, count=30, **options)
    assert is_replayed(model) or "prompt_lookup_num_tokens" in options


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_types_decode_as_they_did(dtype):
    model, original = (each.to(dtype) for each in twins("qwen3_moe", num_experts_per_tok=4))
    assert_near(generated(model, count=2), generated(original, count=2), dtype)
    assert is_replayed(model)


@torch.no_grad()
def test_a_loop_of_ones_own_may_branch_cut_and_edit_the_cache():
    def run(model):
        cache, results = DynamicCache(config=model.config), []

        def step(cache, position):
            results.append(model(TOKENS[:, position, None], past_key_values=cache).logits)

        model(TOKENS[:, :4], past_key_values=cache)
        step(cache, 4)
        seen, branch, twin = cache.layers[0].keys, copy.copy(cache), copy.deepcopy(cache)
        branch.layers = [copy.copy(layer) for layer in cache.layers]
        for position, each in enumerate([cache, branch, twin, cache, branch], 5):
            step(each, position)
        cache.crop(-3)
        step(cache, 1)
        cache.layers[1].values.mul_(2)
        step(cache, 2)
        return [*results, seen, cache.layers[1].keys, branch.layers[0].values]

    model, original = twins()
    assert_close(run(model), run(original))
    assert is_replayed(model)


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.calls = layer, 0

    def forward(self, x):
        self.calls += 1
        return self.layer(x) * (1 + self.calls / 10)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def attention(model):
    return model.model.layers[1].self_attn


def keep_three_experts(model):
    block = model.model.layers[0].mlp
    for weight in block.parameters():
        weight.data = weight.data[:3]
    block.experts.num_experts = block.gate.num_experts = 3


CHANGES = {
    "hook": lambda m: attention(m).o_proj.register_forward_hook(lambda *call: call[2] * 3),
    "pre-hook": lambda m: m.model.layers[0].mlp.gate.register_forward_pre_hook(lambda _, x: (-x[0],)),
    "adapter": lambda m: setattr(attention(m), "v_proj", Adapted(attention(m).v_proj)),
    "parametrization": lambda m: parametrize.register_parametrization(attention(m).q_proj, "weight", Doubled()),
    "own forward": lambda m: setattr(m.model.norm, "forward", lambda x: x),
    "in place": lambda m: m.model.layers[0].mlp.experts.down_proj.data.mul_(-2),
    "new data": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.data * 2),
    "transposed": lambda m: setattr(attention(m).o_proj.weight, "data", attention(m).o_proj.weight.data.T),
    "new parameter": lambda m: setattr(m.model.norm, "weight", nn.Parameter(torch.linspace(0, 2, 32))),
    "new bias": lambda m: setattr(attention(m).v_proj, "bias", nn.Parameter(torch.ones(16))),
    "fewer experts": keep_three_experts,
    "setting": lambda m: setattr(attention(m), "scaling", 2.0),
    "top-k": lambda m: setattr(m.model.layers[0].mlp.gate, "top_k", 1),
    "buffer": lambda m: setattr(m.model.rotary_emb, "inv_freq", m.model.rotary_emb.inv_freq * 3),
    "config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "dtype and back": lambda m: m.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_generation_takes_effect(change):
    model, original = twins()
    before = generated(model)
    assert is_replayed(model)
    for each in (model, original):
        CHANGES[change](each)
    assert not torch.allclose(generated(copy.deepcopy(original)), before, atol=1e-3)
    assert_same_steps(model, original)


def test_a_change_in_the_middle_of_a_generation_and_a_patch_of_the_family_take_effect(monkeypatch):
    def run(model):
        def meddle(tokens, scores):
            attention(model).scaling = tokens.shape[1] - 11.0
            return scores

        return generated(model, logits_processor=[meddle])

    model, original = twins()
    assert_near(run(model), run(original), torch.float32)
    monkeypatch.setattr("transformers.models.mixtral.modeling_mixtral.rotate_half", lambda x: x.flip(-1))
    assert_same_steps(model, original)


def test_a_removed_hook_brings_the_replay_back():
    model, seen = twins()[0], []
    with attention(model).register_forward_hook(lambda *_: seen.append(1)):
        generated(model)
    assert len(seen) == 5 and decoding_paths(model)[""] == "model.layers.1.self_attn has a hook"
    generated(model)
    assert len(seen) == 5 and is_replayed(model)


def test_a_lora_adapter_can_be_added_scaled_and_turned_off():
    models = twins()
    generated(models[0])
    adapted = []
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    assert_same_steps(*adapted)
    assert is_replayed(models[0])
    for model in models:
        attention(model).v_proj.scaling["default"] = -3.0
    assert_same_steps(*adapted)
    with adapted[0].disable_adapter(), adapted[1].disable_adapter():
        assert_same_steps(*adapted)


def test_routes_are_counted_and_recorded_as_without_the_replay():
    results = []
    for hooked in (False, True):
        model = twins()[0]
        ends = int(generated(model)[1, 0].argmax())
        moiety.routing_stats(model, reset=True)
        for block in (layer.mlp.gate for layer in model.model.layers if hooked):
            block.register_forward_hook(lambda *_: None)
        with moiety.record_routes(model) as trace:
            model.generate(TOKENS, attention_mask=MASK, max_new_tokens=6, do_sample=False, eos_token_id=ends)
        assert is_replayed(model) != hooked and trace.layers[0].lengths.tolist() == [9, 16]
        results.append((trace.layers, moiety.routing_stats(model)))
    assert_close(*results)


def test_outputs_that_a_trace_lacks_and_bad_tokens_go_the_usual_way():
    model, original = twins()
    generated(model)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_hidden_states": True}
    assert_close(*(each.generate(TOKENS, **options).hidden_states for each in (model, original)))
    with torch.no_grad(), pytest.raises(IndexError):
        cache = DynamicCache(config=model.config)
        model(TOKENS, past_key_values=cache), model(TOKENS[:, :1] + 64, past_key_values=cache)


def test_threads_and_copies_decode_alike_and_no_trace_keeps_a_model_alive():
    model = twins()[0]
    expected = [generated(model, TOKENS.roll(shift, 1)) for shift in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(generated, [model] * 4, [TOKENS.roll(shift, 1) for shift in range(4)])), expected)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    for each in copies:
        assert torch.equal(generated(each), expected[0]) and is_replayed(each)


@pytest.mark.parametrize(
    "options", [{"top_k": 9, "top_p": 0.7}, {"top_k": 0, "top_p": 0.7}, {"min_length": 14}], ids=str
)
def test_sampling_has_transformers_scores_and_draws(options):
    results = []
    for model in twins():
        torch.manual_seed(0)
        settings = {"min_new_tokens": None if "min_length" in options else 2, "eos_token_id": [2, 7, 99]} | options
        output = model.generate(
            TOKENS, max_new_tokens=5, do_sample=True, return_dict_in_generate=True, output_scores=True, **settings
        )
        results.append((output.sequences, output.scores))
    assert_close(*results)


@pytest.mark.parametrize("encoding", ["int8", "int4"])
def test_a_quantised_model_is_replayed_with_its_tied_embedding(encoding, tmp_path):
    twins("granitemoe")[1].save_pretrained(tmp_path)
    model, hooked = (moiety.load(tmp_path, weights=encoding) for _ in range(2))
    for module in hooked.modules():
        module.register_forward_hook(lambda *_: None)
    # A last bit can change how a row rounds to bytes.
    assert_near(generated(model, count=2), generated(hooked, count=2), torch.bfloat16)
    assert is_replayed(model) and "replayed" not in decoding_paths(hooked).values()


def test_a_trace_from_inference_mode_serves_outside_it():
    model, original = twins()
    with torch.inference_mode():
        generated(model)
    assert_same_steps(model, original)
    assert is_replayed(model)


@torch.no_grad()
def test_router_logits_are_collected_on_every_step():
    def run(model):
        options = {"past_key_values": model(TOKENS).past_key_values, "output_router_logits": True}
        return [model.model(TOKENS[:, :1], **options).router_logits for _ in range(2)]

    assert_close(*map(run, twins()))


def test_the_class_of_a_model_or_its_norm_makes_an_ordinary_one():
    model, original = twins()
    made = type(model)(model.config).eval()
    made.load_state_dict(model.state_dict())
    assert type(made) is type(original) and type(type(model.model.norm)(32)) is type(original.model.norm)
    assert_same_steps(made, original)


@pytest.mark.parametrize("name", ["rotate_half", "apply_rotary_pos_emb", "sdpa", "_apply_gate"])
def test_a_function_of_the_users_sees_every_call_and_no_other(name, monkeypatch):
    def shapes(model):
        places = {"sdpa": ALL_ATTENTION_FUNCTIONS, "_apply_gate": vars(model.model.layers[0].mlp.experts)}
        place, seen = places.get(name, vars(modeling_mixtral)), []
        own = place.get(name) or model.model.layers[0].mlp.experts._apply_gate
        with monkeypatch.context() as patches:
            spy = lambda *args, **options: seen.append(getattr(args[0], "shape", 0)) or own(*args, **options)  # noqa: E731
            patches.setitem(getattr(place, "_global_mapping", place), name, spy)
            generated(model)
        return seen

    model, original = twins()
    generated(model)
    if name == "_apply_gate":  # transformers' own loop would call it for each expert
        original = copy.deepcopy(model)
        original.model.layers[0].mlp.gate.register_forward_hook(lambda *_: None)
    assert shapes(model) == shapes(original) != []


def test_a_model_that_changes_on_every_step_is_not_traced_on_every_step(monkeypatch):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, original = twins(max_position_embeddings=12, head_dim=8, rope_parameters=rope)
    monkeypatch.setattr(steps, "Step", traces := Mock(wraps=steps.Step))
    assert_same_steps(model, original, count=24)
    assert traces.call_count < 14


def test_a_cache_is_saved_without_its_spare_room():
    model, original = twins()
    caches = [each.generate(TOKENS, max_new_tokens=3, return_dict_in_generate=True) for each in (model, original)]
    ours, theirs = (len(pickle.dumps(each.past_key_values)) for each in caches)
    assert is_replayed(model) and ours < 1.1 * theirs


def test_counters_that_move_to_shared_memory_are_followed():
    model = twins()[0]
    generated(model)
    expected = moiety.routing_stats(model, reset=True)
    for layer in model.model.layers:
        layer.mlp.gate._adapter.monitor._counts["idle_loads"].share_memory_()  # as when the model is sent to a process
    generated(model)
    assert_close(moiety.routing_stats(model), expected)
    assert is_replayed(model)


def test_weights_outlast_a_step_in_which_another_thread_replaces_them(monkeypatch):
    model, run = twins()[0], Program.run
    weight = weakref.ref(model.lm_head.weight.untyped_storage())

    def replace_and_run(program):
        model.lm_head.weight.data = model.lm_head.weight.data.clone()
        assert weight() is not None
        return run(program)

    monkeypatch.setattr(Program, "run", replace_and_run)
    generated(model, count=2)
    assert is_replayed(model) and weight() is None


def test_a_process_forked_in_the_middle_of_a_step_does_not_wait_for_it(monkeypatch):
    model = twins()[0]
    expected, (lock,) = generated(model), vars(model)[STEPS].locks.values()
    with ThreadPoolExecutor(1) as pool, lock:
        monkeypatch.setattr(os, "getpid", lambda: -1)
        assert torch.equal(pool.submit(generated, model).result(timeout=20), expected)


def test_a_processor_may_narrow_the_scores():
    def run(model):
        torch.manual_seed(0)
        narrow = [lambda _, scores: scores.bfloat16(), MinLengthLogitsProcessor(20, 2)]
        return model.generate(TOKENS, max_new_tokens=3, do_sample=True, top_k=9, top_p=0.7, logits_processor=narrow)

    assert_close(*map(run, twins()))
