"""Test a router against what every router promises."""

import copy

import torch
from torch import Tensor

from moiety.routing.router import Router, Routing, spread

_TOKENS = 24


def check_router(router: Router) -> None:
    """Raise an AssertionError that names the first promise that `router` breaks. It works on a copy, on the CPU."""
    if not isinstance(router, Router):
        raise TypeError(f"router must be a moiety.Router; got {type(router).__name__}")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for training in (True, False):
            _check(copy.deepcopy(router).to("cpu", torch.float32).train(training))


def _check(router: Router) -> None:
    generator, half = torch.Generator().manual_seed(0), _TOKENS // 2
    x = torch.randn(_TOKENS, router.d_model, generator=generator, dtype=torch.float32)
    token_ids = torch.randint(getattr(router, "vocab_size", 2), (_TOKENS,), generator=generator)
    state = copy.deepcopy(router.state_dict())

    def expect(holds: bool | Tensor, promise: str) -> None:
        if not holds:
            raise AssertionError(f"{type(router).__name__} breaks a promise: {promise}")

    def route(x: Tensor, case: str, finite: bool = True, **options: Tensor) -> Routing:
        torch.default_generator.manual_seed(0)
        routing = router(x, token_ids=token_ids[: len(x)], **options)
        ids, gates, experts = routing.expert_ids, routing.gates, router.num_experts
        expect(ids.dim() == 2 and len(ids) == len(x) and gates.shape == ids.shape, "ids and gates are [T, slots]")
        expect(ids.dtype == torch.int64 and ((ids >= 0) & (ids <= experts)).all(), f"ids are int64, in range ({case})")
        live = ids < experts
        expect(spread(live, ids, experts).sum() == live.sum(), f"a token's ids are distinct ({case})")
        expect(not finite or gates.isfinite().all(), f"a finite input gives finite gates ({case})")
        expect((gates[~live] == 0).all(), f"an empty slot has a zero gate ({case})")
        for name in ("gates", "logits", "scores", "selection"):
            value = getattr(routing, name)
            expect(value is not None or name not in router.provides, f"it gives the {name} that `provides` lists")
            expect(value is None or value.dtype == torch.float32, f"{name} are float32 ({case})")
        return routing

    def same(a: Routing, b: Routing, tokens: int = _TOKENS) -> bool:
        ids = torch.equal(a.expert_ids[:tokens], b.expert_ids[:tokens])
        return ids and torch.allclose(a.gates[:tokens], b.gates[:tokens], atol=1e-6)

    original = x.clone()
    first = route(x, "random input")
    expect(torch.equal(x, original), "the input is left as it was")
    expect(same(first, route(x, "random input")), "the same input and seed give the same routes")
    route(x[:0], "no tokens")
    for scale in (1e4, 1e30):
        route(x * scale, f"inputs near {scale:g}")
    for value in (torch.nan, torch.inf):
        route(torch.full_like(x, value), f"an input of {value}", finite=False)
    tied = route(torch.zeros_like(x), "a zero input")
    if "margins" in router.provides and tied.selection is not None and tied.eligible is None:
        best = tied.selection.argsort(descending=True, stable=True)[:, : router.top_k]
        expect(torch.equal(tied.expert_ids.sort().values, best.sort().values), "ties go to the lower index")
    with torch.autocast("cpu", torch.bfloat16):
        expect(same(first, route(x, "autocast")), "autocast changes nothing")

    early = torch.arange(_TOKENS) < half
    padded = route(x, "padding", mask=early)
    expect(same(padded, route(x.where(early[:, None], torch.nan), "NaN padding", mask=early)), "padding is ignored")
    if router.causal:
        changed = route(x.where(early[:, None], 3 * x.flip(1)), "random input")
        expect(same(first, changed, half), "a later token changes no earlier route; otherwise set causal = False")
    expect(same(first, route(x, "forced ids", expert_ids=first.expert_ids)), "forcing its own choice changes nothing")

    if trainable := [parameter for parameter in router.parameters() if parameter.requires_grad]:
        loss = (first.gates * torch.randn(first.gates.shape, generator=generator)).sum()
        found = torch.autograd.grad(loss, trainable, allow_unused=True) if loss.requires_grad else ()
        gradients = [gradient for gradient in found if gradient is not None]
        expect(all(gradient.isfinite().all() for gradient in gradients), "gradients are finite")
        learns = router.straight_through or router.num_experts == 1 or any(gradient.any() for gradient in gradients)
        expect(learns, "the gates give the router a gradient")
    unchanged = (torch.equal(value, state[name]) for name, value in router.state_dict().items())
    expect(all(unchanged), "a forward pass changes no parameter or buffer")
    router.bfloat16()
    route(x.bfloat16(), "a bfloat16 model")
