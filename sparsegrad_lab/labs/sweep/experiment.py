"""A grid of TinyProp's three settings, over several seeds.

S_min and S_max take their values from one list. So the grid holds the fixed shares as well: they
are the points with S_min = S_max and zeta = 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, pairwise
from typing import Any, NamedTuple

import numpy as np

from sparsegrad_lab.labs._shared.calls import Call, Each, Source, call
from sparsegrad_lab.labs.sweep import recipe
from sparsegrad_lab.labs.sweep.recipe import Trial
from sparsegrad_lab.labs.sweep.stored import Trials
from sparsegrad_lab.sparse.policies import Fixed, TinyProp

SHARES, ZETAS, SEEDS = (0.01, 0.02, 0.05, 0.1, 0.3, 0.8), (0.5, 0.7, 0.9, 1.0), 3
WIDEST_GAP = 3.5  # between two fixed shares, as a factor; across more, a straight line says little


class Point(NamedTuple):
    S_min: float
    S_max: float
    zeta: float

    @property
    def is_fixed(self) -> bool:
        return self.S_min == self.S_max and self.zeta == 1

    @property
    def policy(self) -> Fixed | TinyProp:
        return Fixed(self.S_min) if self.is_fixed else TinyProp(*self)

    def __str__(self) -> str:
        numbers = ", ".join(f"{value:g}" for value in self)
        return f"Fixed({self.S_min:g})" if self.is_fixed else f"TinyProp({numbers})"


@dataclass(frozen=True)
class Grid:
    shares: tuple[float, ...] = SHARES
    zetas: tuple[float, ...] = ZETAS  # with 1 among them

    def values(self, setting: str) -> tuple[float, ...]:
        return self.zetas if setting == "zeta" else self.shares

    @property
    def points(self) -> list[Point]:
        """In the order of training: the fixed shares, and then one zeta after another."""
        pairs = list(combinations_with_replacement(self.shares, 2))
        points = [Point(*pair, zeta) for zeta in reversed(self.zetas) for pair in pairs]
        return sorted(points, key=lambda point: not point.is_fixed)

    @property
    def policies(self) -> tuple[Any, ...]:
        return None, *(point.policy for point in self.points)


def job(model: Source, data: Source, grid: Grid, epochs: int, seeds: int) -> Call[Trial]:
    number = Each("number", tuple(range(seeds)))
    if isinstance(model, Call):  # a built-in one starts from other weights with each seed
        model = model.having(number=number).named("")
    policy = Each("policy", grid.policies)
    return call(recipe.try_policy, model, data, number=number, policy=policy, epochs=epochs)


class Score(NamedTuple):
    """Means over the seeds that have been run."""

    accuracy: float
    work: float
    spread: float  # from the lowest accuracy to the highest
    seeds: int


@dataclass(frozen=True, eq=False)
class SweepResult:
    model: str
    epochs: int
    seeds: int
    is_stored: bool
    grid: Grid
    chosen: Point
    third: str  # the setting that the map leaves to its slider
    trials: Trials  # as far as they have got

    def _score(self, policy: Any) -> Score | None:
        if not (trials := self.trials[policy]):
            return None
        accuracy, work = np.array([(trial.accuracy, trial.work) for trial in trials]).T
        return Score(accuracy.mean(), work.mean(), np.ptp(accuracy), len(trials))

    @cached_property
    def dense(self) -> Score | None:
        return self._score(None)

    @cached_property
    def scores(self) -> dict[Point, Score]:
        """By work, the least first."""
        scores = ((point, self._score(point.policy)) for point in self.grid.points)
        return dict(sorted(((p, s) for p, s in scores if s), key=lambda item: item[1].work))

    @cached_property
    def front(self) -> list[Point]:
        """The Pareto front: no other point is as accurate for less work, or more so for as much."""
        front: list[Point] = []
        for point, score in sorted(self.scores.items(), key=lambda x: (x[1].work, -x[1].accuracy)):
            if not front or score.accuracy > self.scores[front[-1]].accuracy:
                front.append(point)
        return front

    def gain(self, point: Point) -> float | None:
        """In accuracy, over the line between the two fixed shares on either side of its work."""
        fixed, score = [s for p, s in self.scores.items() if p.is_fixed], self.scores[point]
        for low, high in pairwise(() if point.is_fixed else fixed):
            if low.work <= score.work < high.work <= WIDEST_GAP * low.work:
                along = math.log(score.work / low.work, high.work / low.work)
                return score.accuracy - low.accuracy - along * (high.accuracy - low.accuracy)
        return None

    def describe(self, point: Point) -> str:
        if point not in self.scores:
            return "not run yet"
        score, gain = self.scores[point], self.gain(point)
        text = f"{score.accuracy:.1%} accurate for {score.work:.1%} of the work"
        if gain is not None:
            text += f"\n{100 * gain:+z.1f} points against the fixed shares' line"
        if score.seeds > 1:
            text += f"\nits {score.seeds} seeds span {100 * score.spread:.1f} points"
        return text

    @property
    def title(self) -> str:
        done, runs = sum(map(len, self.trials.values())), self.seeds * len(self.trials)
        whose = "Stored sweep" if self.is_stored else f"Your sweep, {done} of {runs} runs"
        return f"{whose}: {self.model}, epochs {self.epochs}, seeds {self.seeds}"

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "sweep", "policy", *Point._fields, "seed", "test accuracy", "work", "on the front"
        whose = "stored" if self.is_stored else "yours"
        for point in (None, *self.grid.points):
            for seed, trial in enumerate(self.trials[point.policy if point else None]):
                settings = (str(point), *point) if point else ("dense", "", "", "")
                yield whose, *settings, seed, trial.accuracy, trial.work, point in self.front

    def __str__(self) -> str:
        # Training differs a little between processors, so only stored figures are given.
        figures = f": {self.describe(self.chosen)}" if self.is_stored else ""
        return f"{self.title}\n{self.chosen}{figures}".replace("\n", "\n  ")
