import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moiety


class Cosine(moiety.Router):
    def __init__(self):
        super().__init__(6, 4, 2)
        self.centres = nn.Parameter(torch.randn(4, 6))

    def score(self, x):
        logits = F.normalize(x.float(), dim=1) @ self.centres.float().T
        return moiety.Scores(logits, logits.softmax(1))


class LooksAhead(Cosine):
    def score(self, x):
        return super().score(x - x.mean(0))


class Narrow(Cosine):
    def weigh(self, scores, expert_ids):
        return super().weigh(scores, expert_ids).to(self.centres.dtype)


class Repeats(Cosine):
    def choose(self, *arguments):
        return super().choose(*arguments)[:, [0, 0]]


class TiesToTheRight(Cosine):
    def choose(self, scores, *_):
        return scores.selection.argsort(stable=True)[:, -2:]


class Detached(Cosine):
    def weigh(self, scores, expert_ids):
        return super().weigh(scores, expert_ids).detach()


class Overflows(Cosine):
    def score(self, x):
        logits = x.float() @ self.centres.float().T
        return moiety.Scores(logits, logits.exp())


class Stateful(Cosine):
    def score(self, x):
        self.selection_bias += 1e-9
        return super().score(x)


def test_a_small_class_works_with_every_part():
    torch.manual_seed(0)
    router, state = Cosine(), torch.get_rng_state()
    moiety.check_router(router)
    assert torch.equal(state, torch.get_rng_state()) and router.centres.dtype == torch.float32
    layer = moiety.MoE(router, 3, 1, [moiety.SwitchLoss(), moiety.QuantileBalance()], moiety.Capacity(1, "reroute"))
    (layer(torch.randn(9, 6)).sum() + moiety.balance_loss(layer)).backward()
    moiety.update_balance(layer)
    assert router.centres.grad.any() and router.selection_bias.any()


@pytest.mark.parametrize(
    ("kind", "promise"),
    [
        (LooksAhead, "later token"),
        (Narrow, "float32"),
        (Repeats, "distinct"),
        (TiesToTheRight, "lower index"),
        (Detached, "gradient"),
        (Overflows, "finite gates"),
        (Stateful, "changes no parameter or buffer"),
    ],
)
def test_a_broken_promise_is_named(kind, promise):
    torch.manual_seed(0)
    with pytest.raises(AssertionError, match=promise):
        moiety.check_router(kind())
