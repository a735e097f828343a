"""The picture shows a schedule as stages against time, and the frontier of memory against work."""

from collections.abc import Hashable, Iterator

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes, schedule_region
from sparsegrad_lab.labs._shared.regions import Choice, Region, columns
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.schedules.experiment import ScheduleResult

LOOKS: dict[str, style.Look] = {
    "optimal": {"color": style.KEPT, "marker": "o", "markersize": 4},
    "Revolve": {"color": style.PINK, "marker": "s", "markersize": 4},
    "square root": {"color": style.WRONG, "marker": "^", "markersize": 4},
    "store all": {"color": style.DENSE, "marker": "D", "markersize": 4},
}
RING: style.Look = {"linestyle": "", "marker": "o", "markersize": 11, "fillstyle": "none"}
WORK_TICKS = 1, 1.5, 2, 3, 5, 8, 12, 20, 50, 100


class ScheduleView(View[ScheduleResult]):
    height, narrow_height = 440, 620
    about = "A schedule, as stages against time, and each strategy's work against its memory."
    hint = "Click in the frontier to choose a budget. Point at the schedule to follow its moves."

    def layout(self, result: ScheduleResult) -> Hashable:
        return tuple(result.frontiers.items())

    def background(self, result: ScheduleResult) -> None:
        (plain,) = result.frontiers["store all"]
        self.time = self.panel((62, 50, 463, 310), (56, 50, 490, 220), title="The schedule")
        schedule_axes(self.time, plain.schedule.forward_calls)

        self.unit_name, self.unit = bytes_unit(plain.peak_bytes)
        most = 1.15 * max(2, *(points[0].work for points in result.frontiers.values()))
        widest = max(points[-1].peak_bytes for points in result.frontiers.values())
        panel = self.frontier = self.panel((605, 50, 280, 310), (56, 375, 490, 195))
        panel.set(xlim=(0, 1.08 * widest / self.unit), xlabel=f"peak memory ({self.unit_name})")
        panel.set(
            ylim=(0.93, most), ylabel="work, in forward passes (log scale)", title="The frontier"
        )
        panel.log_axis("y", {tick: f"{tick:g}" for tick in WORK_TICKS if tick < most})
        key = {strategy: LOOKS[strategy] for strategy in result.frontiers}
        for strategy, points in result.frontiers.items():
            x, y = [p.peak_bytes / self.unit for p in points], [p.work for p in points]
            panel.plot(x, y, **LOOKS[strategy])
        key["measured"] = RING | {"color": style.DENSE, "markersize": 10}
        # On a tiny chain, replays need more memory than they save, and lie at the upper right.
        corner = "upper center" if widest > 2 * plain.peak_bytes else "upper right"
        panel.key(key, ncols=1, loc=corner, frameon=True, edgecolor="none", framealpha=1)

    def _size(self, size_bytes: float) -> str:
        """Returns a size in the unit of the frontier's axis."""
        return f"{size_bytes / self.unit:.2f} {self.unit_name}"

    def foreground(self, result: ScheduleResult) -> None:
        point = (result.on_curves if self.is_draft else result.chosen)[result.strategy]
        draw_schedule(self.time, point.schedule)
        planned = point.peak_bytes
        text = f"{result.strategy}: work {point.work:.2f}, peak {self._size(planned)} planned"
        if not self.is_draft:
            text += f", {result.measured[result.strategy] / self.unit:.2f} measured"
        over = planned > result.budget_bytes
        self.time.caption(text, color=style.WRONG if over else style.DENSE)
        if over:
            self.time.remark("over the budget", 1, 0.95, ha="right", color=style.WRONG)

        budget = result.budget_bytes / self.unit
        under_legend = budget > 0.55 * self.frontier.get_xlim()[1]
        top = (0.45 if self.narrow else 0.66) if under_legend else 1
        self.frontier.axvline(budget, ymax=top, **style.DASHED)
        self.frontier.caption(f"Dashed: the budget, {self._size(result.budget_bytes)}")
        for strategy, chosen in () if self.is_draft else result.chosen.items():
            width = 2.5 if strategy == result.strategy else 1
            ring: style.Look = {**RING, "color": LOOKS[strategy]["color"], "markeredgewidth": width}
            self.frontier.plot(result.measured[strategy] / self.unit, chosen.work, **ring)

    def regions(self, result: ScheduleResult) -> Iterator[Region]:
        percents = list(result.budgets)
        points, choices, texts = [], list[Choice](), []
        for strategy, frontier in reversed(result.frontiers.items()):  # the marks on top first
            for point in frontier:
                fits = (p for p in percents if result.budgets[p] >= point.peak_bytes)
                percent = next(fits, percents[-1])
                budget = result.budgets[percent]
                cheaper = any(point.peak_bytes < p.peak_bytes <= budget for p in frontier)
                points.append((point.peak_bytes / self.unit, point.work))
                choices.append({"budget": percent, "strategy": strategy})
                texts.append(
                    f"{strategy}\nwork {point.work:.2f} times a plain forward pass\n"
                    f"{point.schedule.forward_calls} forward calls of a stage\n"
                    f"peak {self._size(point.peak_bytes)}\n"
                    f"Click for a budget of {percent}%{', which fits a cheaper plan' * cheaper}"
                )
        x, y = zip(*points, strict=True)
        yield Region("plans", self.frontier, x, y, texts, dots=True, click=choices.__getitem__)
        sizes = [budget / self.unit for budget in result.budgets.values()]
        texts = [f"a budget of {p}%\n{self._size(size)}" for p, size in result.budgets.items()]
        yield columns("budgets", self.frontier, sizes, texts, lambda i: {"budget": percents[i]})
        yield schedule_region(self.time, result.chosen[result.strategy].schedule)
