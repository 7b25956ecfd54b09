"""Activations and their derivatives as vector code, accurate to float32. LLVM drops a derivative that is not used."""

import math

from moiety.kernels.activation import Activation
from moiety.kernels.cpu.emitter import F32, I32, Value


def hidden_unit(activation: Activation, branches: list[Value]) -> tuple[Value, list[Value]]:
    """The activation of [up] or [gate, up], and its derivative by each."""
    if not activation.gated:
        value, slope = _function(activation, branches[0])
        return value, [slope]
    (gate, up), limit = branches, activation.limit
    value, slope = _function(activation, gate if limit is None or activation.clamp_after else gate.at_most(limit))
    if limit is None:
        factor = up + activation.up_offset if activation.up_offset else up
        return value * factor, [slope * factor, value]
    slope = slope.where((value if activation.clamp_after else gate) <= limit, 0)
    value = value.at_most(limit) if activation.clamp_after else value
    factor = up.at_most(limit).at_least(-limit) + activation.up_offset
    return value * factor, [slope * factor, value.where(_magnitude(up) <= limit, 0)]


def _function(activation: Activation, x: Value) -> tuple[Value, Value]:
    if activation.function == "relu":
        return x.at_least(0), x.like(1).where(x > 0, 0)
    if activation.function == "relu2":
        positive = x.at_least(0)
        return positive * positive, positive * 2
    if activation.function == "gelu":
        bell = exp(x * x * -0.5)
        # Abramowitz and Stegun 7.1.26: erfc to within 1.5e-7.
        t = 1 / _magnitude(x).times_plus(0.3275911 / math.sqrt(2), 1)
        tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * bell * 0.5
        below = tail.where(x < 0, 1 - tail)
        return x * below, (x * bell).times_plus(1 / math.sqrt(2 * math.pi), below)
    # SiLU and the tanh form of GELU are both x * sigmoid(z).
    if activation.function == "silu":
        minus_z, dz = x * -activation.slope, x.like(activation.slope)
    else:
        scale, cubic = math.sqrt(8 / math.pi), 0.044715
        minus_z, dz = x * (x * x).times_plus(-scale * cubic, -scale), (x * x).times_plus(3 * scale * cubic, scale)
    sigmoid = 1 / (exp(minus_z) + 1)
    value = x * sigmoid
    return value, (value * (1 - sigmoid)).times_plus(dz, sigmoid)


def exp(x: Value) -> Value:
    """2^n · e^r. At the bounds 2^n is exactly zero or infinite."""
    x = x.at_least(-88.0).at_most(89.0)
    shift = 1.5 * 2**23 + 127  # leaves n, rounded and with the exponent's bias, in the low bits
    shifted = x.times_plus(1 / math.log(2), shift)
    n, ln2_high = shifted - shift, 355 / 512
    r = n.times_plus(ln2_high - math.log(2), n.times_plus(-ln2_high, x))
    return _polynomial(r, [1 / math.factorial(i) for i in range(7)]) * (shifted.bits_as(I32) << 23).bits_as(F32)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _magnitude(x: Value) -> Value:
    return (x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)
