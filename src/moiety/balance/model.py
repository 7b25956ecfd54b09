"""What a training loop calls. Each function finds the routed layers by walking the model."""

import torch
from torch import Tensor, nn

from moiety.balance.statistics import RoutingStats
from moiety.routing.arguments import check_choice
from moiety.routing.tapes import monitored


def balance_loss(model: nn.Module) -> Tensor:
    """The sum of every layer's balance losses from the last training pass, as a float32 scalar.

    Add it to the task loss, and scale the two alike. It is zero if no layer has a loss.
    """
    pending = [monitor.pending for _, _, monitor in monitored(model)]
    if any(layer.has_unread for layer in pending):
        for layer in pending:
            if not layer.has_unread:  # this pass skipped the layer
                layer.clear()
    losses = [loss for layer in pending for loss in layer.read()]
    if not losses:
        return torch.zeros((), dtype=torch.float32, device=next((p.device for p in model.parameters()), None))
    return torch.stack([loss.to(losses[-1].device) for loss in losses]).sum()


def update_balance(model: nn.Module) -> None:
    """End a step: move the selection biases and thresholds. Call it once per optimizer step, on every rank."""
    for _, module, monitor in monitored(model):
        monitor.end_step(module)


def routing_stats(
    model: nn.Module, passes: str | None = None, *, pooled: bool = False, reset: bool = False
) -> dict[str, RoutingStats]:
    """Each routed layer's statistics since the last reset, by the layer's name.

    passes: "training" or "evaluation". The default is training, or evaluation if the layer has seen no training.
    pooled: add up all ranks, each of which must then make this call.
    """
    if passes is not None:
        check_choice("passes", passes, ("training", "evaluation"))
    return {name: monitor.stats(passes, pooled, reset) for name, _, monitor in monitored(model)}
