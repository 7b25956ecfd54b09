"""A weight that stays in its stored encoding: quantised, or one tensor for each expert where the file has it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from moiety.kernels.encodings import ENCODINGS, FP8, MXFP4, MXFP4_BLOCK, PANEL, Storage, decode_integers, group_size
from moiety.kernels.weights import Parts, check_stored, header, matrix, shape_of, stacked, storage_of, transposed

aten = torch.ops.aten
_SAME_VALUES = (aten.detach.default, aten.alias.default)
_READ_ONLY = "a quantised or mapped weight cannot be changed in place; assign a new parameter"


class FrozenWeight(Tensor):
    """Looks like the tensor [E, out, in] or [out, in] that it stands for, so it can be any module's parameter.

    Moiety's kernels read the encoding itself. Any other operator gets a decoded copy, and none may write to it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, parts: Parts, is_matrix: bool = False) -> "FrozenWeight":
        shape, flipped = tuple(shape_of(parts)), storage_of(parts).transposed
        strides = (shape[1] * shape[2], *((1, shape[1]) if flipped else (shape[2], 1)))
        return Tensor._make_wrapper_subclass(
            cls, shape[is_matrix:], strides[is_matrix:], dtype=parts[0].dtype, device=parts[0].device
        )

    def __init__(self, parts: Parts, is_matrix: bool = False) -> None:
        self.parts = parts
        # torch's tracers find a subclass's tensors by name.
        vars(self).update({f"part{index}": part for index, part in enumerate(parts)})

    @staticmethod
    def of(
        encoding: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        values: Tensor | Sequence[Tensor],
        scales: Tensor | Sequence[Tensor] = (),
        block: tuple[int, int] = (128, 128),
    ) -> "FrozenWeight":
        """Wrap stored tensors without copying them. `dtype` is that of the products; `block` is for "fp8".

        `values` is one tensor, or a list with the same number for each expert, such as its gate and up matrices.
        """
        if encoding not in ENCODINGS:
            raise ValueError(f"encoding must be one of {', '.join(ENCODINGS)}; got {encoding!r}")
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise ValueError(f"a frozen weight must have shape [E, out, in] or [out, in]; got {list(shape)}")
        (experts, out, width), code = (1, *shape)[-3:], ENCODINGS.index(encoding)
        tensors = [tensor for each in (values, scales) for tensor in ([each] if isinstance(each, Tensor) else each)]
        pieces = int(len(shape) == 2) if isinstance(values, Tensor) else len(values) // experts
        block = {FP8: block, MXFP4: (1, MXFP4_BLOCK)}.get(code, (1, group_size(width)))
        storage = Storage(experts, out, width, code, pieces, *block)
        parts = [header(storage, dtype, tensors[0].device if tensors else "cpu"), *tensors]
        check_stored(f"this {encoding} weight", parts)
        return FrozenWeight(parts, len(shape) == 2)

    @property
    def encoding(self) -> str:
        return ENCODINGS[storage_of(self.parts).encoding]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    @property
    def mT(self) -> "FrozenWeight":  # type: ignore[override]
        return FrozenWeight(transposed(self.parts), self.dim() == 2)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch would take only the new shape and dtype, and keep the old numbers."""
        torch.utils.swap_tensors(self, nn.Parameter(value, False) if isinstance(self, nn.Parameter) else value.detach())

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def matrix(self, expert: int) -> Tensor:
        return matrix(self.parts, expert)

    def dequantize(self) -> Tensor:
        """A copy."""
        return stacked(self.parts)[0] if self.dim() == 2 else stacked(self.parts)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.encoding}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return [f"part{index}" for index in range(len(self.parts))], self.dim() == 2

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], is_matrix: bool, *_: Any) -> "FrozenWeight":
        return FrozenWeight([tensors[f"part{index}"] for index in range(len(tensors))], is_matrix)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, weight = kwargs or {}, args[0]
        if isinstance(weight, FrozenWeight):
            result = _without_decoding(func, weight, args[1:], kwargs)
            if result is not None:
                return return_and_correct_aliasing(func, args, kwargs, result)
        for place, schema in enumerate(func._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(schema.name)
            values = value if isinstance(value, list) else [value]
            if schema.alias_info and schema.alias_info.is_write and any(isinstance(v, FrozenWeight) for v in values):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(FrozenWeight, FrozenWeight.dequantize, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, _DecodedView.of, result) if func.is_view else result


class _DecodedView(Tensor):
    """A part of a decoded copy. It passes for a view of the weight, so a write to it would be lost unnoticed."""

    @staticmethod
    def of(values: Tensor) -> Tensor:
        return Tensor._make_subclass(_DecodedView, values) if type(values) is Tensor else values  # not a tracer's

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = (args[0] if args else kwargs.get("tensor")) if writes else kwargs.get("out")
        if isinstance(target, _DecodedView):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if args and isinstance(args[0], _DecodedView) and type(result) is Tensor and result.numel():
                is_view = result.untyped_storage() is args[0].untyped_storage()
                return result.as_subclass(_DecodedView) if is_view else result
        return result


def _without_decoding(func: Any, weight: FrozenWeight, others: Any, options: dict[str, Any]) -> Tensor | None:
    (first, *stored), is_matrix, storage = weight.parts, weight.dim() == 2, storage_of(weight.parts)
    if func in _SAME_VALUES:
        return FrozenWeight(weight.parts, is_matrix)
    if func is aten.clone.default:
        return FrozenWeight([part.clone() for part in weight.parts], is_matrix)
    if func is aten._to_copy.default and (options.get("dtype") or weight.dtype).is_floating_point:
        first = first.to(options.get("device"), options.get("dtype"))
        return FrozenWeight([first, *(part.to(first.device) for part in stored)], is_matrix)
    if func is aten.t.default or (
        func is aten.transpose.int and {d % weight.dim() - weight.dim() for d in others} == {-1, -2}
    ):
        return weight.mT
    if func is aten.select.int and not is_matrix and others[0] % 3 == 0:
        # Only this expert is decoded. It stays frozen, because a write to it would never reach the stack.
        values = weight.matrix(range(len(weight))[others[1]]).contiguous()
        return FrozenWeight.of("plain", values.shape, weight.dtype, values.float() if values.itemsize > 4 else values)
    if func is aten.embedding.default and storage.is_integer and is_matrix and not storage.transposed:
        return _rows(storage, stored[0], others[0]).to(weight.dtype)
    return None


def _rows(storage: Storage, blocks: Tensor, ids: Tensor) -> Tensor:
    """An output head often serves as the embedding too. Only these rows are decoded."""
    flat = ids.flatten()
    if flat.is_cpu and type(flat) is Tensor and ((flat < 0) | (flat >= storage.out)).any():
        raise IndexError(f"a token id lies outside the embedding's {storage.out} rows")
    rows = decode_integers(storage.encoding, blocks, (flat // PANEL, flat % PANEL))
    return rows[:, : storage.width].reshape(*ids.shape, storage.width)
