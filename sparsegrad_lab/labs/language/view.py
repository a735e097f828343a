"""The picture shows the parts of each remedy's peak, one step over time, and the budget's plan."""

from collections.abc import Hashable, Iterator

import numpy as np

from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Region, rows, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.language.experiment import FITTED, PARTS, PERCENTS, LanguageResult

COLOURS = dict(zip(PARTS, (style.PINK, style.STORED, style.KEPT), strict=True))
ACTIONS = {
    "store": style.STORED,
    "replay cheap ops": style.YELLOW,
    "replay all": style.RECOMPUTED,
    "in tiles": style.SKY,
}


def _plan(result: LanguageResult) -> list[tuple[str, str]]:
    """Returns the name and the action of each block, and last those of the head."""
    plan = result.costs[FITTED].plan
    cells = [(str(block), block.action) for block in plan.blocks]
    return [*cells, ("head", "in tiles" if plan.head else "store")]


class LanguageView(View[LanguageResult]):
    height, narrow_height = 485, 750
    about = "The peak of each remedy, one step's memory over time, and the plan for the budget."
    hint = "Click a bar to see its step over time. Click in that chart to set the budget."

    def layout(self, result: LanguageResult) -> Hashable:
        return result.vocabulary

    def background(self, result: LanguageResult) -> None:
        peak = result.costs["plain"].peak_bytes / MIB
        self.bars = self.panel((125, 50, 400, 255), (125, 50, 420, 230), xlim=(0, 1.62 * peak))
        self.bars.label_rows(list(result.costs))
        self.bars.set_xlabel("peak memory (MiB)")
        self.bars.set_title(f"A vocabulary of {result.vocabulary:,} words", pad=24)
        self.bars.key(COLOURS, loc=(0, 1.0), borderpad=0.2)

        self.time = self.panel((605, 50, 280, 255), (62, 385, 483, 170), ylim=(0, 1.1 * peak))
        self.time.set(xticks=[], xlabel="time, in tensors made and freed", ylabel="memory (MiB)")
        self.time.set_title("The step over time", pad=24)

        self.plan = self.blank((20, 407, 865, 40), (12, 640, 533, 62))
        self.plan.set_title("The plan that fit_budget made")
        self.plan.key(ACTIONS, loc="upper left", bbox_to_anchor=(0, 0))

    def _draw_timelines(self, result: LanguageResult) -> None:
        """Draws the plain step and the chosen one to one scale, so a longer step looks longer."""
        both = [result.costs[name].timeline for name in ("plain", result.chosen)]
        for timeline, colour in zip(both, (style.DROPPED, style.KEPT), strict=True):
            times = np.arange(len(timeline) + 1) / max(map(len, both))
            self.time.plot(times, np.array([0, *timeline]) / MIB, color=colour, linewidth=1.3)

    def foreground(self, result: LanguageResult) -> None:
        budget = result.budget_bytes / MIB
        for y, (name, cost) in enumerate(result.costs.items()):
            if name == result.chosen:
                self.bars.axhspan(y - 0.5, y + 0.5, xmin=0.003, color=style.PALE, zorder=0)
            sizes = np.array([cost.parts.get(part, 0) for part in PARTS]) / MIB
            self.bars.barh(y, sizes, 0.62, sizes.cumsum() - sizes, color=[*COLOURS.values()])
            text = f"{cost.peak_bytes / MIB:.0f} MiB; work {result.work(name):.0%}"
            end = max(cost.peak_bytes / MIB, budget * (name == FITTED))
            self.bars.annotate(text, (end, y), (4, 0), "data", "offset points", va="center")
        self.bars.plot([budget] * 2, [y - 0.5, y + 0.5], **style.DASHED)

        self._draw_timelines(result)
        self.time.axhline(budget, **style.DASHED)
        beside = "" if result.chosen == "plain" else ", with plain in grey"
        self.time.caption(f"{result.chosen}{beside}")

        cells = _plan(result)
        width = 1 / len(cells)
        for i, (name, action) in enumerate(cells):
            self.plan.box(((i + 0.02) * width, 0, 0.96 * width, 1), ACTIONS[action])
            label = name if len(cells) < 8 else name.removeprefix("blocks.")[:6].replace(".", "\n")
            self.plan.centred((i + 0.5) * width, 0.5, label, color=style.ON_BRIGHT, size=9)
        least = result.costs[FITTED].plan.predicted_peak_bytes / MIB
        text = f"The budget (dashed) is {budget:.1f} MiB"
        if least > budget:
            text += f", but the smallest plan needs {least:.1f} MiB"
            self.plan.caption(text, color=style.WRONG)
        else:
            self.plan.caption(text)

    def regions(self, result: LanguageResult) -> Iterator[Region]:
        names, texts = list(result.costs), []
        for name, cost in result.costs.items():
            sizes = {"peak": cost.peak_bytes} | {part: cost.parts.get(part, 0) for part in PARTS}
            table = "".join(f"\n{part}\t{size / MIB:.1f} MiB" for part, size in sizes.items())
            texts.append(f"{name}{table}\nwork\t{result.work(name):.0%} of the plain FLOPs")
        yield rows("steps", self.bars, texts, lambda i: {"step": names[i]})

        budgets = np.array([result.budget_at(percent) for percent in PERCENTS]) / MIB
        texts = [f"a budget of {p}%\n{b:.1f} MiB" for p, b in zip(PERCENTS, budgets, strict=True)]
        edges = (0, 1), [0, *(budgets[1:] + budgets[:-1]) / 2, self.time.get_ylim()[1]]
        yield Region("budgets", self.time, *edges, texts, click=lambda i: {"budget": PERCENTS[i]})

        texts = ["\n".join(cell) for cell in _plan(result)]
        yield strips("plan", self.plan, np.linspace(0, 1, len(texts) + 1), texts)
