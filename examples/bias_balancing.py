"""Even out a skewed router with the selection bias alone, and plot each expert's load over time.

pip install "moiety[plot]"
python examples/bias_balancing.py loads.png
"""

import argparse
from pathlib import Path

import torch

import moiety

EXPERTS, TOP_K, TOKENS, UPDATES, WIDTH = 8, 2, 100, 50, 32


def balance() -> list[moiety.RoutingStats]:
    """The statistics before the first update and after each."""
    torch.manual_seed(0)
    router = moiety.TopKRouter(WIDTH, EXPERTS, TOP_K, score="sigmoid", bias=True)
    with torch.no_grad():
        router.bias.copy_(torch.linspace(1.5, -1.5, EXPERTS))  # the skew: expert 0 is favoured, expert 7 shunned
    layer = moiety.MoE(router, d_expert=16, balance=[moiety.BiasBalance(rate=0.01)])
    tokens, history = torch.randn(TOKENS, WIDTH), []
    for step in range(UPDATES + 1):
        if step:
            moiety.update_balance(layer)
        layer(tokens)
        history.extend(moiety.routing_stats(layer, reset=True).values())
    return history


def plot(history: list[moiety.RoutingStats], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(torch.stack([stats.loads for stats in history]), label=[f"expert {i}" for i in range(EXPERTS)])
    axes.axhline(TOKENS * TOP_K / EXPERTS, color="black", linestyle="--", linewidth=1, label="even load")
    axes.set(xlabel="bias updates", ylabel="tokens", xlim=(0, UPDATES))
    axes.set_title(f"Bias balancing: {EXPERTS} experts, top-{TOP_K}, {TOKENS} tokens")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path, nargs="?", default=Path("bias_balancing.png"))
    path = parser.parse_args().picture
    path = path if path.suffix else path.with_suffix(".png")
    if path.exists():
        parser.error(f"{path} exists; name another file")
    history = balance()
    for step in range(0, UPDATES + 1, 10):
        print(f"after {step:2} updates: loads {history[step].loads.tolist()}, CV {history[step].cv:.2f}")
    try:
        plot(history, path)
    except ModuleNotFoundError:
        parser.error('the plot needs matplotlib: pip install "moiety[plot]"')
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
