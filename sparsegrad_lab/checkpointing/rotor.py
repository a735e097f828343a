"""The cheapest schedule for unequal stages in a given memory, by dynamic programming.

After Rotor (Beaumont et al., arXiv 1911.13214). T(i, j, m) is the least cost of reversing stages
i..j in m bytes, x_i included. It is the better of the two choices in schedule.py:

    record      cost_i + T(i + 1, j, m - what stage i keeps)
    run ahead   cost_i + ... + cost_(s-1) + T(s, j, m - x_i) + T(i, s - 1, m)

That is optimal among schedules that keep a checkpoint until its backward, up to the rounding of
memory into units. We add two things that matter in PyTorch. Parameters' gradients pile up as
backward goes on. And a stage that does not keep its input (ReLU) frees it, unless the stage before
was recorded and keeps it: `pinned` tells the two cases apart.
"""

import numpy as np

from sparsegrad_lab.checkpointing.schedule import Chain, Schedule, simulate, store_all, unfold

UNITS = 500  # The table has about this many levels of memory.


class _Needs:
    """Works out the bytes that each choice needs at its tightest moment."""

    def __init__(self, chain: Chain) -> None:
        self.chain, stages = chain, chain.stages
        self.x = np.array([chain.size(i) for i in range(len(stages))])
        self.forward = self.x + [max(s.forward_peak, s.output) for s in stages]
        self.floors, self.waiting = chain.floors(), chain.waiting()

    def kept(self, i: int, pinned: int) -> int:
        """Returns the bytes that stay from the recording of stage i to its backward."""
        stage = self.chain.stages[i]
        return stage.inner + int(self.x[i]) * bool(pinned or stage.keeps_input)

    def record(self, i: int, j: int, pinned: int) -> int:
        """Returns the bytes needed to record stage i while j is next, and later to reverse it."""
        stage, kept = self.chain.stages[i], self.kept(i, pinned)
        forward = self.waiting[j] + self.forward[i]
        backward = self.floors[i] + kept - stage.inner + stage.backward_peak
        if i < len(self.x) - 1:
            return int(max(forward, backward))
        loss = kept + stage.output + self.chain.loss_peak
        return int(max(forward, backward - self.chain.held_twice, loss))

    def run_ahead(self, i: int, j: int) -> np.ndarray:
        """Returns the bytes needed to run from x_i to x_s, for each s from i + 1 to j."""
        moments = self.forward[i:j] + self.x[i] * (np.arange(i, j) > i)
        return self.waiting[j] + np.maximum.accumulate(moments)

    def cases(self, i: int) -> tuple[int, ...]:
        """Returns the values of `pinned` that make a difference to stage i."""
        stages = self.chain.stages
        return (0, 1) if i and stages[i - 1].keeps_output and not stages[i].keeps_input else (0,)

    def next_pinned(self, i: int) -> int:
        """Returns `pinned` for stage i + 1, after stage i has been recorded."""
        return self.cases(i + 1)[-1]

    def spans(self) -> list[tuple[int, int, int]]:
        """Returns every (i, j, pinned), each after those that it depends on."""
        n = len(self.x)
        return [(i, j, p) for j in range(n) for i in range(j, -1, -1) for p in self.cases(i)]


def leanest(chain: Chain) -> tuple[int, Schedule]:
    """Returns the least memory that any such schedule needs, and a schedule that needs no more."""
    needs, n = _Needs(chain), len(chain.stages)
    least, best = np.zeros((2, 2, n, n), np.int64)
    for i, j, pinned in needs.spans():
        options = np.array([needs.record(i, j, pinned)])
        if i < j:
            rest = needs.kept(i, pinned) + least[needs.next_pinned(i), i + 1, j]
            ahead, behind = needs.x[i] + least[0, i + 1 : j + 1, j], least[pinned, i, i:j]
            running_ahead = np.maximum(needs.run_ahead(i, j), np.maximum(ahead, behind))
            options = np.append(max(options[0], rest), running_ahead)
        least[pinned, i, j], best[pinned, i, j] = options.min(), i + options.argmin()

    def choose(i: int, j: int, pinned: int) -> tuple[int, int, int]:
        """Returns the cheapest choice, as `unfold` wants it. A state is (pinned, m)."""
        s = int(best[pinned, i, j])
        return s, needs.next_pinned(i) if s == i else 0, pinned

    return int(least[0, 0, n - 1]), unfold(n, choose, 0)


class _Table:
    """Holds T[pinned, i, j, m] for m up to `units`, where m counts units of `unit` bytes."""

    def __init__(self, chain: Chain, unit: float, units: int) -> None:
        self.needs, self.unit, n = _Needs(chain), unit, len(chain.stages)
        self.m = np.arange(units + 1)
        self.spent = np.cumsum([0, *(stage.cost for stage in chain.stages)])
        self.T = np.empty((2, n, n, units + 1), np.float32 if n > 128 else float)
        for i, j, pinned in self.needs.spans():
            self.T[pinned, i, j] = self.options(i, j, pinned).min(0)

    def units(self, size: float) -> int:
        """Returns the size in units, or one more than the table has if it is larger."""
        return min(round(size / self.unit), len(self.m))

    def options(self, i: int, j: int, pinned: int) -> np.ndarray:
        """Returns the cost of each choice s from i to j, in a row with a column for each m."""
        needs, T, top = self.needs, self.T, len(self.m)
        costs = np.empty((j - i + 1, top))
        costs[0] = needs.chain.stages[i].cost
        if i < j:
            kept, x = self.units(needs.kept(i, pinned)), self.units(needs.x[i])
            costs[0, :kept] = costs[1:, :x] = np.inf
            costs[0, kept:] += T[needs.next_pinned(i), i + 1, j, : top - kept]
            np.add(T[0, i + 1 : j + 1, j, : top - x], T[pinned, i, i:j, x:], out=costs[1:, x:])
            costs[1:] += (self.spent[i + 1 : j + 1] - self.spent[i])[:, None]
            needed = np.rint(needs.run_ahead(i, j) / self.unit)
            enough = int(min(needed[-1], top))  # With this much, every run ahead fits.
            costs[1:, :enough][self.m[:enough] < needed[:, None]] = np.inf
        costs[0, : self.units(needs.record(i, j, pinned))] = np.inf
        return costs

    def choose(
        self, i: int, j: int, state: tuple[int, int]
    ) -> tuple[int, tuple[int, int], tuple[int, int]]:
        needs, (pinned, m) = self.needs, state
        s = i + int(self.options(i, j, pinned)[:, m].argmin())
        if s == i:
            return i, (needs.next_pinned(i), m - self.units(needs.kept(i, pinned))), state
        return s, (0, m - self.units(needs.x[i])), state


def optimal(chain: Chain, budget: int) -> Schedule:
    """Returns the cheapest schedule whose simulated peak is within `budget`, or the leanest."""
    n = len(chain.stages)
    if simulate(store_all(n), chain).peak <= budget:
        return store_all(n)
    smallest, lean = leanest(chain)
    if smallest > budget:
        return lean
    # Sizes round to the nearest unit, so a plan may be a little over or under. Start above the
    # budget and take the first that fits when simulated exactly.
    unit = max(budget / (UNITS if n <= 128 else UNITS // 2), 1)
    table = _Table(chain, unit, round(1.04 * budget / unit) if unit > 1 else budget)
    costs = table.T[0, 0, n - 1]
    is_first_with_its_cost = np.isfinite(costs) & (costs != np.append(np.inf, costs[:-1]))
    for m in np.flatnonzero(is_first_with_its_cost)[::-1]:
        schedule = unfold(n, table.choose, (0, int(m)))
        if simulate(schedule, chain).peak <= budget:
            return schedule
    return lean


def frontier(chain: Chain, count: int) -> list[Schedule]:
    """Returns the cheapest schedules at `count` levels of memory, from one coarser table."""
    n, units = len(chain.stages), UNITS // 2
    table = _Table(chain, simulate(store_all(n), chain).peak / units, units)
    levels = np.flatnonzero(np.isfinite(table.T[0, 0, n - 1]))
    chosen = np.unique(np.linspace(levels[0], levels[-1], count).round()) if len(levels) else ()
    return [unfold(n, table.choose, (0, int(m))) for m in chosen]
