"""A counting sort of token slots by expert, and the way back."""

from moiety.kernels.cpu.intrinsics import clear, float32s, int16s, int32s, int64s

FAULT = -1


def sort_slots(ids: int, gates: int, gate_size: int, tokens: int, k: int, experts: int, max_rows: int, out: int) -> int:
    """Fill `out` with offsets [E + 2], tokens [R] and slots [R] in int64, and then gates [R] in float32.

    The gates come in float32 or bfloat16. Returns the number of live rows, or FAULT for a bad id or too many rows.
    """
    # Counts start two places up, so that filling moves each expert's start to its own place.
    offsets, row_tokens = int64s(out), out + 8 * (experts + 2)
    row_slots, row_gates = row_tokens + 8 * max_rows, row_tokens + 16 * max_rows
    clear(out, 8 * (experts + 2))
    for slot in range(tokens * k):
        expert = int64s(ids)[slot]
        if expert < 0 or expert > experts:
            return FAULT
        if expert < experts:
            offsets[expert + 2] += 1
    for expert in range(experts):
        offsets[expert + 2] += offsets[expert + 1]
    if offsets[experts + 1] > max_rows:
        return FAULT
    for token in range(tokens):
        for slot in range(token * k, (token + 1) * k):
            expert = int64s(ids)[slot]
            if expert < experts:
                row = offsets[expert + 1]
                offsets[expert + 1] = row + 1
                int64s(row_tokens)[row], int64s(row_slots)[row] = token, slot
                int32s(row_gates)[row] = int32s(gates)[slot] if gate_size == 4 else int16s(gates)[slot] << 16
    return offsets[experts]


def sum_to_slots(terms: int, width: int, slots: int, rows: int, out: int, count: int) -> None:
    """Each row of `terms`, float32 [rows, width], summed into its slot of `out`, float32 [count]."""
    clear(out, 4 * count)
    for row in range(rows):
        for term in range(row * width, (row + 1) * width):
            float32s(out)[int64s(slots)[row]] += float32s(terms)[term]
