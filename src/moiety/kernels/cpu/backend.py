"""Describes tensors to the compiled loops."""

from array import array
from ctypes import c_int64

import torch
from torch import Tensor

from moiety.kernels.cpu import catalogue, threads
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import ACTIVATE, COMBINE, DIFFERENTIATE, GRANULE, LINE, STORE, Epilogue
from moiety.kernels.cpu.loops import Program, loops
from moiety.kernels.cpu.matrices import address_of, describe
from moiety.kernels.cpu.memory import HUGE_PAGE, allocate
from moiety.kernels.reference import Call, Needs, Reference
from moiety.kernels.weights import Parts, is_transposed, shape_of, transposed

Fields = tuple[int, ...]  # of one of the records in `layout`


class _Sorted:
    """A call's slots, sorted by expert, and after them `extra` bytes for the caller."""

    def __init__(self, cpu: "Cpu", call: Call, experts: int, extra: int = 0) -> None:
        ids, gates, rows = call.expert_ids, call.gates, call.max_rows
        if ids.dtype != torch.int64 or not ids.is_contiguous():
            ids = ids.long().contiguous()
        if gates.dtype not in (torch.bfloat16, torch.float32) or not gates.is_contiguous():
            gates = gates.float().contiguous()
        size = (8 * (experts + 2 + 3 * rows) + LINE) & -LINE
        self.memory = cpu.temporary(size + extra)
        start = self.memory.address
        self.live = cpu.sort_slots(
            address_of(ids), address_of(gates), gates.dtype.itemsize, *ids.shape, experts, rows, start
        )
        if self.live < 0:
            Reference().group(ids, experts, rows)  # raises, and names the fault
        self.groups = (start, experts, rows)
        self.tokens = start + 8 * (experts + 2)
        self.slots, self.gates, self.extra = self.tokens + 8 * rows, self.tokens + 16 * rows, start + size

    def row_gates(self) -> Tensor:
        return self.memory.tensor.view(torch.float32).narrow(0, (self.gates - self.memory.address) // 4, self.live)


class _Rows:
    """The fields of `layout.Rows`. It keeps alive the copy that a matrix with spread rows needs."""

    def __init__(self, matrix: Tensor, tokens: int = 0) -> None:
        stride, step = matrix.stride()
        if step != 1:
            matrix = matrix.contiguous()
            stride = matrix.stride(0)
        self.matrix = matrix
        self.fields = (address_of(matrix), stride * matrix.dtype.itemsize, matrix.shape[1], tokens)


class Cpu(Reference):
    """Calls with an empty dimension go to the reference, so the loops never see one."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.loops = isa, loops()

    # A forward pass does all its work through these four, so that a subclass can write it down for later.
    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return allocate(shape, dtype)

    def temporary(self, size: int) -> threads.Buffer:
        return threads.temporary(size)

    def sort_slots(self, *arguments: int) -> int:
        return self.loops.sort_slots(*arguments)

    def launch(self, job: Program, fields: Fields, table: array) -> None:
        threads.run(job, fields)

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        experts, columns, _ = shape_of(weight)
        if not (rows.numel() and columns):
            return super().product(rows, weight, bias, offsets)
        offsets = None if offsets is None else offsets.contiguous()
        out = self.allocate((rows.shape[0], columns), rows.dtype)
        groups = (address_of(offsets), experts, rows.shape[0])
        source = _Rows(rows)
        self._multiply(groups, source.fields, rows.dtype, weight, bias, Epilogue(STORE, out.data_ptr()))
        return out

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not (left.numel() and right.numel()):
            return super().outer(left, right, offsets, dtype)
        offsets = None if offsets is None else offsets.contiguous()
        groups = (address_of(offsets), 1 if offsets is None else len(offsets) - 1, len(left))
        return self._outer(groups, _Rows(left), _Rows(right), dtype)

    def ffn_forward(self, call: Call, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        x, activation, rows = call.x, call.activation, call.max_rows
        experts, pre_width, width = shape_of(call.w_up)
        if not (rows and pre_width and width):
            return super().ffn_forward(call, keep_pre)
        dtype, branches, shape = x.dtype, activation.branches, x.shape
        hidden_stride = pre_width // branches * dtype.itemsize
        slots = _Sorted(self, call, experts, extra=rows * hidden_stride)
        y, pre = self.allocate(shape, dtype), allocate((rows, pre_width), dtype) if keep_pre else None
        function = catalogue.activations(self.isa, dtype, activation.key)["activate"]
        activate = Epilogue(ACTIVATE, slots.extra, function, branches, activation.interleaved, address_of(pre))
        tokens, hidden = _Rows(x, slots.tokens), (slots.extra, hidden_stride, pre_width // branches, 0)
        self._multiply(slots.groups, tokens.fields, dtype, call.w_up, call.b_up, activate)
        combine = Epilogue(COMBINE, y.data_ptr(), gates=slots.gates, tokens=slots.tokens, token_count=shape[0])
        self._multiply(slots.groups, hidden, dtype, call.w_down, call.b_down, combine)
        return y, pre

    def ffn_backward(self, call: Call, pre: Tensor, dy: Tensor, needs: Needs) -> list[Tensor | None]:
        x, activation, dtype = call.x, call.activation, call.x.dtype
        if not (call.max_rows and all(shape_of(call.w_up))):
            return super().ffn_backward(call, pre, dy, needs)
        experts, _, width = shape_of(call.w_down)
        granules, pre = -(-width // GRANULE), pre.contiguous()
        slots = _Sorted(self, call, experts, extra=4 * granules * call.max_rows)
        if not slots.live:
            return super().ffn_backward(call, pre, dy, needs)
        groups, rows = slots.groups, slots.live
        d_pre, dy_rows = allocate((rows, pre.shape[1]), dtype), _Rows(dy, slots.tokens)
        gated_hidden = allocate((rows, width), dtype) if needs.w_down else None
        differentiate = Epilogue(
            DIFFERENTIATE,
            d_pre.data_ptr(),
            catalogue.activations(self.isa, dtype, activation.key)["differentiate"],
            activation.branches,
            activation.interleaved,
            address_of(pre),
            slots.gates,
            gated_hidden=address_of(gated_hidden),
            gate_terms=slots.extra,
        )
        self._multiply(groups, dy_rows.fields, dtype, transposed(call.w_down), None, differentiate)

        def weight_gradient(grad: _Rows, inputs: _Rows, weight: Parts) -> Tensor:
            if is_transposed(weight):
                return self._outer(groups, inputs, grad, weight[0].dtype).mT
            return self._outer(groups, grad, inputs, weight[0].dtype)

        def bias_gradient(factors: Tensor, grad: _Rows, weight: Parts) -> Tensor:
            return self._outer(groups, _Rows(factors[:, None]), grad, weight[0].dtype).squeeze(1)

        dx = d_gates = dw_up = dw_down = db_up = db_down = None
        if gated_hidden is not None:
            dw_down = weight_gradient(dy_rows, _Rows(gated_hidden), call.w_down)
            del gated_hidden
        if needs.x:
            dx = allocate(x.shape, dtype)
            combine = Epilogue(COMBINE, dx.data_ptr(), tokens=slots.tokens, token_count=len(x))
            self._multiply(groups, _Rows(d_pre).fields, dtype, transposed(call.w_up), None, combine)
        if needs.gates:
            d_gates = allocate(call.gates.shape, torch.float32)
            self.loops.sum_to_slots(slots.extra, granules, slots.slots, rows, d_gates.data_ptr(), d_gates.numel())
            if call.b_down is not None:
                with_biases = self.product(dy.float(), [call.b_down.float()[None]], None, None)  # [T, E]
                d_gates += torch.nn.functional.pad(with_biases, (0, 1)).gather(1, call.expert_ids.long())
            d_gates = d_gates.to(call.gates.dtype)
        if needs.w_up:
            dw_up = weight_gradient(_Rows(d_pre), _Rows(x, slots.tokens), call.w_up)
        if needs.b_up:
            db_up = bias_gradient(x.new_ones(rows), _Rows(d_pre), call.w_up)
        if needs.b_down:
            db_down = bias_gradient(slots.row_gates().to(dtype), dy_rows, call.w_down)
        return [dx, d_gates, dw_up, dw_down, db_up, db_down]

    def _multiply(
        self, groups: Fields, rows: Fields, dtype: torch.dtype, weight: Parts, bias: Tensor | None, epilogue: Epilogue
    ) -> None:
        bias = None if bias is None else bias.contiguous()
        halves = epilogue.mode == ACTIVATE and epilogue.branches == 2 and not epilogue.interleaved
        matrices = describe(self.isa, weight, bias, dtype, halves)
        self.launch(self.loops.product, (matrices.kernels, *groups, *rows, *matrices.fields, *epilogue), matrices.table)

    def _outer(self, groups: Fields, left: _Rows, right: _Rows, dtype: torch.dtype) -> Tensor:
        offsets, experts, _ = groups
        busy = len(set((c_int64 * (experts + 1)).from_address(offsets))) - 1 if offsets else 1
        # Untouched pages are zero for nothing, but touching one costs more than clearing several used ones.
        size = left.fields[2] * right.fields[2] * dtype.itemsize
        mostly_idle = 4 * busy * (size + max(size, HUGE_PAGE)) <= experts * size
        out = allocate((experts, left.fields[2], right.fields[2]), dtype, zeroed=mostly_idle)
        kernels = catalogue.products(self.isa, left.matrix.dtype, dtype)
        threads.run(self.loops.outer, (kernels, *groups, *left.fields, *right.fields, out.data_ptr(), mostly_idle))
        return out
