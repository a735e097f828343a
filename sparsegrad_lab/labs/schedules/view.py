"""A schedule as a picture of time by stage, and the frontier of memory against work."""

from collections.abc import Hashable, Iterator
from typing import Any

from matplotlib.ticker import NullLocator

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes, schedule_region
from sparsegrad_lab.labs._shared.regions import Choice, Region, columns
from sparsegrad_lab.labs._shared.style import DENSE, KEPT, PINK, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.schedules.experiment import ScheduleResult

MARKS = {
    "optimal": (KEPT, "o"),
    "Revolve": (PINK, "s"),
    "square root": (WRONG, "^"),
    "store all": (DENSE, "D"),
}


class ScheduleView(View[ScheduleResult]):
    height, narrow_height = 440, 620
    about = "A schedule, as stages against time, and each strategy's work against its memory."
    hint = "Click the frontier to choose a budget, and point at the schedule to follow its moves."

    def layout(self, result: ScheduleResult) -> Hashable:
        return tuple(result.frontiers.items())

    def background(self, result: ScheduleResult) -> None:
        (plain,) = result.frontiers["store all"]
        self.time = self.axes((62, 50, 463, 310), (56, 50, 490, 220))
        self.time.set_title("The schedule", pad=22)
        schedule_axes(self.time, plain.schedule.forward_calls)

        name, self.unit = bytes_unit(plain.peak_bytes)
        most = 1.15 * max(2, *(points[0].work for points in result.frontiers.values()))
        self.frontier = self.axes((605, 50, 280, 310), (56, 375, 490, 195), yscale="log")
        widest = max(points[-1].peak_bytes for points in result.frontiers.values())
        self.frontier.set(xlim=(0, 1.08 * widest / self.unit), ylim=(0.93, most))
        self.frontier.set(xlabel=f"peak memory ({name})", ylabel="forward work, in passes")
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 8, 12, 20, 50, 100) if tick < most]
        self.frontier.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        self.frontier.yaxis.set_minor_locator(NullLocator())
        self.frontier.set_title("Memory against work", pad=22)
        for strategy, points in result.frontiers.items():
            colour, marker = MARKS[strategy]
            x, y = [p.peak_bytes / self.unit for p in points], [p.work for p in points]
            self.frontier.plot(x, y, color=colour, marker=marker, markersize=4, label=strategy)
        self.frontier.plot(
            [], [], "o", color=DENSE, fillstyle="none", markersize=10, label="measured"
        )
        # On a tiny chain, replays need more memory than they save, and lie at the upper right.
        corner: Any = "upper center" if widest > 2 * plain.peak_bytes else "upper right"
        self.frontier.legend(loc=corner, frameon=True, edgecolor="none", framealpha=1)

    def foreground(self, result: ScheduleResult) -> None:
        point = result.chosen[result.strategy]
        draw_schedule(self.time, point.schedule)
        over = point.peak_bytes > result.budget_bytes
        name = bytes_unit(self.unit)[0]
        planned, measured = (
            point.peak_bytes / self.unit,
            result.measured[result.strategy] / self.unit,
        )
        text = (
            f"{result.strategy}: work {point.work:.2f}, "
            f"peak {measured:.2f} {name} ({planned:.2f} planned)"
        )
        caption(self.time, text + over * ", over budget", color=WRONG if over else DENSE)
        budget = result.budget_bytes / self.unit
        crosses = budget > 0.55 * self.frontier.get_xlim()[1]  # the legend
        self.frontier.axvline(
            budget,
            ymax=(0.45 if self.narrow else 0.66) if crosses else 1,
            color=DENSE,
            linestyle="--",
            linewidth=1,
        )
        caption(self.frontier, f"Dashed: the budget, {budget:.2f} {name}")
        for strategy, chosen in result.chosen.items():
            ring = {"markersize": 11, "markeredgewidth": 2.5 if strategy == result.strategy else 1}
            place = result.measured[strategy] / self.unit, chosen.work
            self.frontier.plot(*place, "o", color=MARKS[strategy][0], fillstyle="none", **ring)  # type: ignore[arg-type]

    def regions(self, result: ScheduleResult) -> Iterator[Region]:
        name, percents = bytes_unit(self.unit)[0], list(result.budgets)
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
                    f"{strategy}\nwork {point.work:.2f}, in {point.schedule.forward_calls} calls\n"
                    f"peak {point.peak_bytes / self.unit:.2f} {name}\n"
                    f"Click for a budget of {percent}%{', which fits a cheaper plan' * cheaper}"
                )
        peaks, works = zip(*points, strict=True)
        yield Region(
            "plans", self.frontier, peaks, works, texts, dots=True, click=choices.__getitem__
        )
        x = [budget / self.unit for budget in result.budgets.values()]
        texts = [
            f"a budget of {p}%\n{size:.2f} {name}" for p, size in zip(percents, x, strict=True)
        ]
        yield columns("budgets", self.frontier, x, texts, click=lambda i: {"budget": percents[i]})
        yield schedule_region(self.time, result.chosen[result.strategy].schedule)
