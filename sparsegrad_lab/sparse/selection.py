"""From a gradient to what a layer keeps of it: first how many entries, and then which."""

import math

import numpy as np
from torch import Tensor

from sparsegrad_lab.sparse.picks import BY_NAME, Selection, pick_with
from sparsegrad_lab.sparse.policies import Policy
from sparsegrad_lab.sparse.ranking import Ranking


class Rule:
    """What selection knows of a layer. It is read when backward runs, which also raises Y_max."""

    policy: Policy
    depth: int
    # A float and not a buffer: `model.half()` would round a buffer, or overflow it.
    Y_max: float

    def choose(self, g: Tensor, Y: np.ndarray, ranking: Ranking) -> Selection:
        return select(g, Y, self, ranking)


def select(g: Tensor, Y: np.ndarray, rule: Rule, ranking: Ranking) -> Selection:
    """What a layer keeps of the gradient g at its output, whose samples have the errors Y."""
    policy, (samples, *sizes) = rule.policy, g.shape
    pick, N = policy.pick, math.prod(sizes)
    budget = ranking.plan_budget(Y, N, policy, rule.Y_max, rule.depth)
    # The other picks may pool the batch, where one sample's inf or NaN leaves nothing to compare.
    can_pick = samples * N and (budget.finite or pick in ("top", "random"))
    if not can_pick or (isinstance(pick, str) and min(budget.K.tolist()) == N):
        kept = Selection(g, np.full(samples, N, np.int64), budget)
    elif isinstance(pick, str):
        kept = BY_NAME[pick](g, budget, ranking)
    else:
        kept = pick_with(pick, g, budget)
    if budget.finite:
        object.__setattr__(rule, "Y_max", budget.Y_max)  # a module's own way is slow
    return kept
