"""Whole layers: each router with its balance methods and statistics, beside transformers' sparse block."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moiety import balance, routing
from moiety.bench.answers import is_near
from moiety.bench.cases import Case, Layer, make_layers, make_tokens
from moiety.bench.layers import too_slow_to_train
from moiety.bench.machine import limit_seconds, peer_dtype
from moiety.bench.report import OURS, Row
from moiety.bench.timing import race
from moiety.hf.peers import IMPLEMENTATIONS, sparse_block
from moiety.kernels import expert_ffn
from moiety.layers import MoE

_VOCABULARY = 32768

# From (d, E, k) to a router and the layer's other arguments.
METHODS: dict[str, Callable[[int, int, int], tuple[routing.Router, dict[str, Any]]]] = {
    "default": lambda d, e, k: (routing.TopKRouter(d, e, k), {}),
    "losses": lambda d, e, k: (routing.TopKRouter(d, e, k), {"balance": [balance.SwitchLoss(), balance.ZLoss()]}),
    "deepseek": lambda d, e, k: (
        routing.TopKRouter(d, e, k, "sigmoid", groups=4, top_groups=2, scale=2.5),
        {"balance": [balance.BiasBalance(), balance.SwitchLoss(1e-4, scope="sequence")]},
    ),
    "quantile": lambda d, e, k: (routing.TopKRouter(d, e, k, "sigmoid"), {"balance": balance.QuantileBalance()}),
    "drop": lambda d, e, k: (routing.TopKRouter(d, e, k), {"capacity": routing.Capacity(1.0)}),
    "reroute": lambda d, e, k: (routing.TopKRouter(d, e, k), {"capacity": routing.Capacity(1.0, overflow="reroute")}),
    "switch": lambda d, e, _: (routing.SwitchRouter(d, e), {"balance": balance.SwitchLoss()}),
    "noisy": lambda d, e, k: (
        routing.NoisyTopKRouter(d, e, k),
        {"balance": [balance.ImportanceLoss(), balance.LoadLoss()]},
    ),
    "hierarchical": lambda d, e, k: (routing.HierarchicalRouter(d, e, k, groups=4, top_groups=2), {}),
    "hash": lambda d, e, k: (routing.HashRouter(d, e, k, _VOCABULARY), {}),
    "expert-choice": lambda d, e, k: (routing.ExpertChoiceRouter(d, e, k), {"causal": False}),
    "causal-choice": lambda d, e, k: (routing.ExpertChoiceRouter(d, e, k, causal=True), {}),
}


def measure_blocks(cases: Sequence[Case], methods: Sequence[str], seconds: float = 1.0) -> Iterator[Row]:
    """One row a case and method. The router decides the routes, so `Case.skewed` has no effect."""
    if unknown := set(methods) - set(METHODS):
        raise ValueError(f"layer must be all or one of {', '.join(METHODS)}; got {unknown.pop()!r}")
    for case in cases:
        layers = list(make_layers(case))
        for method in methods:
            with torch.random.fork_rng([case.device] if case.device.type == "cuda" else []):
                torch.manual_seed(0)
                row = _measure(case, method, layers, seconds)
            yield row


def _measure(case: Case, method: str, layers: list[Layer], seconds: float) -> Row:
    d, n, experts, k = case.shape
    x, (router, options) = make_tokens(case), METHODS[method](d, experts, k)
    router.to(case.device, case.dtype)
    moe = MoE(router, 1, **options).to(case.device, case.dtype).train(case.training)
    token_ids = torch.randint(_VOCABULARY, (1, case.tokens), device=case.device) if method == "hash" else None

    # What the layer hands to its experts is what `expert_ffn` alone is timed on.
    handed: list[Any] = []
    with torch.no_grad(), moe.experts.register_forward_pre_hook(lambda _, *call: handed.extend(call), with_kwargs=True):
        moe.experts.w_up, moe.experts.w_down = layers[0]
        y = moe(x[None], token_ids=token_ids)[0]
    (_, ids, gates), bound = handed[0][:3], handed[1].get("max_assignments")
    if not is_near(y, expert_ffn(x, ids, gates, *layers[0], backend="reference").detach(), case.dtype):
        raise AssertionError("Moiety's answer differs from the reference")
    gates, leaf = gates.detach().requires_grad_(), x.detach().requires_grad_()

    def step(forward: Callable[[Tensor], Tensor], x: Tensor, weights: Sequence[Tensor], more: bool = False) -> None:
        with torch.set_grad_enabled(case.training):
            y = forward(x)
        if case.training:
            outputs, gradients = [y], [x.detach().view_as(y)]
            if more and (loss := balance.balance_loss(moe)).requires_grad:
                outputs, gradients = [y, loss], [*gradients, torch.ones_like(loss)]
            torch.autograd.grad(outputs, [x, *weights], gradients, allow_unused=True)

    def whole(call: int) -> None:
        moe.experts._parameters.update(layers[call % len(layers)]._asdict())  # setattr would add to the time
        step(partial(moe, token_ids=token_ids), batch, list(moe.parameters()) if case.training else [], more=True)

    def alone(call: int) -> None:
        layer = layers[call % len(layers)]
        step(lambda x: expert_ffn(x, ids, gates, *layer, max_assignments=bound), leaf, [gates, *layer])

    batch, runs, notes = leaf[None].detach().requires_grad_(), {OURS: whole, "experts alone": alone}, {}
    if method == "default":
        dtype = peer_dtype(case.dtype, case.device)
        theirs, their_batch = [layer.to(dtype) for layer in layers], batch.detach().to(dtype).requires_grad_()

        def stock(blocks: list[nn.Module], call: int) -> None:
            block = blocks[call % len(blocks)]
            step(block, their_batch, list(block.parameters()) if case.training else [])

        for name in IMPLEMENTATIONS:
            blocks = [
                sparse_block(*layer, router.get_parameter("weight").detach().to(dtype), k, name) for layer in theirs
            ]
            if too_slow_to_train(name, case):
                notes[name] = "too slow"
            elif not _agrees(blocks[0], their_batch, y):
                notes[name] = "wrong answer"
            else:
                runs[name] = partial(stock, blocks)
    for run in runs.values():
        run(0)

    times, live = race(runs, case.device, seconds), ids[ids < experts]
    passes = 3 if case.training else 1
    flops, weight_bytes = passes * 6 * len(live) * d * n, passes * len(live.unique()) * 3 * d * n * case.dtype.itemsize
    label = {name: value for name, value in case.label.items() if name != "routing"} | {"layer": method}
    limit = limit_seconds(flops, weight_bytes, case.dtype, case.device)
    return Row(label, times, limit, flops, notes=notes, experts_seconds=times.pop("experts alone"))


@torch.no_grad()
def _agrees(block: nn.Module, x: Tensor, y: Tensor) -> bool:
    """transformers rounds its logits, so tokens near a tie may go elsewhere. The median token must agree."""
    errors = (block(x)[0].float() - y).norm(dim=1) / y.float().norm(dim=1)
    return bool(errors.median() < 0.05)
