"""Rounding a weight to the integer encodings, with the scales that leave the least squared error."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor

from moiety.kernels.checks import FLOATS, check_tensor, shape_error
from moiety.kernels.encodings import (
    ENCODINGS,
    INT4,
    INT4_BASE,
    INT8,
    INTEGER_ENCODINGS,
    PANEL,
    RUN,
    RUN_BYTES,
    SCALE_BYTES,
    group_bytes,
    group_size,
)
from moiety.kernels.frozen import FrozenWeight
from moiety.kernels.selection.loops import compiled

# What a group's largest magnitude is scaled to, in each trial.
_TOPS = {INT8: (127.0, 126.4, 125.8), INT4: (127.0, 118.0, 110.0)}
_INT8_RUN, _INT4_RUN = RUN_BYTES[INT8], RUN_BYTES[INT4]
_WEIGHTS_AT_ONCE = 1 << 23


def quantize(weight: Tensor, encoding: str) -> FrozenWeight:
    """`weight` [E, out, in] or [out, in] as "int8" or "int4". It works on the CPU, on a few panels at a time."""
    if encoding not in INTEGER_ENCODINGS:
        raise ValueError(f"weights must be 'int8' or 'int4'; got {encoding!r}")
    check_tensor("weight", weight, FLOATS)
    if weight.dim() not in (2, 3) or not weight.numel():
        raise shape_error("weight", weight.shape, "[E, out, in] or [out, in], with no size zero")
    code, (experts, out, width) = ENCODINGS.index(encoding), (1, *weight.shape)[-3:]
    group = group_size(width)
    blocks = np.empty((experts, -(-out // PANEL), -(-width // group), group_bytes(code, group)), np.uint8)
    stack, panels = weight.detach(), max(_WEIGHTS_AT_ONCE // (PANEL * width), torch.get_num_threads())

    def encode(rows: Tensor, target: Any) -> None:
        if not _encode(rows.numpy(), target, group, code == INT4, np.array(_TOPS[code], np.float32)):
            raise ValueError("the weight holds NaN or infinity, which integers cannot")

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for expert in range(experts):
            if isinstance(stack, FrozenWeight):
                matrix = stack.matrix(expert)
            else:
                matrix = stack[expert] if stack.dim() == 3 else stack
            for first in range(0, blocks.shape[1], panels):
                rows = matrix[first * PANEL : (first + panels) * PANEL].to("cpu", torch.float32)
                rows = F.pad(rows, (0, -width % group, 0, -len(rows) % PANEL)).contiguous()
                list(pool.map(encode, rows.split(PANEL), blocks[expert, first : first + panels, None]))
    values = torch.from_numpy(blocks if weight.dim() == 3 else blocks[0]).to(weight.device)
    return FrozenWeight.of(encoding, weight.shape, weight.dtype, values)


@njit(inline="always")
def _nearest(value: Any, low: float, high: float) -> Any:
    return min(max(np.rint(value), np.float32(low)), np.float32(high))


@njit(inline="always")
def _lowest_level(step: Any, centre: Any) -> Any:
    return np.float32(4) * centre - np.float32(8) * step + np.float32(INT4_BASE - 128)


@compiled
def _search_run(scaled: Any, first: int, settings: Any, totals: Any, work: Any) -> None:
    """Try the steps and centres near each output's range. Every inner loop runs across the panel, as vector code."""
    low, high, step, centre = work[0], work[1], work[2], work[3]
    inverse, lowest, error, best, natural = work[4], work[5], work[6], work[7], work[8]
    low[:], high[:], best[:] = np.inf, -np.inf, np.inf
    for i in range(first, first + RUN):
        for c in range(PANEL):
            low[c], high[c] = min(low[c], scaled[i, c]), max(high[c], scaled[i, c])
    for c in range(PANEL):  # the centre moves only so far, so a run that lies to one side needs wider steps
        above, below = high[c] - np.float32(60 + INT4_BASE - 128), np.float32(INT4_BASE - 128) - low[c]
        natural[c] = max((high[c] - low[c]) * np.float32(0.98 / 15), above / np.float32(7), below / np.float32(8))
    for step_shift in range(-1, 2):
        for centre_shift in range(-2, 3):
            for c in range(PANEL):
                size = step[c] = _nearest(natural[c] + np.float32(step_shift), 1, 16)
                middle = (high[c] + low[c] + size) * np.float32(1 / 8) + np.float32(
                    (128 - INT4_BASE) / 4 + centre_shift
                )
                # Every level must fit a byte.
                least = max(np.float32(2) * size - np.float32(INT4_BASE // 4), np.float32(0))
                most = min(
                    np.floor((np.float32(255 - INT4_BASE) - np.float32(7) * size) / np.float32(4)), np.float32(15)
                )
                centre[c] = _nearest(middle, least, most)
                inverse[c], lowest[c], error[c] = np.float32(1) / size, _lowest_level(size, centre[c]), 0
            for i in range(first, first + RUN):
                for c in range(PANEL):
                    above = scaled[i, c] - lowest[c]
                    miss = _nearest(above * inverse[c], 0, 15) * step[c] - above
                    error[c] += miss * miss
            for c in range(PANEL):
                setting = centre[c] * np.float32(16) + step[c] - np.float32(1)
                settings[c] = setting if error[c] < best[c] else settings[c]
                best[c] = min(best[c], error[c])
    for c in range(PANEL):
        totals[c] += best[c]


@compiled
def _encode(values: Any, blocks: Any, group: int, four_bits: bool, tops: Any) -> bool:
    """values [panels · 64, groups · group] -> blocks [panels, groups, bytes]. False if a value is not finite."""
    runs, work = group // RUN, np.empty((9, PANEL), np.float32)
    weights, scaled = np.empty((group, PANEL), np.float32), np.empty((group, PANEL), np.float32)
    settings, best_settings = np.zeros((runs, PANEL), np.float32), np.zeros((runs, PANEL), np.float32)
    lists = np.empty((6, PANEL), np.float32)
    largest, scales, inverse, errors, least, best_scales = lists[0], lists[1], lists[2], lists[3], lists[4], lists[5]
    for panel in range(blocks.shape[0]):
        for index in range(blocks.shape[1]):
            largest[:], least[:], block = 0, np.inf, blocks[panel, index]
            for c in range(PANEL):
                for i in range(group):
                    weights[i, c] = values[panel * PANEL + c, index * group + i]
            for i in range(group):
                for c in range(PANEL):
                    size = abs(weights[i, c])
                    largest[c] = max(largest[c], size) if size == size else np.float32(np.inf)
            if not np.isfinite(largest).all():
                return False

            for top in tops:
                for c in range(PANEL):  # up to the next bfloat16
                    bits = np.float32(max(largest[c] / top, np.float32(1e-37))).view(np.uint32)
                    scales[c] = np.uint32((bits + 0xFFFF) & 0xFFFF0000).view(np.float32)
                    inverse[c], errors[c] = np.float32(1) / scales[c], 0
                for i in range(group):
                    for c in range(PANEL):
                        scaled[i, c] = weights[i, c] * inverse[c]
                if four_bits:
                    for run in range(runs):
                        _search_run(scaled, run * RUN, settings[run], errors, work)
                else:
                    for i in range(group):
                        for c in range(PANEL):
                            errors[c] += (np.rint(scaled[i, c]) - scaled[i, c]) ** 2
                for c in range(PANEL):
                    error = errors[c] * (scales[c] / max(largest[c], scales[c])) ** 2
                    if error < least[c]:
                        least[c], best_scales[c], best_settings[:, c] = error, scales[c], settings[:, c]
            _write_block(block, weights, best_scales, largest, best_settings, four_bits)
    return True


@compiled
def _write_block(block: Any, weights: Any, scales: Any, largest: Any, settings: Any, four_bits: bool) -> None:
    for c in range(PANEL):
        bits = np.int32(np.float32(scales[c]).view(np.int32)) >> 16 if largest[c] else 0  # zeros stay exactly zero
        block[2 * c], block[2 * c + 1] = bits & 255, bits >> 8
    for run in range(len(settings)):
        start = SCALE_BYTES + run * (_INT4_RUN if four_bits else _INT8_RUN)
        for quad in range(4):
            for c in range(PANEL):
                setting, inverse = np.int32(settings[run, c]), np.float32(1) / scales[c]
                step = np.float32((setting & 15) + 1)
                lowest, per_step = _lowest_level(step, np.float32(setting >> 4)), np.float32(1) / step
                for i in range(4):
                    value = weights[run * RUN + 4 * quad + i, c] * inverse
                    if four_bits:
                        at = start + PANEL + (quad // 2 * PANEL + c) * 4 + i
                        code = np.int32(_nearest((value - lowest) * per_step, 0, 15))
                        block[at], block[start + c] = block[at] | code << 4 if quad % 2 else code, setting
                    else:
                        block[start + (quad * PANEL + c) * 4 + i] = np.int32(_nearest(value, -127, 127)) + 128
