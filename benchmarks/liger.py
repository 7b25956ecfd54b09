"""`moiety bench --device cuda`, with Liger's fused MoE among the peers.

    pip install --no-deps liger-kernel==0.8.7
    python benchmarks/liger.py --shape qwen3-30b --tokens 4096 32768

Liger tunes its kernels on the first call for each shape, which is slow and is not timed.
"""

import argparse

from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

from moiety import bench
from moiety.cli.bench import show


def build(layer):
    return lambda x, ids, gates: LigerFusedMoEFunction.apply(x, layer.w_up, layer.w_down, ids.int(), gates)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", default=["qwen3-30b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 32768])
    parser.add_argument("--work", nargs="+", default=["forward", "training"])
    parser.add_argument("--routing", nargs="+", default=["even", "skewed"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    cases = bench.cases(options.shape, options.tokens, options.work, options.routing, device="cuda")
    rows = bench.measure_layers(cases, peers={"liger": bench.Peer(build)})
    show(rows, len(cases), f"bfloat16 on {bench.describe('cuda')}", as_json=options.json)


if __name__ == "__main__":
    main()
