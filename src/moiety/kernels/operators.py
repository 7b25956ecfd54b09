"""The `torch.library` operators and their autograd, shared by every back end. Arguments arrive checked."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from moiety.kernels.activation import from_key
from moiety.kernels.backends import choose
from moiety.kernels.reference import Call, Needs
from moiety.kernels.weights import Parts, is_transposed, shape_of, transposed


def run_ffn(call: Call, backend: str, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
    return choose(backend, call.x, call.max_rows // shape_of(call.w_up)[0]).ffn_forward(call, keep_pre)


def run_product(rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None, backend: str) -> Tensor:
    return choose(backend, rows, rows.shape[0] // shape_of(weight)[0]).product(rows, weight, bias, offsets)


@custom_op("moiety::group", mutates_args=())
def group(expert_ids: Tensor, num_experts: int, max_rows: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    floats = expert_ids.new_empty(0, dtype=torch.float32)
    offsets, slots, rows = choose(backend, floats).group(expert_ids, num_experts, max_rows)
    return offsets, slots, rows


@group.register_fake
def _(expert_ids: Tensor, num_experts: int, max_rows: int, backend: str) -> tuple[Tensor, ...]:
    return tuple(
        expert_ids.new_empty(s, dtype=torch.int64) for s in ((num_experts + 1,), (max_rows,), expert_ids.shape)
    )


@custom_op("moiety::expert_ffn", mutates_args=())
def expert_ffn(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    w_up: list[Tensor],
    w_down: list[Tensor],
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: str,
    max_rows: int,
    backend: str,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    call = Call(x, expert_ids, gates, w_up, w_down, b_up, b_down, from_key(activation), max_rows)
    y, pre = run_ffn(call, backend, keep_pre)
    return y, x.new_empty(0, shape_of(w_up)[1]) if pre is None else pre


@expert_ffn.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, _, _, w_up, *_, max_rows, _, keep_pre = arguments
    return x.new_empty(x.shape), x.new_empty(max_rows if keep_pre else 0, shape_of(w_up)[1])


@custom_op("moiety::expert_ffn_backward", mutates_args=())
def expert_ffn_backward(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    w_up: list[Tensor],
    w_down: list[Tensor],
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: str,
    pre: Tensor,
    dy: Tensor,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    """Only the wanted gradients, because an operator cannot return None."""
    call = Call(x, expert_ids, gates, w_up, w_down, b_up, b_down, from_key(activation), len(pre))
    gradients = choose(backend, x, len(pre) // shape_of(w_up)[0]).ffn_backward(call, pre, dy, Needs(*needs))
    return [gradient for gradient in gradients if gradient is not None]


@expert_ffn_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    x, _, gates, w_up, w_down, b_up, b_down, *_, needs, _ = arguments
    wanted = [value for value, need in zip((x, gates, w_up, w_down, b_up, b_down), needs, strict=True) if need]
    return [_empty_gradient(value) if isinstance(value, list) else value.new_empty(value.shape) for value in wanted]


def _save_ffn(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, expert_ids, gates, w_up, w_down, b_up, b_down, ctx.activation, _, ctx.backend, _ = inputs
    ctx.up_parts = len(w_up)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient the size of the pre-activation with zeros
    ctx.save_for_backward(x, expert_ids, gates, b_up, b_down, output[1], *w_up, *w_down)


def _differentiate_ffn(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    x, expert_ids, gates, b_up, b_down, pre, *weights = ctx.saved_tensors
    w_up, w_down = weights[: ctx.up_parts], weights[ctx.up_parts :]
    need_x, _, need_gates, need_up, need_down, need_b_up, need_b_down = ctx.needs_input_grad[:7]
    needs = [need_x, need_gates, any(need_up), any(need_down), need_b_up, need_b_down]
    dy = torch.zeros_like(x) if dy is None else dy
    wanted = expert_ffn_backward(
        x, expert_ids, gates, w_up, w_down, b_up, b_down, ctx.activation, pre, dy, needs, ctx.backend
    )
    dx, d_gates, dw_up, dw_down, db_up, db_down = (wanted.pop(0) if need else None for need in needs)
    return dx, None, d_gates, _split(dw_up, w_up), _split(dw_down, w_down), db_up, db_down, None, None, None, None


expert_ffn.register_autograd(_differentiate_ffn, setup_context=_save_ffn)


@custom_op("moiety::grouped_linear", mutates_args=())
def grouped_linear(
    rows: Tensor, weight: list[Tensor], bias: Tensor | None, offsets: Tensor | None, backend: str
) -> Tensor:
    return run_product(rows, weight, bias, offsets, backend)


@grouped_linear.register_fake
def _(rows: Tensor, weight: Parts, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], shape_of(weight)[1])


@custom_op("moiety::weight_gradient", mutates_args=())
def weight_gradient(grad: Tensor, rows: Tensor, offsets: Tensor | None, weight: list[Tensor], backend: str) -> Tensor:
    return choose(backend, rows, len(rows) // shape_of(weight)[0]).weight_gradient(grad, rows, offsets, weight)


@weight_gradient.register_fake
def _(grad: Tensor, rows: Tensor, offsets: Tensor | None, weight: Parts, backend: str) -> Tensor:
    return _empty_gradient(weight)


@custom_op("moiety::bias_gradient", mutates_args=())
def bias_gradient(grad: Tensor, offsets: Tensor | None, dtype: torch.dtype, backend: str) -> Tensor:
    return choose(backend, grad).bias_gradient(grad, offsets, dtype)


@bias_gradient.register_fake
def _(grad: Tensor, offsets: Tensor | None, dtype: torch.dtype, backend: str) -> Tensor:
    return grad.new_empty(1 if offsets is None else offsets.shape[0] - 1, grad.shape[1], dtype=dtype)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, _, offsets, ctx.backend = inputs
    ctx.save_for_backward(rows if any(part.requires_grad for part in weight) else None, offsets, *weight)


def _differentiate_linear(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rows, offsets, *weight = ctx.saved_tensors
    need_rows, need_weight, need_bias = ctx.needs_input_grad[:3]
    d_rows = grouped_linear(grad, transposed(weight), None, offsets, ctx.backend) if need_rows else None
    d_weight = weight_gradient(grad, rows, offsets, weight, ctx.backend) if any(need_weight) else None
    d_bias = bias_gradient(grad, offsets, weight[0].dtype, ctx.backend) if need_bias else None
    return d_rows, _split(d_weight, weight), d_bias, None, None


grouped_linear.register_autograd(_differentiate_linear, setup_context=_save_linear)


def _empty_gradient(weight: Parts) -> Tensor:
    experts, out, width = shape_of(weight)
    if is_transposed(weight):
        return weight[0].new_empty(experts, width, out).mT
    return weight[0].new_empty(experts, out, width)


def _split(gradient: Tensor | None, weight: Parts) -> list[Tensor | None]:
    """A stacked gradient, in the weight's parts."""
    if gradient is None:
        return [None] * len(weight)
    return [gradient] if weight[0].dim() == 3 else list(gradient.unbind())
