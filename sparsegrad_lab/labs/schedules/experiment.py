"""Four kinds of schedule for one real chain: what each costs, and what it needs."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.checkpointing.budget.example_step import example_step
from sparsegrad_lab.checkpointing.budget.fit import Search
from sparsegrad_lab.checkpointing.budget.fitted import fitted
from sparsegrad_lab.checkpointing.rotor import frontier, leanest
from sparsegrad_lab.checkpointing.schedule import (
    Schedule,
    revolve,
    simulate,
    square_root,
    store_all,
)
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.recipe import Batch
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.schedules import recipe

STRATEGIES = ("optimal", "Revolve", "square root", "store all")
PERCENT_STEP = 4
SHORT = 32  # stages; a longer chain's frontier comes from one table and fewer slot counts


class Point(NamedTuple):
    schedule: Schedule
    peak_bytes: int  # predicted
    work: float  # forward work, as a multiple of one pass


class Frontiers:
    """A chain's measurements, and each strategy's schedules for it, the leanest first.

    `budgets` gives the bytes of each percentage of the plain peak that can be asked for.
    """

    def __init__(self, model: nn.Module, batch: Batch, loss_fn: LossFn) -> None:
        chain, x, loss_of = recipe.prepared(model, batch, loss_fn)
        with example_step(chain, x, loss_of) as step:
            self.search = Search(step)
            if self.search.chains is None:
                raise TypeError(
                    "each module of the chain must return one tensor, and only the last may be an "
                    "output layer; wrap any other with the next"
                )
            self.profile = self.search.chains(math.inf)
        self._plan, n = cache(self.search.plan), len(self.profile.chain.stages)
        self.plain_bytes = plain = self.point(store_all(n)).peak_bytes
        lean = leanest(self.profile.chain)[1]
        least = self.point(lean).peak_bytes
        lowest = min(PERCENT_STEP * math.ceil(100 * least / plain / PERCENT_STEP), 100)
        self.budgets = {each: plain * each // 100 for each in range(lowest, 101, PERCENT_STEP)}
        counts = range(1, n + 1) if n <= SHORT else np.unique(np.geomspace(4, n, 8).round())
        revolves = [revolve(n, int(slots)) for slots in counts]
        if n <= SHORT:  # also plan at Revolve's leanest points, where the curves are steep
            budgets = [*self.budgets.values(), *(self.point(r).peak_bytes for r in revolves[:3])]
            plans = [self._plan(budget).schedule for budget in budgets]
        else:
            plans = frontier(self.profile.chain, len(self.budgets))
            plans += [lean, square_root(n), store_all(n)]
        families = plans, revolves, [square_root(n)], [store_all(n)]
        self.frontiers = dict(zip(STRATEGIES, map(self._frontier, families), strict=True))

    def point(self, schedule: Schedule) -> Point:
        chain = self.profile.chain
        work = simulate(schedule, chain).cost / sum(stage.cost for stage in chain.stages)
        return Point(schedule, self.profile.plan(schedule).predicted_peak_bytes, work)

    def _frontier(self, schedules: list[Schedule]) -> tuple[Point, ...]:
        """Returns the points of the schedules that no other beats on both memory and work."""
        points: list[Point] = []
        for point in sorted(map(self.point, schedules), key=lambda p: (p.peak_bytes, p.work)):
            if not points or point.work < points[-1].work:
                points.append(point)
        return tuple(points)

    def planner(self, schedule: Schedule | None = None) -> Callable[..., nn.Module]:
        """Returns a `fit_budget` that measures nothing again, and runs `schedule` if given one."""

        def fit(model: nn.Module, x: Tensor, budget: int, loss_fn: object) -> nn.Module:
            if schedule is None:
                return fitted(model, self._plan(budget))
            plan = self.profile.plan(schedule)
            return fitted(model, self.search.finished(plan, plan.predicted_peak_bytes))

        return fit


def frontiers(work: Workload, name: str) -> Frontiers:
    return call(Frontiers, *work[name]).kept().run()


class ScheduleResult(Result):
    """Each strategy's point for a budget, which is the cheapest that fits, or else the leanest.

    `on_curves` has the points as they were planned when the lab opened, and a drag shows only
    those. The rest is worked out when it is read: `chosen` has `fit_budget`'s own plan, which on a
    long chain may be a little cheaper, and `measured` has the peak of really running each.
    """

    def __init__(self, work: Workload, settings: Settings) -> None:
        self._known = known = frontiers(work, settings.chain)
        self.strategy, self.frontiers = settings.strategy, known.frontiers
        self.budgets, self.budget_bytes = known.budgets, known.plain_bytes * settings.budget // 100
        self._fit = call(recipe.fit_and_measure, *work[settings.chain]).kept(128)
        self.calls = [self._fit.having(budget_bytes=self.budget_bytes)]
        self.on_curves = {
            name: [lean, *(p for p in others if p.peak_bytes <= self.budget_bytes)][-1]
            for name, (lean, *others) in self.frontiers.items()
        }

    @cached_property
    def _runs(self) -> dict[str, recipe.Fitted]:
        fit, planner = self._fit.having(budget_bytes=0), self._known.planner
        runs = {"optimal": fit.having(budget_bytes=self.budget_bytes).run(planner=planner())}
        for rival in STRATEGIES[1:]:
            runs[rival] = fit.having(planner=call(planner, self.on_curves[rival].schedule)).run()
        return runs

    @cached_property
    def chosen(self) -> dict[str, Point]:
        return self.on_curves | {"optimal": self._known.point(self._runs["optimal"].schedule)}

    @cached_property
    def measured(self) -> dict[str, int]:
        return {name: run.measured_bytes for name, run in self._runs.items()}

    def table(self) -> Table:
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
