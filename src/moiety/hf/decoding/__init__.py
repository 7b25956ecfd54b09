"""A step of decoding on the CPU, traced once and then replayed without Python.

`modules` decides for each call, `rehearsal` makes the trace, `guard` tells whether it still holds, and `rooms` lets the
cache grow in place.
"""

from moiety.hf.decoding.modules import Stepped, decoding_paths, step_modules

__all__ = ["Stepped", "decoding_paths", "step_modules"]
