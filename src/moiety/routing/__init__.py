"""Which experts each token goes to, and with what gates.

Shapes: T tokens, d model width, E experts, k slots a token. The id E marks an empty slot.
"""

from moiety.routing.capacity import Capacity
from moiety.routing.check import check_router
from moiety.routing.expert_choice import ExpertChoiceRouter
from moiety.routing.hashing import HashRouter
from moiety.routing.hierarchical import HierarchicalRouter
from moiety.routing.router import Router, Routing, Scores
from moiety.routing.tapes import record_routes, replay_routes
from moiety.routing.top_k import NoisyTopKRouter, SwitchRouter, TopKRouter
from moiety.routing.trace import Trace

__all__ = [
    "Capacity",
    "ExpertChoiceRouter",
    "HashRouter",
    "HierarchicalRouter",
    "NoisyTopKRouter",
    "Router",
    "Routing",
    "Scores",
    "SwitchRouter",
    "TopKRouter",
    "Trace",
    "check_router",
    "record_routes",
    "replay_routes",
]
