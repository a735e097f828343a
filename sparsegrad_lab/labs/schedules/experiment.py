"""Four kinds of schedule for one real chain: what each costs, and what it needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.checkpointing.budget.chains import plan_of, schedule_for
from sparsegrad_lab.checkpointing.budget.fitted import fitted
from sparsegrad_lab.checkpointing.budget.rehearsal import rehearsing
from sparsegrad_lab.checkpointing.budget.stages import profile
from sparsegrad_lab.checkpointing.rotor import frontier, leanest
from sparsegrad_lab.checkpointing.schedule import (
    Schedule,
    revolve,
    simulate,
    square_root,
    store_all,
)
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.schedules import recipe

STRATEGIES = ("optimal", "Revolve", "square root", "store all")
UNEVEN = (64, 256, 256, 32, 32, 32, 192, 32, 32, 64, 64, 16, 128, 32, 32, 32, 16)
CHAINS = {"equal": call(recipe.chain, (64,) * 17), "uneven": call(recipe.chain, UNEVEN)}
NOISE = call(recipe.noise, 1024, 64).named("batch").kept()
PERCENT_STEP = 4
SHORT = 32  # stages; a longer chain's frontier comes from one table and fewer slot counts


@dataclass(frozen=True)
class Point:
    schedule: Schedule
    peak_bytes: int  # predicted
    work: float  # forward work, as a multiple of one pass


@dataclass(frozen=True, eq=False)
class ScheduleResult:
    strategy: str
    budget_bytes: int
    frontiers: dict[str, tuple[Point, ...]]  # leanest first
    chosen: dict[str, Point]  # the cheapest that fits, or else the leanest
    measured: dict[str, int]  # the peak of really running it
    budgets: dict[int, int]  # the bytes of each percentage that can be asked for

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "strategy", "planned peak bytes", "work", "forward calls", "measured peak bytes"
        for name, points in self.frontiers.items():
            for point in dict.fromkeys([*points, self.chosen[name]]):
                measured = self.measured[name] if point == self.chosen[name] else ""
                yield name, point.peak_bytes, point.work, point.schedule.forward_calls, measured

    def __str__(self) -> str:
        unit, size = bytes_unit(self.budgets[100])
        rows = (
            f"  {name:11} {point.schedule.forward_calls:3} calls, work {point.work:.2f}, "
            f"peak {self.measured[name] / size:.1f} {unit}"
            + (" (over)" if point.peak_bytes > self.budget_bytes else "")
            for name, point in self.chosen.items()
        )
        return "\n".join([f"budget {self.budget_bytes / size:.1f} {unit}", *rows])


class Frontiers:
    """A chain's measurements, and each strategy's schedules for it."""

    def __init__(self, model: nn.Module, batch: Any, loss_fn: Any) -> None:
        chain, x, loss_of = recipe.prepared(model, batch, loss_fn)
        with rehearsing(chain, x, loss_of) as rehearsal:
            self.profile = profile(rehearsal)
        n = len(self.profile.chain.stages)
        self.plain_bytes = self.point(store_all(n)).peak_bytes
        lean = leanest(self.profile.chain)[1]
        least = self.point(lean).peak_bytes
        lowest = min(PERCENT_STEP * math.ceil(100 * least / self.plain_bytes / PERCENT_STEP), 100)
        self.percents = range(lowest, 101, PERCENT_STEP)
        counts = range(1, n + 1) if n <= SHORT else np.unique(np.geomspace(4, n, 8).round())
        revolves = [revolve(n, int(slots)) for slots in counts]
        if n <= SHORT:  # also plan at Revolve's leanest points, where the curves are steep
            budgets = [*map(self.budget, self.percents), *map(self.profile.peak, revolves[:3])]
            plans = [schedule_for(self.profile, budget) for budget in budgets]
        else:
            plans = frontier(self.profile.chain, len(self.percents))
            plans += [lean, square_root(n), store_all(n)]
        families = plans, revolves, [square_root(n)], [store_all(n)]
        self.frontiers = dict(zip(STRATEGIES, map(self._frontier, families), strict=True))

    def budget(self, percent: int) -> int:
        return self.plain_bytes * percent // 100

    def point(self, schedule: Schedule) -> Point:
        chain = self.profile.chain
        work = simulate(schedule, chain).cost / sum(stage.cost for stage in chain.stages)
        return Point(schedule, self.profile.peak(schedule), work)

    def _frontier(self, schedules: list[Schedule]) -> tuple[Point, ...]:
        """Those that no other beats on both memory and work."""
        points: list[Point] = []
        for point in sorted(map(self.point, schedules), key=lambda p: (p.peak_bytes, p.work)):
            if not points or point.work < points[-1].work:
                points.append(point)
        return tuple(points)

    def planner(self, schedule: Schedule | None = None) -> Callable[..., nn.Module]:
        """`fit_budget`, but with the stages already measured. Or else one that gives `schedule`."""

        def fit(model: nn.Module, x: Any, budget: int, loss_fn: Any) -> nn.Module:
            chosen = schedule or schedule_for(self.profile, budget)
            return fitted(model, plan_of(model, x, self.profile, chosen, budget))

        return fit


def frontiers(work: Workload, name: str) -> Frontiers:
    return call(Frontiers, *work[name]).kept().run()


def optimal(work: Workload, name: str, budget: int) -> Call[recipe.Fitted]:
    return call(recipe.fit_and_measure, *work[name], budget_bytes=budget).kept()


def _rival(model: nn.Module, batch: Any, loss_fn: Any, known: Frontiers, schedule: Schedule) -> int:
    return recipe.fit_and_measure(model, batch, loss_fn, 0, known.planner(schedule)).measured_bytes


def run(work: Workload, name: str, strategy: str, percent: int) -> ScheduleResult:
    known = frontiers(work, name)
    budget = known.budget(percent)
    best = optimal(work, name, budget).run(planner=known.planner())
    chosen, measured = {"optimal": known.point(best.schedule)}, {"optimal": best.measured_bytes}
    for rival in STRATEGIES[1:]:
        points = known.frontiers[rival]
        chosen[rival] = point = [points[0], *(p for p in points if p.peak_bytes <= budget)][-1]
        measured[rival] = call(_rival, *work[name], known, point.schedule).kept().run()
    budgets = {each: known.budget(each) for each in known.percents}
    return ScheduleResult(strategy, budget, known.frontiers, chosen, measured, budgets)
