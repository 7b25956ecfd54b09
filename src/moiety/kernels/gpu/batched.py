"""The "grouped_mm" back end's forward pass for a few tokens: copy each slot's matrices, and multiply them in a batch.

It needs no sort and half the launches, and it waits for the host on no card.
"""

import torch
from torch import Tensor

from moiety.kernels.gpu.elementwise import activate
from moiety.kernels.gpu.unpacking import unpack
from moiety.kernels.reference import Call
from moiety.kernels.weights import Parts, is_frozen, is_transposed, shape_of, stacked, storage_of

_MAX_COPIED_BYTES = 128 << 20  # copying more should take longer than the launches that it saves


def suits(call: Call) -> bool:
    experts, width, n = shape_of(call.w_down)
    slots = call.expert_ids.numel()
    copied = slots * (call.activation.branches + 1) * width * n * call.w_down[0].element_size()
    # Only the host can choose among separate tensors.
    apart = any(is_frozen(weight) and storage_of(weight).pieces for weight in (call.w_up, call.w_down))
    return 0 < copied <= _MAX_COPIED_BYTES and call.max_rows == slots <= experts and not apart


def forward(call: Call) -> Tensor:
    ids, experts = call.expert_ids.long(), shape_of(call.w_down)[0]
    chosen = ids.flatten().clamp(0, experts - 1)
    pre = _multiply(call.x, call.w_up, call.b_up, chosen)
    outputs = _multiply(activate(call.activation, pre), call.w_down, call.b_down, chosen).unflatten(0, ids.shape)
    terms = outputs * call.gates.to(torch.promote_types(outputs.dtype, torch.float32))[..., None]
    terms.masked_fill_((ids != chosen.view(ids.shape))[..., None], torch.nan)
    return terms.masked_fill_((ids == experts)[..., None], 0).sum(1).to(outputs.dtype)


def _multiply(vectors: Tensor, weight: Parts, bias: Tensor | None, chosen: Tensor) -> Tensor:
    """[slots, out], from one vector a slot or one a token."""
    if is_frozen(weight):
        matrices = unpack(weight, chosen).mT
    else:  # the copy keeps the weight's order in memory
        matrices = stacked(weight).mT[chosen] if is_transposed(weight) else stacked(weight)[chosen].mT
    rows = vectors[:, None].expand(-1, len(chosen) // len(vectors), -1).reshape(len(chosen), 1, -1)
    out = torch.bmm(rows, matrices.to(rows.dtype)).squeeze(1)
    return out if bias is None else out.add_(bias[chosen].to(rows.dtype))
