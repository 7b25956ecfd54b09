"""Modules that stand where a Transformer's feed-forward network was.

Shapes: T tokens, d model width, n expert width, E experts, k slots a token.
"""

from moiety.layers.dispatcher import Dispatcher
from moiety.layers.experts import Experts
from moiety.layers.moe import MoE
from moiety.layers.soft import SoftMoE

__all__ = ["Dispatcher", "Experts", "MoE", "SoftMoE"]
