"""Random problems, and an oracle that shares no code with the back ends."""

import torch

import moiety

# Largest error allowed, as a share of the largest value in the exact result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DIFFERENTIABLE = ("x", "gates", "w_up", "w_down", "b_up", "b_down")


def problem(T, d, n, E, k, dtype=torch.float32, activation="swiglu", bias=False, transposed=False, empty=False,
            seed=0, device="cpu"):  # fmt: skip
    """Keyword arguments for `expert_ffn`. A token may list an expert twice, and with `empty` some slots hold E."""
    generator = torch.Generator().manual_seed(seed)
    activation = moiety.Activation.of(activation)

    def leaf(*shape, scale=1.0, flip=False):
        values = (torch.randn(*shape, generator=generator) * scale).to(device, dtype)
        return (values.mT.contiguous().mT if flip else values).requires_grad_()

    return {
        "x": leaf(T, d),
        "expert_ids": torch.randint(E + empty, (T, k), generator=generator).to(device),
        "gates": leaf(T, k),
        "w_up": leaf(E, activation.branches * n, d, scale=max(d, 1) ** -0.5, flip=transposed),
        "w_down": leaf(E, d, n, scale=max(n, 1) ** -0.5, flip=transposed),
        "activation": activation,
        "b_up": leaf(E, activation.branches * n) if bias else None,
        "b_down": leaf(E, d) if bias else None,
    }


def oracle(x, expert_ids, gates, w_up, w_down, activation, b_up, b_down, narrow=None):
    """Every expert on every token, differentiated by autograd.

    The pre-activation is stored in `narrow`, which decides on which side of a clamp or a ReLU a value falls.
    """
    pre = torch.einsum("td,end->ten", x, w_up) + (0 if b_up is None else b_up)
    if narrow is not None:
        pre = pre + (pre.to(narrow).to(pre.dtype) - pre).detach()
    outputs = torch.einsum("ten,edn->ted", activation(pre), w_down) + (0 if b_down is None else b_down)
    chosen = expert_ids[..., None] == torch.arange(len(w_up), device=x.device)
    return torch.einsum("te,ted->td", (chosen * gates[..., None]).sum(1), outputs)


def results(function, arguments, **options):
    """The output and every gradient, by name."""
    y = function(**arguments, **options)
    leaves = {name: arguments[name] for name in DIFFERENTIABLE if getattr(arguments[name], "requires_grad", False)}
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def exact_results(arguments, narrow=None):
    wide = {
        name: value.detach().double().requires_grad_(value.requires_grad)
        for name, value in arguments.items()
        if name in DIFFERENTIABLE and value is not None
    }
    return results(oracle, arguments | wide, narrow=narrow or arguments["x"].dtype)


def assert_near(actual, expected, dtype, name="value"):
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=TOLERANCE[dtype] * scale, msg=lambda text: f"{name}: {text}"
    )


def assert_matches_oracle(arguments, **options):
    actual = results(moiety.expert_ffn, arguments, **options)
    for name, expected in exact_results(arguments).items():
        assert actual[name].dtype == arguments["x" if name == "y" else name].dtype
        assert_near(actual[name], expected, arguments["x"].dtype, name)
