import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moiety.hf import tuned
from tests.hf.tiny import TOKENS, assert_same_results, logits, twins
from tests.kernels.problems import assert_near

NARROW = [torch.bfloat16, torch.float16]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from(NARROW),
    emulated=st.booleans(),
    queries=st.sampled_from([1, 1, 3, 20]),
    kv_heads=st.sampled_from([1, 2, 4]),
    value_width=st.sampled_from([8, 12]),
    mask=st.sampled_from([None, "bool", "additive", "per head"]),
    position_bias=st.booleans(),
)
def test_sdpa_is_transformers_own(dtype, emulated, queries, kv_heads, value_width, mask, position_bias):
    torch.manual_seed(0)
    tensors = {
        "query": torch.randn(2, queries, 4, 8).transpose(1, 2),
        "key": torch.randn(2, kv_heads, 20, 8),
        "value": torch.randn(2, kv_heads, 20, value_width),
        "attention_mask": mask and torch.randn(2, 4 if mask == "per head" else 1, queries, 20),
        "position_bias": torch.randn(1, 4, queries, 20) if position_bias else None,
    }
    module = SimpleNamespace(training=False, num_key_value_groups=4 // kv_heads, is_causal=True)

    def run(name, to):
        arguments = {key: None if tensor is None else tensor.to(dtype).to(to) for key, tensor in tensors.items()}
        if mask == "bool":
            arguments["attention_mask"] = arguments["attention_mask"] > -0.5
        return ALL_ATTENTION_FUNCTIONS[name](module, **arguments, scaling=0.2, dropout=0.0)[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuned, "EMULATED", NARROW if emulated else ())
        actual = run("moiety_sdpa", dtype)
    assert actual.dtype == dtype and actual.is_contiguous()
    assert_near(actual, run("sdpa", torch.float64), dtype)


@pytest.fixture
def sdpa_queries(monkeypatch):
    """The dtype and rows of each query that reaches torch."""
    seen, own = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, *args, **kwargs):
        seen.append((query.dtype, query.shape[2]))
        return own(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    return seen


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_a_decoding_step_never_has_a_single_narrow_row(sdpa_queries, kv_heads):
    twins(num_key_value_heads=kv_heads)[0].bfloat16().generate(TOKENS, max_new_tokens=3, min_new_tokens=3)
    assert sdpa_queries == [(torch.bfloat16, 11)] * 2 + [(torch.bfloat16, 2)] * 4


@pytest.mark.parametrize(("emulated", "dtype"), [((), torch.bfloat16), (NARROW, torch.float32)])
def test_training_is_widened_only_where_torch_emulates(monkeypatch, sdpa_queries, emulated, dtype):
    monkeypatch.setattr(tuned, "EMULATED", emulated)
    assert logits(twins()[0].bfloat16()).dtype == torch.bfloat16
    assert sdpa_queries == [(dtype, 11)] * 2


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "llama4_text"])
def test_widened_eager_attention_keeps_the_familys_formula(monkeypatch, family):
    monkeypatch.setattr(tuned, "EMULATED", NARROW)
    results = []
    for model in twins(family, num_hidden_layers=1):
        model.half().set_attn_implementation("eager")
        (weights,) = model(TOKENS, output_attentions=True).attentions
        (gradient,) = torch.autograd.grad(weights.square().sum(), model.get_input_embeddings().weight)
        results.append({"weights": weights, "gradient": gradient})
    assert_same_results(*results, torch.float16)


def test_the_view_follows_the_config_of_its_own_model():
    model = twins()[0]
    other = copy.deepcopy(model)
    other.set_attn_implementation("eager")
    other.model.layers[0].self_attn.config.sliding_window = 5
    views = [each.model.layers[0].self_attn.config for each in (model, other)]
    assert [view._attn_implementation for view in views] == ["moiety_sdpa", "moiety_eager"]
    assert [each.config._attn_implementation for each in (model, other)] == ["sdpa", "eager"]
    assert [each.config.sliding_window for each in (model, other)] == [None, 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "causal", "calls"), [(384, True, 6), (449, True, 8), (449, False, 1)])
def test_a_short_prompt_is_attended_in_bands(sdpa_queries, dtype, length, causal, calls):
    torch.manual_seed(0)
    tensors = [torch.randn(2, heads, length, 8).to(dtype) for heads in (4, 2, 2)]
    module = SimpleNamespace(training=False, num_key_value_groups=2, is_causal=causal)
    actual, _ = ALL_ATTENTION_FUNCTIONS["moiety_sdpa"](module, *tensors, None, scaling=0.2)
    assert len(sdpa_queries) == calls
    expected, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](module, *(t.double() for t in tensors), None, scaling=0.2)
    assert_near(actual, expected, dtype)
