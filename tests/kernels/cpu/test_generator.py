"""Every instruction set compiles to the instructions meant for it, whatever this processor runs."""

import re

import pytest

from moiety.kernels import backends
from moiety.kernels.activation import NAMED
from moiety.kernels.cpu import catalogue, compiler, isa
from moiety.kernels.cpu.formats import Format
from moiety.kernels.encodings import FP8, INT4, INT8, MXFP4, PLAIN
from tests.kernels.problems import problem

MULTIPLY = {"avx2": r"vfmadd\w+ps\s+.*%ymm", "neon": r"fmla(\.4s)?\s+v"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["avx512_bf16", "avx512", "avx2", "neon"])
def test_instructions(name, dtype):
    instructions = isa.INSTRUCTION_SETS[name]
    numbers = Format(instructions, dtype, dtype)
    writers = catalogue.product_writers(numbers)
    multiply = "vdpbf16ps" if numbers.depth == 2 else MULTIPLY.get(name, r"vfmadd\w+ps\s+.*%zmm")
    for kernel in ("tile6", "direct6", "outer6", f"dot{instructions.dot_rows}"):
        assert len(re.findall(multiply, compiler.assembly(instructions, {kernel: writers[kernel]}))) >= 12

    everything = compiler.assembly(instructions, writers | catalogue.activation_writers(numbers, NAMED["geglu"]))
    assert not re.search(r"^\s+(call\w*|blr?)\s", everything, re.MULTILINE), "an operation became a library call"
    assert ("%zmm" in everything) == name.startswith("avx512")


@pytest.mark.parametrize("name", isa.INSTRUCTION_SETS)
def test_instructions_for_frozen_weights(name):
    instructions = isa.INSTRUCTION_SETS[name]
    numbers = Format(instructions, "bfloat16", "bfloat16")
    multiply = {"avx512": "vpmaddwd", "avx2": "vpmaddwd", "neon": "sadalp|saddlp", "neon_dot": "sdot"}.get(
        name, "vpdpbusd"
    )
    for encoding in (INT8, INT4, MXFP4, FP8, PLAIN):
        code = compiler.assembly(instructions, catalogue.decoder_writers(numbers, encoding, "float32"))
        assert not re.search(r"^\s+(call\w*|blr?)\s", code, re.MULTILINE), "an operation became a library call"
        wanted = "vpmaddubsw" if (encoding, multiply) == (INT4, "vpmaddwd") else multiply
        assert encoding not in (INT8, INT4) or len(re.findall(wanted, code)) >= 100


def test_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CACHE", str(tmp_path))
    instructions = isa.selected()
    writers = catalogue.activation_writers(Format(instructions, "float32", "float32"), NAMED["relu"])
    compiler.load(instructions, "damaged", writers)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    assert all(compiler.load(instructions, "damaged", writers).values())
    assert file.read_bytes() == whole


def test_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("MOIETY_CPU_ISA", "sse2")
    with pytest.raises(ValueError, match="MOIETY_CPU_ISA"):
        isa.selected.__wrapped__()


def test_processor_without_vectors_uses_torch(monkeypatch):
    monkeypatch.setattr(isa, "selected", lambda: None)
    x = problem(1, 1, 1, 1, 1)["x"]
    assert backends.choose("auto", x) is backends.REFERENCE and not backends.is_tuned(x.device, x.dtype)


def test_amx_takes_only_large_bfloat16_products(monkeypatch):
    monkeypatch.setattr(isa, "has_amx", lambda: True)
    x = problem(1, 1, 1, 1, 1)["x"]
    chosen = [backends.choose("auto", *call) for call in ((x.bfloat16(), 512), (x.bfloat16(), 1), (x, 512))]
    assert [backend is backends.AMX for backend in chosen] == [True, False, False]
