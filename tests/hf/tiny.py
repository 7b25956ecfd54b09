"""Tiny models of real families, and the comparison with their unaccelerated twins."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import moiety
from tests.kernels.problems import assert_near

_COMMON = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.15, "num_experts_per_tok": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
SETTINGS = {
    "mixtral": _COMMON | {"num_local_experts": 4},
    "granitemoe": _COMMON | {"num_local_experts": 4, "tie_word_embeddings": True},
    "deepseek_v3": _COMMON | {
        "n_routed_experts": 8, "moe_intermediate_size": 12, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1,
        "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "qwen2_moe": _COMMON | {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20},
    "qwen3_moe": _COMMON | {"num_experts": 4, "moe_intermediate_size": 12},
    "minimax_m2": _COMMON | {"num_local_experts": 4, "head_dim": 8},
    "llama4_text": _COMMON | {"num_local_experts": 4, "intermediate_size_mlp": 40, "head_dim": 8},
    "gpt_oss": _COMMON | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 8, "swiglu_limit": 0.8},
    "jetmoe": _COMMON | {"num_local_experts": 4, "kv_channels": 8},
    "dbrx": {
        "vocab_size": 64, "d_model": 32, "n_heads": 4, "n_layers": 2, "initializer_range": 0.15,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "switch_transformers": {
        "vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 24, "num_heads": 4, "num_layers": 2,
        "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 4,
        "expert_capacity": 3, "decoder_start_token_id": 0,
    },
}  # fmt: skip
TOKENS = torch.randint(3, 64, (2, 11), generator=torch.Generator().manual_seed(0))


def tiny_config(family="mixtral", **changes):
    return AutoConfig.for_model(family, **copy.deepcopy(SETTINGS[family]) | changes)


def build(config):
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config, experts_implementation="eager").eval()


def tiny_model(family="mixtral", **changes):
    return build(tiny_config(family, **changes))


def twins(family="mixtral", **changes):
    """An accelerated model, and the same model as transformers runs it."""
    original = tiny_model(family, **changes)
    return moiety.accelerate(copy.deepcopy(original)), original


def logits(model):
    return model(input_ids=TOKENS, labels=TOKENS).logits


def logits_and_gradients(model):
    model.zero_grad()
    output = model(input_ids=TOKENS, labels=TOKENS)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_results(actual, expected, dtype=torch.float32):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert_near(actual[name], expected[name], dtype, name)


def assert_same_model(model, original):
    assert_same_results(logits_and_gradients(model), logits_and_gradients(original))


def operators_run(function):
    """The names of the operators that a call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}
