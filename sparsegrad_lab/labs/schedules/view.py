"""A schedule as a picture of time by stage, and the frontier of memory against work."""

from collections.abc import Hashable

from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    KEPT,
    PINK,
    WRONG,
    bytes_unit,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.schedules.experiment import ScheduleResult

MARKS = {
    "optimal": (KEPT, "o"),
    "Revolve": (PINK, "s"),
    "square root": (WRONG, "^"),
    "store all": (DENSE, "D"),
}


class ScheduleView(View[ScheduleResult]):
    height = 440

    def layout(self, result: ScheduleResult) -> Hashable:
        return tuple(result.frontiers.items())

    def background(self, result: ScheduleResult) -> None:
        (plain,) = result.frontiers["store all"]
        self.time = self.axes(62, 50, 463, 310)
        self.time.set_title("The schedule", pad=22)
        schedule_axes(self.time, plain.schedule.forward_calls)

        name, self.unit = bytes_unit(plain.peak_bytes)
        most = min(max(result.frontiers["optimal"][0].work, 2) * 1.25, 6)
        limits = {"xlim": (0, 1.08 * plain.peak_bytes / self.unit), "ylim": (0.9, most)}
        self.frontier = self.axes(605, 50, 280, 310, xlabel=f"peak memory ({name})", **limits)
        self.frontier.set_ylabel("forward work, in passes")
        self.frontier.set_title("Memory against work", pad=22)
        for strategy, points in result.frontiers.items():
            colour, marker = MARKS[strategy]
            x, y = [p.peak_bytes / self.unit for p in points], [p.work for p in points]
            self.frontier.plot(x, y, color=colour, marker=marker, markersize=4, label=strategy)
        self.frontier.plot(
            [], [], "o", color=DENSE, fillstyle="none", markersize=10, label="measured"
        )
        self.frontier.legend(loc="upper right", frameon=True, edgecolor="none", framealpha=1)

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
            f"{result.strategy}: {point.schedule.forward_calls} calls, "
            f"peak {planned:.2f} planned, {measured:.2f} {name} measured"
        )
        caption(self.time, text + over * ": over", color=WRONG if over else DENSE)
        budget = result.budget_bytes / self.unit
        crosses = budget > 0.55 * self.frontier.get_xlim()[1]  # the legend
        self.frontier.axvline(
            budget, ymax=0.66 if crosses else 1, color=DENSE, linestyle="--", linewidth=1
        )
        caption(self.frontier, f"Dashed: the budget, {budget:.2f} {name}")
        for strategy, chosen in result.chosen.items():
            ring = {"markersize": 11, "markeredgewidth": 2.5 if strategy == result.strategy else 1}
            place = result.measured[strategy] / self.unit, chosen.work
            self.frontier.plot(*place, "o", color=MARKS[strategy][0], fillstyle="none", **ring)  # type: ignore[arg-type]
