"""Small routers and layers for the tests of routing, balance and layers."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moiety

VOCABULARY = 20
ROUTERS = {
    "softmax": lambda d, E, k: moiety.TopKRouter(d, E, k),
    "raw": lambda d, E, k: moiety.TopKRouter(d, E, k, renormalize=False, bias=True, bias_on="logits"),
    "sigmoid": lambda d, E, k: moiety.TopKRouter(d, E, k, "sigmoid", scale=2.5),
    "sqrt_softplus": lambda d, E, k: moiety.TopKRouter(d, E, k, "sqrt_softplus"),
    "grouped": lambda d, E, k: moiety.TopKRouter(d, E, k, "sigmoid", groups=2, top_groups=1 + (2 * k > E)),
    "straight_through": lambda d, E, k: moiety.TopKRouter(d, E, k, straight_through=True),
    "switch": lambda d, E, k: moiety.SwitchRouter(d, E),
    "noisy": lambda d, E, k: moiety.NoisyTopKRouter(d, E, k),
    "hierarchical": lambda d, E, k: moiety.HierarchicalRouter(d, E, k + k % 2, groups=2, top_groups=2),
    "hash": lambda d, E, k: moiety.HashRouter(d, E, k, VOCABULARY),
    "balanced_hash": lambda d, E, k: moiety.HashRouter(d, E, k, VOCABULARY, range(VOCABULARY)),
    "expert_choice": lambda d, E, k: moiety.ExpertChoiceRouter(d, E, k),
    "causal_expert_choice": lambda d, E, k: moiety.ExpertChoiceRouter(d, E, k, causal=True),
}
RANDOM = ("switch", "noisy")


def any_layer(name, d=6, E=4, k=2, seed=0, **options):
    torch.manual_seed(seed)
    router = ROUTERS[name](d, E, k)
    return moiety.MoE(router, 5, **{"causal": router.causal} | options)


def transparent(E, k, kind=moiety.TopKRouter, **options):
    """A router whose logits are its input."""
    router = kind(E, E, k, **options)
    nn.init.eye_(router.weight)
    return router


def transparent_layer(E, k, balance=None, capacity=None, causal=True, **options):
    torch.manual_seed(0)
    return moiety.MoE(transparent(E, k, **options), 3, balance=balance, capacity=capacity, causal=causal)


def logits_of(*probabilities):
    return torch.tensor(probabilities).log()


def set_outputs(experts, values):
    """Make expert i's output the constant values[i]. The experts need biases."""
    with torch.no_grad():
        experts.w_down.zero_()
        experts.b_down.copy_(torch.tensor(values)[:, None])


def watch(layer):
    """A list that gets the ids and gates of each of the layer's dispatches."""
    seen = []
    layer.experts.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[1], inputs[2].detach())))
    return seen


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def loads(model, **options):
    (stats,) = moiety.routing_stats(model, **options).values()
    return stats.loads.tolist()


class Stack(nn.Module):
    """Residual layers, optionally checkpointed."""

    def __init__(self, *layers, reentrant=None):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(layers), reentrant

    def forward(self, x, mask=None):
        for layer in self.layers:
            plain = self.reentrant is None
            x = x + (layer(x, mask) if plain else checkpoint(layer, x, mask, use_reentrant=self.reentrant))
        return x
