"""A grid of TinyProp's three settings, over several seeds.

S_min and S_max take their values from one list. So the grid holds the fixed shares as well: they
are the points with S_min = S_max and zeta = 1.
"""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from torch import nn

from sparsegrad_lab.labs._shared.calls import Cache, Call, Each, Source, call
from sparsegrad_lab.labs._shared.recipe import Data
from sparsegrad_lab.labs._shared.results import Settings, SlowResult, Table
from sparsegrad_lab.labs._shared.workload import for_each_seed
from sparsegrad_lab.labs.sweep import stored
from sparsegrad_lab.labs.sweep.recipe import PolicyRun, try_policy
from sparsegrad_lab.sparse.policies import Fixed, TinyProp

SHARES, ZETAS, SEEDS = (0.01, 0.02, 0.05, 0.1, 0.3, 0.8), (0.5, 0.7, 0.9, 1.0), 3
WIDEST_GAP = 3.5  # between two fixed shares, as a factor; across more, a straight line says little
MAPS = {"S_min × S_max": "zeta", "S_min × zeta": "S_max", "S_max × zeta": "S_min"}  # and the third


class Point(NamedTuple):
    """One setting of TinyProp."""

    S_min: float
    S_max: float
    zeta: float

    @property
    def is_fixed(self) -> bool:
        return self.S_min == self.S_max and self.zeta == 1

    def __str__(self) -> str:
        numbers = ", ".join(f"{value:g}" for value in self)
        return f"Fixed({self.S_min:g})" if self.is_fixed else f"TinyProp({numbers})"


@dataclass(frozen=True)
class Grid:
    """The values that a sweep tries."""

    shares: tuple[float, ...] = SHARES
    zetas: tuple[float, ...] = ZETAS  # with 1 among them
    pick: str = "top"
    decay: float = 1.0

    def policy(self, point: Point) -> Fixed | TinyProp:
        if point.is_fixed:
            return Fixed(point.S_min, pick=self.pick)
        return TinyProp(*point, pick=self.pick, decay=self.decay)

    def values(self, setting: str) -> tuple[float, ...]:
        return self.zetas if setting == "zeta" else self.shares

    @property
    def points(self) -> list[Point]:
        """Returns the points in the order of training: the fixed shares, and then by zeta."""
        pairs = list(combinations_with_replacement(self.shares, 2))
        points = [Point(*pair, zeta) for zeta in reversed(self.zetas) for pair in pairs]
        return sorted(points, key=lambda point: not point.is_fixed)

    @property
    def policies(self) -> tuple[Fixed | TinyProp | None, ...]:
        return None, *map(self.policy, self.points)


def job(
    model: Source[nn.Module],
    data: Source[Data],
    grid: Grid,
    epochs: int,
    seeds: int,
    **options: object,
) -> Call[PolicyRun]:
    """Returns the call whose turns are the runs of a sweep."""
    model, number = for_each_seed(model, seeds)
    policy = Each("policy", grid.policies)
    return call(try_policy, model, data, number=number, policy=policy, epochs=epochs, **options)


class Score(NamedTuple):
    """A policy's means over the seeds that have been run."""

    accuracy: float
    work: float
    spread: float  # from the lowest accuracy to the highest
    seeds: int


class SweepResult(SlowResult):
    """A sweep as far as it has got. `trials` has each policy's runs, with None for dense.

    `scores` has the points that were run, the least work first. `front` is their Pareto front: no
    other point is as accurate for less work, or more so for as much. `third` is the setting that
    the map leaves to its slider.
    """

    is_timing = False

    def __init__(self, settings: Settings, grid: Grid, job: Call[PolicyRun], found: Cache) -> None:
        self.model, self.epochs, self.seeds = settings.model, settings.epochs, settings.seeds
        self.grid, self.job, self.calls, self.third = grid, job, [job], MAPS[settings.map]
        self.lr, self.chosen = settings.lr, Point(settings.S_min, settings.S_max, settings.zeta)
        self.is_stored = getattr(settings, "stored", False)
        if self.is_stored:
            whole = call(stored.read, self.model, grid.policies).kept().run()
            self.trials = {policy: runs[: self.seeds] for policy, runs in whole.items()}
        else:
            self.trials = {policy: found.of(job.having(policy=policy)) for policy in grid.policies}

        self.dense, self.policy = self._score(None), grid.policy(self.chosen)
        self.measured = next((run.test.measure for run in self.trials[None]), "test accuracy")
        self.complaint = next((run.test.complaint for run in self.trials[None]), "")
        scores = [
            (point, score) for point in grid.points if (score := self._score(grid.policy(point)))
        ]
        self.scores = dict(sorted(scores, key=lambda item: item[1].work))
        self.front: list[Point] = []
        for point, score in sorted(scores, key=lambda item: (item[1].work, -item[1].accuracy)):
            is_better = not self.front or score.accuracy > self.scores[self.front[-1]].accuracy
            if is_better and not self.complaint:
                self.front.append(point)

    def _score(self, policy: Fixed | TinyProp | None) -> Score | None:
        if not (runs := self.trials[policy]):
            return None
        accuracy, work = np.array([(run.accuracy, run.work) for run in runs]).T
        return Score(accuracy.mean(), work.mean(), np.ptp(accuracy), len(runs))

    def gain(self, point: Point) -> float | None:
        """Returns how much more accurate a point is than a fixed share of the same work.

        That accuracy is read off the line between the fixed shares on either side. If there is no
        such line, this returns None.
        """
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
        what = "accurate" if self.measured == "test accuracy" else "of the loss removed"
        text = f"{score.accuracy:.1%} {what} for {score.work:.1%} of the work"
        if gain is not None:
            text += f"\n{100 * gain:+z.1f} points, compared with a fixed share of equal work"
        if score.seeds > 1:
            text += f"\nits {score.seeds} seeds differ by up to {100 * score.spread:.1f} points"
        return text

    @property
    def title(self) -> str:
        done, runs = sum(map(len, self.trials.values())), self.seeds * len(self.trials)
        whose = "Stored sweep" if self.is_stored else f"Your sweep, {done} of {runs} runs"
        return f"{whose}: {self.model}, epochs {self.epochs}, seeds {self.seeds}"

    def table(self) -> Table:
        yield "sweep", "policy", *Point._fields, "seed", self.measured, "work", "on the front"
        whose = "stored" if self.is_stored else "yours"
        for point in (None, *self.grid.points):
            for seed, run in enumerate(self.trials[self.grid.policy(point) if point else None]):
                settings = (str(point), *point) if point else ("dense", "", "", "")
                yield whose, *settings, seed, run.accuracy, run.work, point in self.front

    def __str__(self) -> str:
        figures = f": {self.describe(self.chosen)}" if self.is_stored else ""
        lines = [self.title, *f"{self.chosen}{figures}".splitlines(), self.complaint]
        for point in (None, *self.grid.points):
            if score := self.scores.get(point) if point else self.dense:
                figures = f"{self.measured} {score.accuracy:.1%}, {score.work:.1%} of the work"
                lines.append(
                    f"{point or 'dense'}: {figures}" + ", on the front" * (point in self.front)
                )
        return "\n  ".join(filter(None, lines))
