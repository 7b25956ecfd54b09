"""transformers' own layers, for benchmarks."""

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

IMPLEMENTATIONS = ("eager", "grouped_mm")


def sparse_block(w_up: Tensor, w_down: Tensor, router: Tensor, top_k: int, implementation: str) -> nn.Module:
    """A renormalised softmax router and SwiGLU experts, on these very weights. The experts are at `.experts`."""
    experts, d_model, d_expert = w_down.shape
    config = Qwen3MoeConfig(
        hidden_size=d_model,
        moe_intermediate_size=d_expert,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    weights = {"experts.gate_up_proj": w_up, "experts.down_proj": w_down, "gate.weight": router}
    block.load_state_dict(weights, assign=True)
    return block
