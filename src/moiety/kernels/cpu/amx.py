"""Large bfloat16 products on a processor with AMX, where torch's own should beat any AVX-512 kernel."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moiety.kernels.cpu.memory import allocate
from moiety.kernels.gpu.grouped_mm import GroupedMM
from moiety.kernels.reference import Call
from moiety.kernels.weights import Parts, matrix, shape_of

FEWEST_ROWS = 64  # for each expert, on average


class Amx(GroupedMM):
    """The forward pass takes one expert at a time, so that everything around the products stays in the cache."""

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        return _linear(rows, weight, bias, 0) if offsets is None else super().product(rows, weight, bias, offsets)

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        bounds = [0, len(left)] if offsets is None else offsets.tolist()
        out = allocate((len(bounds) - 1, left.shape[1], right.shape[1]), left.dtype)
        for expert, (start, stop) in enumerate(pairwise(bounds)):
            torch.mm(left[start:stop].T, right[start:stop], out=out[expert])
        return out.to(dtype)

    def ffn_forward(self, call: Call, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        x, (experts, pre_width, _) = call.x, shape_of(call.w_up)
        groups = self.group(call.expert_ids, experts, call.max_rows)
        tokens, gates = groups.slots // call.gates.shape[1], groups.per_row(call.gates).float()
        y, kept = x.new_zeros(x.shape, dtype=torch.float32), x.new_zeros(call.max_rows, pre_width) if keep_pre else None
        for expert, (start, stop) in enumerate(pairwise(groups.offsets.tolist())):
            pre = _linear(x.index_select(0, tokens[start:stop]), call.w_up, call.b_up, expert)
            if kept is not None:
                kept[start:stop] = pre
            outputs = _linear(call.activation(pre), call.w_down, call.b_down, expert)
            y.index_add_(0, tokens[start:stop], outputs.float().mul_(gates[start:stop, None]))
        return y.to(x.dtype), kept


def _linear(rows: Tensor, weight: Parts, bias: Tensor | None, expert: int) -> Tensor:
    return F.linear(rows, matrix(weight, expert).to(rows.dtype), None if bias is None else bias[expert].to(rows.dtype))
