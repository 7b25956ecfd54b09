"""What the machine can do at best."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version

import torch
from llvmlite import binding

from moiety.bench.timing import seconds_of
from moiety.hf.loading import candidate_devices
from moiety.kernels.cpu import isa

COLD_BYTES = 512 << 20  # more than any cache holds


def describe(device_name: str) -> str:
    device = candidate_devices(device_name)[0]
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        instructions = getattr(isa.selected(), "name", "no vector kernels")
        hardware = f"{binding.get_host_cpu_name()}, {instructions}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}, transformers {version('transformers')}"


def peer_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Where the processor cannot multiply a 16-bit type, torch is so slow in it that its users take float32."""
    native = device.type != "cpu" or (dtype == torch.bfloat16 and getattr(isa.selected(), "bfloat16", False))
    return dtype if native else torch.float32


def limit_seconds(
    flops: float, weight_bytes: float, dtype: torch.dtype, device: torch.device, integer_flops: float = 0
) -> float:
    """The longer of multiplying and of reading the weights. Measured afresh, because shared machines drift.

    `integer_flops` is the part of `flops` on int8 or int4 weights, which the CPU kernels multiply as integers.
    """
    memory, instructions = _cold_memory(device), isa.selected()
    if device.type == "cpu" and instructions is not None:
        from moiety.kernels.cpu import limits

        multiplying = sum(
            amount / _best_rate(partial(limits.multiply, instructions, kind), device)
            for kind, amount in ((dtype, flops - integer_flops), (torch.int8, integer_flops))
            if amount
        )
        return max(multiplying, weight_bytes / _best_rate(lambda: limits.read(instructions, memory), device))

    square = torch.randn((8192 if device.type == "cuda" else 1024,) * 2, dtype=dtype, device=device)
    multiply = _best_rate(lambda: 2 * len(square @ square) ** 3, device)
    # A card reads this memory so quickly that the wait for one sum would be a tenth of the time.
    passes = range(32 if device.type == "cuda" else 1)
    read = _best_rate(lambda: sum(memory.nbytes * memory.sum().numel() for _ in passes), device)
    return max(flops / multiply, weight_bytes / read)


def _best_rate(work: Callable[[], int], device: torch.device) -> float:
    amount = work()
    return amount / min(seconds_of(work, device) for _ in range(3))


@cache
def _cold_memory(device: torch.device) -> torch.Tensor:
    return torch.ones(COLD_BYTES // 4, device=device)
