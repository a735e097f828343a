"""From a gradient to what a layer keeps of it: first how many entries, and then which."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sparsegrad_lab.sparse.history import History, with_batch
from sparsegrad_lab.sparse.picks import BY_NAME, Selection, pick_with
from sparsegrad_lab.sparse.policies import Policy
from sparsegrad_lab.sparse.ranking import Ranking


class Rule:
    """What selection knows of a layer. It is read when backward runs, which also raises Y_max."""

    policy: Policy
    depth: int
    # A float and not a buffer: `model.half()` would round a buffer, or overflow it.
    Y_max: float
    _history: History = 0.0, ()

    def current_history(self) -> History:
        """Return how Y_max came about. A Y_max that was assigned starts a new history."""
        return self._history if self._history[0] == self.Y_max else (self.Y_max, ())

    def choose(self, g: Tensor, Y: np.ndarray, ranking: Ranking, sequences: int = 0) -> Selection:
        """If g's rows are tokens, `sequences` says how many texts they form. Padding has Y = 0."""
        counts = (sequences, int(np.count_nonzero(Y)) or 1) if sequences else (len(Y), len(Y))
        return select(g, Y, self, ranking, (1, *counts))


def select(
    g: Tensor, Y: np.ndarray, rule: Rule, ranking: Ranking, divisors: Sequence[int] = (1, 1, 1)
) -> Selection:
    """What a layer keeps of the gradient g at its output, whose samples have the errors Y."""
    policy, (samples, *sizes) = rule.policy, g.shape
    pick, N = policy.pick, math.prod(sizes)
    errors = [*filter(math.isfinite, Y.tolist())]
    history, Y_max = with_batch(
        rule.current_history(), errors, divisors, policy.decay, Y.dtype.char
    )
    budget = ranking.plan_budget(Y, N, policy, Y_max, rule.depth)
    # The other picks may pool the batch, where one sample's inf or NaN leaves nothing to compare.
    can_pick = samples * N and (budget.finite or pick in ("top", "random"))
    if not can_pick or (isinstance(pick, str) and min(budget.K.tolist()) == N):
        kept = Selection(g, np.full(samples, N, np.int64), budget)
    elif isinstance(pick, str):
        kept = BY_NAME[pick](g, budget, ranking)
    else:
        kept = pick_with(pick, g, budget)
    if budget.finite:
        vars(rule).update(Y_max=history[0], _history=history)  # a module's own way is slow
    return kept
