"""Describes tensors to the compiled loops."""

from array import array
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from moiety.kernels.cpu import catalogue, threads
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import ACTIVATE, COMBINE, DIFFERENTIATE, GRANULE, STORE, Epilogue
from moiety.kernels.cpu.loops import loops
from moiety.kernels.cpu.memory import allocate
from moiety.kernels.reference import Call, Needs, Reference
from moiety.kernels.weights import Parts, is_transposed, shape_of, transposed

Groups = tuple[int, int, int]  # the fields of `layout.Groups`
Source = tuple[Tensor, int]  # a matrix, and the address of the tokens to gather from it, or 0


class _Sorted:
    """A call's slots, sorted by expert."""

    def __init__(self, sort_slots: Callable[..., int], call: Call, experts: int) -> None:
        ids, gates, rows = call.expert_ids.long().contiguous(), call.gates.float().contiguous(), call.max_rows
        self.memory = memory = torch.empty(experts + 2 + 3 * rows, dtype=torch.int64, device="cpu")
        start = memory.data_ptr()
        self.live = sort_slots(_address(ids), _address(gates), *ids.shape, experts, rows, start)
        if self.live < 0:
            Reference().group(ids, experts, rows)  # raises, and names the fault
        self.groups = (start, experts, rows)
        self.tokens = start + 8 * (experts + 2)
        self.gates = self.tokens + 16 * rows

    def slots(self) -> Tensor:
        _, experts, rows = self.groups
        return self.memory.narrow(0, experts + 2 + rows, self.live)


class Cpu(Reference):
    """Calls with an empty dimension go to the reference, so the loops never see one."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.loops = isa, loops()

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        if not (rows.numel() and weight[0].numel()):
            return super().product(rows, weight, bias, offsets)
        experts, columns, _ = shape_of(weight)
        offsets = None if offsets is None else offsets.contiguous()
        out = allocate((rows.shape[0], columns), rows.dtype)
        groups = (_address(offsets), experts, rows.shape[0])
        self._multiply(groups, (rows, 0), weight, bias, Epilogue(STORE, out.data_ptr()))
        return out

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not (left.numel() and right.numel()):
            return super().outer(left, right, offsets, dtype)
        offsets = None if offsets is None else offsets.contiguous()
        groups = (_address(offsets), 1 if offsets is None else len(offsets) - 1, len(left))
        return self._outer(groups, (left, 0), (right, 0), dtype, offsets)

    def ffn_forward(self, call: Call, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        x, activation, rows = call.x, call.activation, call.max_rows
        if not (rows and call.w_up[0].numel()):
            return super().ffn_forward(call, keep_pre)
        experts, pre_width, _ = shape_of(call.w_up)
        dtype, branches, slots = x.dtype, activation.branches, _Sorted(self.loops.sort_slots, call, experts)
        pre = allocate((rows, pre_width), dtype) if keep_pre else None
        hidden, y = allocate((slots.live or 1, pre_width // branches), dtype), allocate(x.shape, dtype)
        function = catalogue.activations(self.isa, dtype, activation)["activate"]
        activate = Epilogue(ACTIVATE, hidden.data_ptr(), function, branches, activation.interleaved, _address(pre))
        self._multiply(slots.groups, (x, slots.tokens), call.w_up, call.b_up, activate)
        combine = Epilogue(COMBINE, y.data_ptr(), gates=slots.gates, tokens=slots.tokens, token_count=x.shape[0])
        self._multiply(slots.groups, (hidden, 0), call.w_down, call.b_down, combine)
        return y, pre

    def ffn_backward(self, call: Call, pre: Tensor, dy: Tensor, needs: Needs) -> list[Tensor | None]:
        x, activation, dtype = call.x, call.activation, call.x.dtype
        if not (call.max_rows and call.w_up[0].numel()):
            return super().ffn_backward(call, pre, dy, needs)
        experts, _, width = shape_of(call.w_down)
        slots, pre, dy = _Sorted(self.loops.sort_slots, call, experts), pre.contiguous(), _unit_stride(dy)
        if not slots.live:
            return super().ffn_backward(call, pre, dy, needs)
        groups, rows, offsets = slots.groups, slots.live, slots.memory[: experts + 1]
        d_pre = allocate((rows, pre.shape[1]), dtype)
        gated_hidden = allocate((rows, width), dtype) if needs.w_down else None
        gate_terms = allocate((rows, -(-width // GRANULE)), torch.float32)
        differentiate = Epilogue(
            DIFFERENTIATE,
            d_pre.data_ptr(),
            catalogue.activations(self.isa, dtype, activation)["differentiate"],
            activation.branches,
            activation.interleaved,
            _address(pre),
            slots.gates,
            gated_hidden=_address(gated_hidden),
            gate_terms=gate_terms.data_ptr(),
        )
        self._multiply(groups, (dy, slots.tokens), transposed(call.w_down), None, differentiate)

        def weight_gradient(grad: Source, inputs: Source, weight: Parts) -> Tensor:
            if is_transposed(weight):
                return self._outer(groups, inputs, grad, weight[0].dtype, offsets).mT
            return self._outer(groups, grad, inputs, weight[0].dtype, offsets)

        def bias_gradient(factors: Tensor, grad: Source, weight: Parts) -> Tensor:
            return self._outer(groups, (factors[:, None], 0), grad, weight[0].dtype, offsets).squeeze(1)

        dx = d_gates = dw_up = dw_down = db_up = db_down = None
        if gated_hidden is not None:
            dw_down = weight_gradient((dy, slots.tokens), (gated_hidden, 0), call.w_down)
            del gated_hidden
        if needs.x:
            dx = allocate(x.shape, dtype)
            combine = Epilogue(COMBINE, dx.data_ptr(), tokens=slots.tokens, token_count=len(x))
            self._multiply(groups, (d_pre, 0), transposed(call.w_up), None, combine)
        if needs.gates:
            d_gates = allocate(call.gates.shape, torch.float32, zeroed=True)
            d_gates.view(-1).index_copy_(0, slots.slots(), gate_terms.sum(1))
            if call.b_down is not None:
                with_biases = self.product(dy.float(), [call.b_down.float()[None]], None, None)  # [T, E]
                d_gates += torch.nn.functional.pad(with_biases, (0, 1)).gather(1, call.expert_ids.long())
            d_gates = d_gates.to(call.gates.dtype)
        if needs.w_up:
            dw_up = weight_gradient((d_pre, 0), (x, slots.tokens), call.w_up)
        if needs.b_up:
            db_up = bias_gradient(x.new_ones(rows), (d_pre, 0), call.w_up)
        if needs.b_down:
            db_down = bias_gradient(call.gates.flatten()[slots.slots()].to(dtype), (dy, slots.tokens), call.w_down)
        return [dx, d_gates, dw_up, dw_down, db_up, db_down]

    def _multiply(self, groups: Groups, source: Source, weight: Parts, bias: Tensor | None, epilogue: Epilogue) -> None:
        first, rows = weight[0], _unit_stride(source[0])
        size, strides = first.element_size(), first.stride()
        if len(strides) == 3:
            table = _even_table(_address(first), strides[0] * size, groups[1])
        else:
            table = array("q", map(_address, weight))
        bias = None if bias is None else bias.contiguous()
        weights = (table.buffer_info()[0], strides[-2] * size, strides[-1] * size, first.shape[-2], _address(bias))
        kernels = catalogue.products(self.isa, rows.dtype, first.dtype)
        fields = (kernels, *groups, *_describe(rows, source[1]), *weights, *epilogue)
        threads.run(self.loops.product, fields)

    def _outer(self, groups: Groups, left: Source, right: Source, dtype: torch.dtype, offsets: Tensor | None) -> Tensor:
        a, b = _unit_stride(left[0]), _unit_stride(right[0])
        some_idle = offsets is not None and not offsets.diff().all()
        out = allocate((groups[1], a.shape[1], b.shape[1]), dtype, zeroed=some_idle)
        kernels = catalogue.products(self.isa, a.dtype, dtype)
        fields = (kernels, *groups, *_describe(a, left[1]), *_describe(b, right[1]), out.data_ptr(), some_idle)
        threads.run(self.loops.outer, fields)
        return out


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    address = tensor.data_ptr()
    if not address:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: it was freed, or sharded away")
    return address


def _unit_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _describe(matrix: Tensor, tokens: int) -> tuple[int, int, int, int]:
    """The fields of `layout.Rows`."""
    return _address(matrix), matrix.stride(0) * matrix.element_size(), matrix.shape[1], tokens


@lru_cache(4096)
def _even_table(first: int, step: int, count: int) -> array:
    return array("q", (first + step * index for index in range(count)))
