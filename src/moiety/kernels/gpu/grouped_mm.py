"""The back end on torch's `grouped_mm`.

Each step around the products is a pass over memory of its own. So, unlike in the reference, rows keep their narrow
type, change in place and are freed early, and spare rows hold anything until a caller could see them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moiety.kernels.gpu import batched, unpacking
from moiety.kernels.gpu.elementwise import activate, linearize
from moiety.kernels.grouping import Grouping, widen
from moiety.kernels.reference import Call, Needs, Reference
from moiety.kernels.weights import Parts, is_frozen, shape_of, stacked, transposed

_MAX_GROUPS = 1023  # torch's CUDA kernel sets up its groups in one thread block
_ALIGNMENT = 16  # bytes


class GroupedMM(Reference):
    """torch waits for the host itself, except in bfloat16 on Hopper and data-centre Blackwell."""

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        if offsets is None:
            return super().product(
                rows, [unpacking.unpack(weight, [0])] if is_frozen(weight) else weight, bias, offsets
            )
        return _clear_spare_rows(self._multiply(rows, weight, bias, offsets), offsets)

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        if offsets is None or not _is_supported(left, right.shape[1], offsets):
            return super().outer(left, right, offsets, dtype)
        # With both operands in row order, a group may have any number of rows.
        out = F.grouped_mm(_aligned_rows(left).T, _aligned_rows(right), offs=offsets[1:].int())
        if _skips_idle_experts(out.device):
            out.masked_fill_((offsets.diff() == 0)[:, None, None], 0)
        return out[:, : left.shape[1], : right.shape[1]].to(dtype).contiguous()

    def ffn_forward(self, call: Call, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        if not keep_pre and batched.suits(call):
            return batched.forward(call), None
        groups = self.group(call.expert_ids, shape_of(call.w_up)[0], call.max_rows)
        pre = self._multiply(call.x.index_select(0, _tokens(groups)), call.w_up, call.b_up, groups.offsets)
        hidden = activate(call.activation, pre)
        kept = _clear_spare_rows(pre, groups.offsets) if keep_pre else None
        del pre
        outputs = self._multiply(hidden, call.w_down, call.b_down, groups.offsets)
        del hidden
        return _combine(outputs, groups, call.gates), kept

    def ffn_backward(self, call: Call, pre: Tensor, dy: Tensor, needs: Needs) -> list[Tensor | None]:
        groups = self.group(call.expert_ids, shape_of(call.w_up)[0], call.max_rows)
        offsets, tokens, gate = groups.offsets, _tokens(groups), groups.per_row(call.gates).to(dy.dtype)[:, None]
        dy_rows = dy.index_select(0, tokens)
        d_hidden = self._multiply(dy_rows, transposed(call.w_down), None, offsets)  # before the gate
        hidden, through_activation = linearize(call.activation, pre)

        dx = d_gates = dw_up = dw_down = db_up = db_down = None
        if needs.gates:
            per_row = (d_hidden * hidden).sum(1, dtype=torch.promote_types(dy.dtype, torch.float32))
            if call.b_down is not None:
                with_biases = widen(dy) @ call.b_down.to(per_row.dtype).T
                per_row += with_biases[tokens, groups.expert_ids.clamp_(max=len(call.b_down) - 1)]
            d_gates = F.pad(per_row, (0, 2))[groups.rows].to(call.gates.dtype)
        d_pre = through_activation(d_hidden.mul_(gate))
        del d_hidden, through_activation
        if needs.w_down:
            dw_down = self.weight_gradient(dy_rows, hidden.mul_(gate), offsets, call.w_down)
        if needs.b_down:
            db_down = self.outer(gate, dy_rows, offsets, call.w_down[0].dtype).squeeze(1)
        del dy_rows, hidden
        if needs.x:
            dx = _combine(self._multiply(d_pre, transposed(call.w_up), None, offsets), groups, None)
        if needs.w_up:
            dw_up = self.weight_gradient(d_pre, call.x.index_select(0, tokens), offsets, call.w_up)
        if needs.b_up:
            db_up = self.bias_gradient(d_pre, offsets, call.w_up[0].dtype)
        return [dx, d_gates, dw_up, dw_down, db_up, db_down]

    def _multiply(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor) -> Tensor:
        """`product`, with anything in the spare rows."""
        if is_frozen(weight):
            return self._multiply_frozen(rows, weight, bias, offsets)
        _, width, _ = shape_of(weight)
        if not _is_supported(rows, width, offsets):
            return super().product(rows, weight, bias, offsets)
        matrices = _aligned(stacked(weight).to(rows.dtype))
        out = F.grouped_mm(_aligned_rows(rows), matrices.mT, offs=offsets[1:].int())[:, :width]
        if bias is not None:
            experts = torch.searchsorted(offsets[1:-1], torch.arange(len(rows), device=rows.device), right=True)
            out += bias.to(rows.dtype).index_select(0, experts)
        return out.contiguous()

    def _multiply_frozen(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor) -> Tensor:
        """Decodes a few experts at a time, and no idle one. For that the host must read the offsets."""
        (experts, width, depth), bounds = shape_of(weight), offsets.tolist()
        busy = [expert for expert in range(experts) if bounds[expert] < bounds[expert + 1]]
        on_device = torch.tensor(busy, dtype=torch.int64, device=rows.device)
        edges, bias = F.pad(offsets[1:][on_device], (1, 0)), None if bias is None else bias[on_device]
        out = rows.new_empty(len(rows), width)
        step = min(max(unpacking.WEIGHTS_AT_ONCE // (width * depth), 1), _MAX_GROUPS)
        for first in range(0, len(busy), step):
            some = busy[first : first + step]
            start, stop = bounds[some[0]], bounds[some[-1] + 1]
            out[start:stop] = self._multiply(
                rows[start:stop],
                [unpacking.unpack(weight, some)],
                None if bias is None else bias[first : first + step],
                edges[first : first + step + 1] - start,
            )
        return out


def _tokens(groups: Grouping) -> Tensor:
    """[R]: each row's token, and the last one for a spare row."""
    tokens, k = groups.rows.shape
    return (groups.slots // max(k, 1)).clamp_(max=tokens - 1)


def _clear_spare_rows(values: Tensor, offsets: Tensor) -> Tensor:
    return values.masked_fill_((torch.arange(len(values), device=values.device) >= offsets[-1])[:, None], 0)


def _combine(values: Tensor, groups: Grouping, gates: Tensor | None) -> Tensor:
    """`Grouping.combine` in one pass and without a copy. It may overwrite a spare row."""
    rows, count = groups.rows, len(values)
    if count < rows.numel() or not values.numel():
        return groups.combine(values, gates)
    # With a row for each slot, the last row is spare as soon as one slot is not live. It stands in for all of those.
    values[-1].masked_fill_(groups.offsets[-1] < count, 0)
    weights = values.new_ones(rows.shape) if gates is None else gates.to(values.dtype).masked_fill(rows == count, 0)
    weights.masked_fill_(rows > count, torch.nan)
    return F.embedding_bag(rows.clamp(max=count - 1), values, mode="sum", per_sample_weights=weights)


def _skips_idle_experts(device: torch.device) -> bool:
    """Whether torch may leave an idle expert's gradient unwritten, as it does on Blackwell and has done on ROCm."""
    return device.type == "cuda" and (torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] > 9)


def _is_supported(rows: Tensor, width: int, offsets: Tensor) -> bool:
    return rows.dtype != torch.float64 and rows.numel() * width > 0 and len(offsets) - 1 <= _MAX_GROUPS


def _aligned_rows(rows: Tensor) -> Tensor:
    return _aligned(rows.contiguous(), axes=1)


def _aligned(tensor: Tensor, axes: int = 2) -> Tensor:
    """The tensor if `grouped_mm` takes it as it lies, or else a copy with its last axes padded by zeros."""
    unit = _ALIGNMENT // tensor.element_size()
    shape = [*tensor.shape[:-axes], *(size + -size % unit for size in tensor.shape[-axes:])]
    dense = -2 if axes == 2 and tensor.stride(-2) == 1 else -1
    *others, _ = tensor.mT.stride() if dense == -2 else tensor.stride()
    if (
        shape == list(tensor.shape)
        and tensor.stride(dense) == 1
        and others[-1] >= shape[dense]
        and all(stride > 0 and stride % unit == 0 for stride in others)
        and tensor.data_ptr() % _ALIGNMENT == 0
    ):
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
