"""`moiety bench` for the forward pass, with AMD's zentorch among the peers.

pip install --no-deps zentorch==2.13.0.2 && pip install deprecated
python benchmarks/zentorch_layers.py --shape granite --tokens 1 512
"""

import argparse
import statistics

import torch
import zentorch  # noqa: F401  (registers its operators)

from moiety import bench
from moiety.cli.bench import show

# zentorch remembers weights by their address, so none may be freed and have its address used again.
kept = []


def build(layer):
    weights = [weight.detach().clone() for weight in layer]  # it repacks them in place
    kept.append(weights)

    def forward(x, ids, gates):
        out = torch.zeros_like(x)
        torch.ops.zentorch.zentorch_fused_moe(out, x, *weights, None, None, gates.float(), ids.int(), False, "silu")
        return out

    # Each expert is repacked when it is first used, which must not be timed.
    experts, width, _ = layer.w_down.shape
    x = layer.w_down.new_ones(experts, width)
    with torch.no_grad():
        forward(x, torch.arange(experts)[:, None], x[:, :1])
    return forward


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", default=["small", "granite"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 512, 2048])
    parser.add_argument("--routing", nargs="+", default=["even", "skewed"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    cases = bench.cases(options.shape, options.tokens, ["forward"], options.routing, options.dtype)
    rows = bench.measure_layers(cases, peers={"zentorch": bench.Peer(build, trains=False)})
    rows = show(rows, len(cases), f"{options.dtype} on {bench.describe('cpu')}", as_json=options.json)
    ratios = [row.seconds["zentorch"] / row.seconds["moiety"] for row in rows if "zentorch" in row.seconds]
    if ratios and not options.json:
        print(f"Over zentorch: geometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×")


if __name__ == "__main__":
    main()
