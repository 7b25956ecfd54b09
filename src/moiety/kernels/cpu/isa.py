"""The instruction sets that the generator targets, and which one this processor runs."""

import os
import platform
from functools import cache
from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    architecture: str
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    tile_vectors: int  # a tile is TILE_ROWS rows by this many vectors, and fills the registers
    dot_rows: int  # rows that the dot form takes at once
    block_bytes: int  # packed weights; with the next block on its way in, they stay in L2
    bfloat16: bool = False  # multiplies pairs of bfloat16 in one instruction
    bytes_dot: bool = False  # sums four products of bytes in one instruction


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")

# Best first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512_bf16", "x86_64", (*_VNNI, "avx512bf16"), 16, 4, 6, 128 << 10, True, True),
        InstructionSet("avx512_vnni", "x86_64", _VNNI, 16, 4, 6, 128 << 10, bytes_dot=True),
        InstructionSet("avx512", "x86_64", _AVX512, 16, 4, 6, 128 << 10),
        InstructionSet("avx2_vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 2, 3, 64 << 10, bytes_dot=True),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 2, 3, 64 << 10),
        InstructionSet("neon_dot", "aarch64", ("neon", "dotprod"), 4, 4, 6, 64 << 10, bytes_dot=True),
        InstructionSet("neon", "aarch64", ("neon",), 4, 4, 6, 64 << 10),
    )
}


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_has(feature: str) -> bool:
    from llvmlite import binding  # 40 MB, which can wait until a model has loaded
    from numpy._core._multiarray_umath import __cpu_features__

    # Every AArch64 processor has NEON, and LLVM cannot list the features of some.
    if feature == "neon":
        return True
    if feature == "dotprod":
        return bool(__cpu_features__.get("ASIMDDP"))
    return bool(binding.get_host_cpu_features().get(feature))


def runnable() -> list[InstructionSet]:
    native = [isa for isa in INSTRUCTION_SETS.values() if isa.architecture == host_architecture()]
    return [isa for isa in native if all(map(host_has, isa.features))]


@cache
def selected() -> InstructionSet | None:
    """The best set that runs here, unless MOIETY_CPU_ISA names another."""
    choices = {isa.name: isa for isa in runnable()}
    name = os.environ.get("MOIETY_CPU_ISA", "").lower()
    if name and name not in choices:
        raise ValueError(f"MOIETY_CPU_ISA is {name!r}, but this processor runs only: {', '.join(choices)}")
    return choices[name] if name else next(iter(choices.values()), None)


@cache
def has_amx() -> bool:
    isa = selected()
    return isa is not None and isa.bfloat16 and host_has("amx-bf16")
