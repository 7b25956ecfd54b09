"""The Triton back end: the reference's operations, put together from the kernels in this folder."""

import torch
from torch import Tensor

from moiety.kernels.gpu import decode
from moiety.kernels.gpu.outer import outer
from moiety.kernels.gpu.product import Rows, multiply, multiply_and_activate, multiply_and_differentiate
from moiety.kernels.gpu.sorting import sort_slots
from moiety.kernels.gpu.tiles import Card
from moiety.kernels.gpu.tokens import clear_spare_rows, combine, gate_gradient
from moiety.kernels.grouping import Grouping
from moiety.kernels.reference import Call, Needs, Reference
from moiety.kernels.weights import Parts, is_transposed, shape_of, transposed


class Triton(Reference):
    """No method waits for the device: every grid is bounded by shapes alone."""

    def __init__(self, card: Card) -> None:
        self.card = card

    def group(self, expert_ids: Tensor, num_experts: int, max_rows: int) -> Grouping:
        return sort_slots(expert_ids, num_experts, max_rows)

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        out = multiply(self.card, Rows(rows), weight, bias, offsets)
        if offsets is not None:
            clear_spare_rows(out, offsets, self.card.processors)
        return out

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        return outer(self.card, Rows(left), Rows(right), offsets, dtype)

    def ffn_forward(self, call: Call, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        if not keep_pre and decode.suits(call):
            return decode.decode(self.card, call), None
        offsets, slots, rows = self.group(call.expert_ids, shape_of(call.w_up)[0], call.max_rows)
        x = Rows(call.x, slots, max(rows.shape[1], 1))
        hidden, pre = multiply_and_activate(self.card, x, call.w_up, call.b_up, offsets, call.activation, keep_pre)
        if pre is not None:
            clear_spare_rows(pre, offsets, self.card.processors)
        outputs = multiply(self.card, Rows(hidden), call.w_down, call.b_down, offsets)
        del hidden
        return combine(outputs, rows, call.gates.contiguous()), pre

    def ffn_backward(self, call: Call, pre: Tensor, dy: Tensor, needs: Needs) -> list[Tensor | None]:
        groups = self.group(call.expert_ids, shape_of(call.w_up)[0], call.max_rows)
        offsets, slots, rows = groups
        x_rows, dy_rows = (Rows(values.contiguous(), slots, max(rows.shape[1], 1)) for values in (call.x, dy))
        d_pre, shares, scaled = multiply_and_differentiate(
            self.card,
            dy_rows,
            transposed(call.w_down),
            offsets,
            call.activation,
            pre.contiguous(),
            call.gates.contiguous(),
            needs.w_down,
        )

        dx = d_gates = dw_up = dw_down = db_up = db_down = None
        if needs.gates:
            d_gates = gate_gradient(shares, rows, call.expert_ids, dy_rows.values, call.b_down, call.gates.dtype)
        if scaled is not None:
            dw_down = self._weight_gradient(dy_rows, Rows(scaled), offsets, call.w_down)
        del shares, scaled  # before the largest temporary, the rows of dx
        if needs.x:
            dx = combine(multiply(self.card, Rows(d_pre), transposed(call.w_up), None, offsets), rows, None)
        if needs.w_up:
            dw_up = self._weight_gradient(Rows(d_pre), x_rows, offsets, call.w_up)
        if needs.b_up:
            db_up = self.bias_gradient(d_pre, offsets, call.w_up[0].dtype)
        if needs.b_down:
            gate = Rows(groups.per_row(call.gates).to(dy.dtype)[:, None])
            db_down = outer(self.card, gate, dy_rows, offsets, call.w_down[0].dtype).squeeze(1)
        return [dx, d_gates, dw_up, dw_down, db_up, db_down]

    def _weight_gradient(self, grad: Rows, rows: Rows, offsets: Tensor, weight: Parts) -> Tensor:
        if is_transposed(weight):
            return outer(self.card, rows, grad, offsets, weight[0].dtype).mT
        return outer(self.card, grad, rows, offsets, weight[0].dtype)
