"""What a trace consists of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Untraceable(Exception):
    """The call does something that a fixed list of operators cannot repeat."""


class View(NamedTuple):
    """A tensor, without its memory. Strides and the offset count elements."""

    buffer: int  # -1 for memory that the program does not own; the offset is then the address
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Operand(NamedTuple):
    dtype: str
    strides: tuple[int, ...]


class Loop(NamedTuple):
    """All that decides a generated function. Its arguments are the addresses of the `Operand`s, the result first."""

    kind: str  # "map", "reduce" (the last axis), "gather" or "scatter"
    function: str
    shape: tuple[int, ...]
    operands: tuple[Operand | float, ...]
    indexed: tuple[int, int] = (0, 0)  # the size and stride of the axis that the last operand indexes


class Node(NamedTuple):
    views: tuple[View, ...]
    work: Loop | Callable[..., Any]  # a callable gets the `Linker`, and then the views as tensors
