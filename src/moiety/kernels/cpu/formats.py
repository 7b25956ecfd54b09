"""How stored numbers become operands, and sums become stored numbers.

An operand is a vector of 32-bit words. A word is one float32 or, where the processor multiplies them, two bfloat16
that are neighbours along the summed dimension.
"""

from typing import NamedTuple

from llvmlite import ir

from moiety.kernels.cpu.emitter import F32, I16, I32, Value
from moiety.kernels.cpu.isa import InstructionSet

SIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


class _BFloat(ir.Type):
    """LLVM has this type, but llvmlite has no class for it."""

    def __str__(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Format(NamedTuple):
    """Numbers stored as `dtype`, in products whose rows are `row_dtype`."""

    isa: InstructionSet
    dtype: str
    row_dtype: str

    @staticmethod
    def of(isa: InstructionSet, dtype: object, row_dtype: object) -> "Format":
        """From torch's dtypes."""
        return Format(isa, str(dtype).removeprefix("torch."), str(row_dtype).removeprefix("torch."))

    @property
    def size(self) -> int:
        return SIZES[self.dtype]

    @property
    def depth(self) -> int:
        """Numbers in a word."""
        return 2 if self.isa.bfloat16 and self.row_dtype == "bfloat16" else 1

    def load(self, address: Value, lanes: int) -> Value:
        """As float32."""
        return address.load(F32, lanes) if self.size == 4 else self.widen(address.load(I16, lanes))

    def widen(self, stored: Value) -> Value:
        if self.dtype == "bfloat16":
            return (stored.cast("zext", I32) << 16).bits_as(F32)
        return stored.bits_as(ir.HalfType()).cast("fpext", F32) if self.dtype == "float16" else stored

    def narrow(self, floats: Value) -> Value:
        if self.dtype == "bfloat16":
            return self._to_bfloat16(floats)
        return floats.cast("fptrunc", ir.HalfType()).bits_as(I16) if self.dtype == "float16" else floats

    def words_along(self, address: Value) -> Value:
        """A vector of words from numbers that follow each other along the summed dimension."""
        if self.depth == 1:
            return self.load(address, self.isa.lanes)
        return self._bfloat16_run(address).bits_as(F32, self.isa.lanes)

    def words_across(self, first: Value, second: Value) -> list[Value]:
        """A panel's width of words from one row of numbers, or from two if a word holds two."""
        lanes = self.isa.lanes
        offsets = range(0, self.isa.tile_vectors * lanes * self.size, self.depth * lanes * self.size)
        if self.depth == 1:
            return [self.load(first + offset, lanes) for offset in offsets]
        runs = [(self._bfloat16_run(first + offset), self._bfloat16_run(second + offset)) for offset in offsets]
        orders = [[half * lanes + i // 2 + i % 2 * 2 * lanes for i in range(2 * lanes)] for half in (0, 1)]
        return [low.shuffle(order, high).bits_as(F32, lanes) for low, high in runs for order in orders]

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        if self.depth == 1:
            return left.times_plus(right, total)
        pairs = [words.bits_as(_BFloat(), 2 * words.lanes) for words in (left, right)]
        return total.emitter.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, *pairs)

    def _bfloat16_run(self, address: Value) -> Value:
        lanes = self.isa.lanes
        if self.size == 2:
            return address.load(I16, 2 * lanes)
        low, high = address.load(F32, lanes), (address + 4 * lanes).load(F32, lanes)
        kind = ir.VectorType(_BFloat(), 2 * lanes)
        return address.emitter.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, high, low).bits_as(I16)

    def _to_bfloat16(self, floats: Value) -> Value:
        if self.isa.bfloat16 and floats.lanes == 16:
            kind = ir.VectorType(_BFloat(), 16)
            return floats.emitter.call("llvm.x86.avx512bf16.cvtneps2bf16.512", kind, floats).bits_as(I16)
        if self.isa.bfloat16 and floats.lanes > 16:
            half = floats.lanes // 2
            low, high = (self._to_bfloat16(floats.shuffle(range(start, start + half))) for start in (0, half))
            return low.shuffle(range(2 * half), high)
        bits = floats.bits_as(I32)
        nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return nearest_even.where(floats <= floats, 0x7FC0).cast("trunc", I16)  # rounding could turn NaN into inf
