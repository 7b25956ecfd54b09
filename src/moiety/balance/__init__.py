"""Keep the experts' loads even, and measure them.

Shapes: T tokens, E experts, k slots a token.
"""

from moiety.balance.losses import ImportanceLoss, LoadLoss, SwitchLoss, ZLoss
from moiety.balance.model import balance_loss, routing_stats, update_balance
from moiety.balance.monitor import Method, Monitor
from moiety.balance.statistics import RoutingStats
from moiety.balance.updates import BiasBalance, QuantileBalance

__all__ = [
    "BiasBalance",
    "ImportanceLoss",
    "LoadLoss",
    "Method",
    "Monitor",
    "QuantileBalance",
    "RoutingStats",
    "SwitchLoss",
    "ZLoss",
    "balance_loss",
    "routing_stats",
    "update_balance",
]
