"""Counts what a composition of torch operators would cost on a GPU, where each operator is one pass over memory.

`python -m tests.kernels.gpu.traffic` prints the "grouped_mm" back end beside transformers on the Qwen3-30B shape.
"""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.moe import grouped_mm_experts_forward

from moiety.hf.peers import sparse_block
from moiety.kernels import Activation
from moiety.kernels.gpu.grouped_mm import GroupedMM
from moiety.kernels.reference import Call, Needs

GATHERS = ("index", "index_select", "_embedding_bag", "_embedding_bag_forward_only")
OVERWRITERS = ("copy_", "fill_", "index_copy_", "scatter_", "new_zeros", "new_ones", "zeros_like", "full_like")


class Cost(NamedTuple):
    moved: int  # bytes read and written
    peak: int  # bytes, beyond the arguments
    operators: int


def tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def size(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # a broadcast is read once


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held = self.moved = self.peak = self.operators = 0

    def take(self):
        cost = Cost(self.moved, self.peak, self.operators)
        self.moved, self.peak, self.operators = 0, self.held, 0
        return cost

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        outputs, given = tensors(result), [tensor.untyped_storage() for tensor in tensors((args, kwargs))]
        for storage in (output.untyped_storage() for output in outputs):
            if not any(storage is other for other in given):
                self.hold(storage.nbytes())
                weakref.finalize(storage, self.hold, -storage.nbytes())
        if outputs and not operator.is_view and "empty" not in name:
            read = [size(tensor) for tensor in tensors(args)]
            if name in GATHERS:  # a row is read as often as it is named
                read[0] = tensors(args)[1].numel() * args[0][0].nbytes
            self.moved += sum(read[name in OVERWRITERS :]) + sum(map(size, outputs))
            self.operators += 1
        return result

    def hold(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


def costs(T, d, n, E, k, backend=None):
    """Of inference, and of both passes of training, in bfloat16. Without a back end, those of transformers."""
    shapes = ((T, d), (T, k), (E, 2 * n, d), (E, d, n), (E, d))
    x, gates, w_up, w_down, router = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    ids, dy = torch.empty(T, k, dtype=torch.int64, device="meta"), torch.empty_like(x)
    if backend:
        call = Call(x, ids, gates, [w_up], [w_down], None, None, Activation(), T * k)

        def forward(training):
            return backend.ffn_forward(call, training)

        def backward(results):
            backend.ffn_backward(call, results[1], dy, Needs(*[True] * 4, False, False))
    else:
        experts = sparse_block(w_up, w_down, router, k, "grouped_mm").experts
        leaves = [x.requires_grad_(), gates.requires_grad_(), *experts.parameters()]

        def forward(training):
            with torch.set_grad_enabled(training):
                return grouped_mm_experts_forward(experts, x, ids, gates)

        def backward(y):
            torch.autograd.grad(y, leaves, dy)

    with Meter() as meter:
        forward(False)
        found = {"inference": meter.take()}
        results = forward(True)
        found["forward"] = meter.take()
        backward(results)
        return found | {"backward": meter.take()}


if __name__ == "__main__":
    for name, backend in (("moiety", GroupedMM()), ("transformers", None)):
        for work, cost in costs(32768, 2048, 768, 128, 8, backend).items():
            print(
                f"{name} {work}: moves {cost.moved / 1e9:.1f} GB, peak {cost.peak / 1e9:.1f} GB, {cost.operators} ops"
            )
