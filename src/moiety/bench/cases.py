"""The layers to time, and their inputs."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from moiety.bench.machine import COLD_BYTES, peer_dtype
from moiety.hf.loading import DTYPES, candidate_devices
from moiety.hf.memory import free_memory


class Shape(NamedTuple):
    d: int
    n: int
    experts: int
    k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.d * self.n


SHAPES = {
    "small": Shape(256, 128, 64, 4),
    "granite": Shape(1024, 512, 32, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
    "mixtral": Shape(4096, 14336, 8, 2),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
}
_DEFAULTS = {"cpu": (["small", "granite"], [1, 16, 512]), "cuda": (["qwen3-30b"], [1, 64, 4096, 32768])}
_MOST_LAYERS = 64


class Case(NamedTuple):
    name: str
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    training: bool  # forward and backward
    skewed: bool
    tokens: int

    @property
    def flops(self) -> int:
        return (6 if self.training else 2) * self.tokens * self.shape.k * self.shape.expert_weights

    @property
    def label(self) -> dict[str, str | int]:
        work, routing = "training" if self.training else "forward", "skewed" if self.skewed else "even"
        return {"shape": self.name, "work": work, "routing": routing, "tokens": self.tokens}


def cases(
    shapes: Sequence[str] = (),
    tokens: Sequence[int] = (),
    works: Sequence[str] = (),
    routings: Sequence[str] = (),
    dtype: str = "bfloat16",
    device: str = "cpu",
) -> list[Case]:
    """Every combination. A shape is a name in SHAPES, or "d,n,E,k". Whatever is left empty takes its default."""
    place = candidate_devices(device)[0]
    if place.type not in _DEFAULTS:
        raise ValueError(f"device must be cpu or cuda; got {device!r}")
    if min(tokens, default=1) < 1:
        raise ValueError(f"tokens must be at least 1; got {min(tokens)}")
    default_shapes, default_tokens = _DEFAULTS[place.type]
    combinations = product(
        shapes or default_shapes,
        [one_of("work", work, ["forward", "training"]) == "training" for work in works] or [False, True],
        [one_of("routing", routing, ["even", "skewed"]) == "skewed" for routing in routings] or [False, True],
        tokens or default_tokens,
    )
    kind = DTYPES[one_of("dtype", dtype, [name for name in DTYPES if name != "float64"])]  # it has no kernel
    return [
        _fitting(Case(name, _shape(name), kind, place, train, skew, count)) for name, train, skew, count in combinations
    ]


def one_of(name: str, value: str, choices: list[str]) -> str:
    if value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value.lower()


def _shape(text: str) -> Shape:
    if text.lower() in SHAPES:
        return SHAPES[text.lower()]
    try:
        shape = Shape(*map(int, text.split(",")))
    except (TypeError, ValueError):
        raise ValueError(f"shape must be d,n,E,k or one of {', '.join(SHAPES)}; got {text!r}") from None
    if min(shape) < 1 or shape.k > shape.experts:
        raise ValueError(f"shape {text} needs sizes of at least 1, and k no larger than E")
    return shape


def _fitting(case: Case) -> Case:
    d, n, experts, k = case.shape
    sizes = [dtype.itemsize for dtype in {case.dtype, peer_dtype(case.dtype, case.device)}]
    weights, rows = experts * case.shape.expert_weights, case.tokens * k * (3 * d + 4 * n)
    needed = weights * sum(sizes) + max(sizes) * (2 * (weights + rows) if case.training else rows)
    free = free_memory(case.device)
    if free is not None and needed > free:
        raise MemoryError(
            f"{case.name} at {case.tokens} tokens needs about {needed / 1e9:.1f} GB for {case.label['work']}, "
            f"but {case.device} has {free / 1e9:.1f} GB free"
        )
    return case


class Layer(NamedTuple):
    w_up: Parameter
    w_down: Parameter

    def to(self, dtype: torch.dtype) -> "Layer":
        return self if dtype == self.w_up.dtype else Layer(*(Parameter(weight.detach().to(dtype)) for weight in self))


def make_layers(case: Case) -> Iterator[Layer]:
    """Enough layers that taking them in turn keeps the weights out of the cache, as a model's are."""
    d, n, experts, _ = case.shape
    count = min(-(-COLD_BYTES // (experts * case.shape.expert_weights * case.dtype.itemsize)), _MOST_LAYERS)
    generator = torch.Generator(case.device).manual_seed(0)

    def weight(out: int, width: int) -> Parameter:
        # Drawing billions of numbers would take longer than the benchmark, so experts are windows on one draw.
        pool = torch.randn(out * width + experts, generator=generator, device=case.device) / width**0.5
        return Parameter(pool.to(case.dtype).as_strided((experts, out, width), (1, width, 1)).contiguous())

    return (Layer(weight(2 * n, d), weight(d, n)) for _ in range(count))


def make_routes(case: Case) -> list[tuple[Tensor, Tensor]]:
    """(ids, gates). Skewed routing follows Zipf's law. Few tokens get many routes, so that they meet new experts."""
    generator = torch.Generator(case.device).manual_seed(1)
    odds = torch.arange(1.0, case.shape.experts + 1, device=case.device) ** -float(case.skewed)
    routes = []
    for _ in range(67 if case.tokens <= 64 else 1):
        ids = odds.expand(case.tokens, -1).multinomial(case.shape.k, generator=generator)
        routes.append((ids, torch.rand(ids.shape, generator=generator, device=case.device).softmax(1).to(case.dtype)))
    return routes


def make_tokens(case: Case) -> Tensor:
    generator = torch.Generator(case.device).manual_seed(2)
    return torch.randn(case.tokens, case.shape.d, generator=generator, device=case.device).to(case.dtype)
