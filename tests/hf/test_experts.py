"""Every experts class of the installed transformers, against its own eager loop."""

import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import moiety
from moiety.hf import layer_paths
from tests.hf.tiny import assert_same_results, operators_run

D, N, E = 20, 12, 5
DECORATED = re.compile(r"^@use_experts_implementation(?:\([^)]*\))?\n(?:@.*\n)*class (\w+)", re.MULTILINE)
SOURCES = {
    f"transformers.models.{path.parent.name}.{path.stem}": source
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if "@use_experts_implementation" in (source := path.read_text(encoding="utf-8"))
}
CLASSES = [(module, name) for module, source in SOURCES.items() for name in DECORATED.findall(source)]


class Settings:
    """Answers for any family's config. The limits are low enough for the inputs to reach."""

    _experts_implementation = "eager"

    def __init__(self, **values):
        self.__dict__.update(values)

    def __getattr__(self, name):
        for pattern, value in [
            (r"^__", None), (r"limits$", [0.9]), (r"limit_after_act", True), (r"limit|cap", 0.9), (r"alpha", 1.702),
            (r"eps", 1e-5), (r"mlp_hidden_act", "relu2"), (r"hidden_activation", "gelu_pytorch_tanh"),
            (r"_act$", "silu"), (r"num_.*experts$|routed_experts$", E), (r"intermediate|ffn", N),
            (r"hidden_size|latent_size|hidden_dim", D), (r"^use_|bias$", False),
        ]:  # fmt: skip
            if re.search(pattern, name):
                if value is not None:
                    return value
                break
        raise AttributeError(name)


def make(cls, **values):
    extra = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls.__init__).parameters else {}
    experts = cls(Settings(**values), **extra)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.3)
    return experts


def routed(tokens=9, k=3, dtype=torch.float32, ids_below=E):
    """A token may list an expert twice, and gates do not sum to 1."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, D, generator=generator).to(dtype).requires_grad_()
    gates = torch.rand(tokens, k, generator=generator).requires_grad_()
    return x, torch.randint(ids_below, (tokens, k), generator=generator), gates


def results(experts, x, ids, gates):
    y = experts(x, ids, gates)
    leaves = {"x": x, "gates": gates, **dict(experts.named_parameters())}
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.dtype)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy, materialize_grads=True)
    return {"y": y, **dict(zip(leaves, gradients, strict=True))}


def pair(cls=MixtralExperts, **values):
    original = make(cls, **values)
    return moiety.accelerate(copy.deepcopy(original)), original


def assert_same(fast, original, path):
    assert layer_paths(fast)[""] == path
    assert_same_results(results(fast, *routed()), results(original, *routed()))


def test_the_search_misses_no_class():
    assert len(CLASSES) == sum(source.count("\n@use_experts_implementation") for source in SOURCES.values()) > 40


@pytest.mark.parametrize(("module", "name"), CLASSES, ids=[name for _, name in CLASSES])
def test_every_class_matches_its_eager_loop(module, name):
    fast, original = pair(getattr(importlib.import_module(module), name))
    general = getattr(original, "has_post_expert_norm", False) or name.startswith("Inkling2")
    assert_same(fast, original, "grouped" if general else "fused")

    # Not every eager loop takes empty slots, so compare with a gate of zero.
    x, ids, gates = routed(ids_below=E + 1)
    expected = results(with_gates_masked(original, ids < E), x, ids.clamp(max=E - 1), gates)
    assert_same_results(results(fast, x, ids, gates), expected)
    assert fast(*routed(tokens=0)).shape == (0, D)


def with_gates_masked(experts, live):
    experts.register_forward_pre_hook(lambda _, args: (args[0], args[1], args[2] * live))
    return experts


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 70), st.integers(1, 6), st.sampled_from(["silu", "gelu", "gelu_new", "relu", "relu2", "mish"]))
def test_any_routing_and_activation(tokens, k, act):
    fast, original = pair(hidden_act=act)
    assert layer_paths(fast)[""] == ("grouped" if act == "mish" else "fused")
    assert_same_results(results(fast, *routed(tokens, k)), results(original, *routed(tokens, k)))


@pytest.mark.parametrize(("act", "operator"), [("silu", "moiety::expert_ffn"), ("mish", "moiety::grouped_linear")])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_with_float32_gates(act, operator, autocast):
    fast, original = pair(hidden_act=act)
    dtype = torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual, expected = (results(experts.to(dtype), *routed(dtype=dtype)) for experts in (fast, original))
        assert operator in operators_run(lambda: fast(*routed(dtype=dtype)))
    assert_same_results(actual, expected, torch.bfloat16)


def test_arguments_by_the_names_of_the_family():
    fast, _ = pair(GptOssExperts)
    x, ids, gates = routed()
    assert torch.equal(fast(x, routing_weights=gates, router_indices=ids), fast(x, ids, gates))


class ClampsFarOut(MixtralExperts):
    def _apply_gate(self, gate_up):
        return super()._apply_gate(gate_up.clamp(max=1e6))


class Doubled(MixtralExperts):
    def forward(self, *args):
        return 2 * super().forward(*args)


def test_an_overridden_gate_is_called_and_never_guessed():
    fast, _ = pair(ClampsFarOut)
    assert layer_paths(fast)[""] == "grouped"
    fast, original = pair()
    fast._apply_gate = lambda pre: 3 * original._apply_gate(pre)
    torch.testing.assert_close(fast(*routed()), 3 * original(*routed()))


@pytest.mark.parametrize("disguise", ["wraps", "new formula"])
def test_a_patched_gate_is_not_fused(monkeypatch, disguise):
    own = GptOssExperts._apply_gate

    def patched(self, pre):
        return own(self, pre).clamp(max=1.0)

    patched.__module__ = own.__module__
    monkeypatch.setattr(GptOssExperts, "_apply_gate", functools.wraps(own)(patched) if disguise == "wraps" else patched)
    assert_same(*pair(GptOssExperts), "grouped")


def test_settings_and_parameters_changed_later_are_noticed():
    both = pair(GptOssExperts)
    both[0](*routed())
    for experts in both:
        experts.limit, experts.alpha = 0.4, 1.1
        experts.down_proj = nn.Parameter(experts.down_proj.detach().flip(0))
    assert_same(*both, "fused")

    both = pair()
    for experts in both:
        experts.act_fn = ACT2FN["gelu"]
    assert_same(*both, "fused")
    for experts in both:
        experts.act_fn.register_forward_hook(lambda _, __, y: y + 1)
    assert_same(*both, "grouped")


class Quantised(torch.Tensor):
    pass


@pytest.mark.parametrize("change", ["float64", "subclass", "expert parallel"])
def test_without_a_tuned_kernel_the_module_runs_as_before(change):
    both, dtype = pair(), torch.float64 if change == "float64" else torch.float32
    for experts in both:
        experts.to(dtype)
        experts._is_expert_parallel = change == "expert parallel"
        if change == "subclass":
            experts.down_proj = nn.Parameter(experts.down_proj.detach().as_subclass(Quantised))
    assert layer_paths(both[0])[""] == "original"
    assert torch.equal(*(experts(*routed(dtype=dtype)) for experts in both))


def test_experts_with_another_forward_are_refused_by_name():
    @use_experts_implementation(experts_interface=ExpertsInterface())
    class Fp8Experts(nn.Module):
        def __init__(self, config):
            super().__init__()

    for cls in (Doubled, Fp8Experts):
        with pytest.raises(ValueError, match=f"cannot run {cls.__name__}"):
            moiety.accelerate(make(cls))
    with pytest.warns(UserWarning, match="cannot run Doubled"):
        model = moiety.accelerate(nn.ModuleList([make(Doubled), make(MixtralExperts)]))
    assert layer_paths(model) == {"0": "original", "1": "fused"}
