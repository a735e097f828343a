"""Each remedy's peak and what it is made of, one step's memory over time, and the budget's plan."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.patches import Patch

from sparsegrad_lab.labs._shared.regions import Region, around, columns
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    KEPT,
    ON_BRIGHT,
    PALE,
    PINK,
    RECOMPUTED,
    SKY,
    STORED,
    WRONG,
    YELLOW,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.language.experiment import FITTED, PARTS, PERCENTS, LanguageResult

MIB = 2**20
DASHED: dict[str, Any] = {"color": DENSE, "linestyle": "--", "linewidth": 1}
COLOURS = dict(zip(PARTS, (PINK, STORED, KEPT), strict=True))
ACTIONS = {"store": STORED, "replay cheap ops": YELLOW, "replay all": RECOMPUTED, "in tiles": SKY}


def _plan(result: LanguageResult) -> list[tuple[str, str]]:
    """Each block's name and what it does, and last the head's."""
    plan = result.costs[FITTED].plan
    cells = [(str(block), block.action) for block in plan.blocks]
    return [*cells, ("head", "in tiles" if plan.head else "store")]


class LanguageView(View[LanguageResult]):
    height, narrow_height = 485, 750
    about = "The peak of each remedy, one step's memory over time, and the plan for the budget."
    hint = "Click a bar to follow its step, and the timeline to set the budget at that height."

    def layout(self, result: LanguageResult) -> Hashable:
        return result.vocabulary

    def background(self, result: LanguageResult) -> None:
        plain, names = result.costs["plain"], list(result.costs)
        self.bars = self.axes((125, 50, 400, 255), (125, 50, 420, 230))
        self.bars.set(xlim=(0, 1.5 * plain.peak_bytes / MIB), ylim=(len(names) - 0.5, -0.5))
        self.bars.set_yticks(range(len(names)), names)
        self.bars.set_xlabel("peak memory (MiB), and work against plain")
        self.bars.set_title(f"A vocabulary of {result.vocabulary:,} words", pad=24)
        keys = [Patch(color=colour, label=part) for part, colour in COLOURS.items()]
        self.bars.legend(handles=keys, ncols=3, loc=(0, 1.0), borderpad=0.2)

        self.time = self.axes((605, 50, 280, 255), (62, 385, 483, 170))
        self.time.set(xlim=(0, 1), ylim=(0, 1.1 * plain.peak_bytes / MIB), xticks=[])
        self.time.set(xlabel="forward, then backward", ylabel="memory (MiB)")
        self.time.set_title("The step over time", pad=24)
        self._curve(plain.timeline, DROPPED)

        self.strip = self.axes((20, 407, 865, 40), (12, 640, 533, 62))
        self.strip.set(xlim=(0, 1), ylim=(0, 1))
        self.strip.set_axis_off()
        self.strip.set_title("The plan that fit_budget made", pad=22)
        keys = [Patch(color=colour, label=action) for action, colour in ACTIONS.items()]
        self.strip.legend(handles=keys, ncols=4, loc="upper left", bbox_to_anchor=(0, 0))

    def _curve(self, timeline: list[int], colour: str) -> None:
        sizes = np.array([0, *timeline]) / MIB
        self.time.plot(np.linspace(0, 1, len(sizes)), sizes, color=colour, linewidth=1.3)

    def foreground(self, result: LanguageResult) -> None:
        budget = result.budget_bytes / MIB
        for y, (name, cost) in enumerate(result.costs.items()):
            if name == result.chosen:
                self.bars.axhspan(y - 0.5, y + 0.5, xmin=0.003, color=PALE, zorder=0)
            sizes = np.array([cost.parts.get(part, 0) for part in PARTS]) / MIB
            self.bars.barh(y, sizes, 0.62, sizes.cumsum() - sizes, color=[*COLOURS.values()])
            text = f"{cost.peak_bytes / MIB:.0f} MiB, {result.work(name):.2f}×"
            end = max(cost.peak_bytes / MIB, budget * (name == FITTED))
            self.bars.annotate(text, (end, y), (4, 0), "data", "offset points", va="center")
        self.bars.plot([budget] * 2, [y - 0.5, y + 0.5], **DASHED)

        self._curve(result.costs[result.chosen].timeline, KEPT)
        self.time.axhline(budget, **DASHED)
        beside = "" if result.chosen == "plain" else ", with plain in grey"
        caption(self.time, f"{result.chosen}{beside}")

        cells = _plan(result)
        for i, (name, action) in enumerate(cells):
            width = 1 / len(cells)
            self.strip.bar((i + 0.5) * width, 1, 0.96 * width, color=ACTIONS[action])
            label = name.removeprefix("blocks.")[:6].replace(".", "\n")
            label = name if len(cells) < 8 else label
            self.strip.text(
                (i + 0.5) * width, 0.5, label, ha="center", va="center", color=ON_BRIGHT, size=9
            )
        least = result.costs[FITTED].plan.predicted_peak_bytes / MIB
        text = f"The budget (dashed) is {budget:.1f} MiB"
        if least > budget:
            caption(self.strip, f"{text}, but nothing fits in under {least:.1f}", color=WRONG)
        else:
            caption(self.strip, text)

    def regions(self, result: LanguageResult) -> Iterator[Region]:
        names, texts = list(result.costs), []
        for name, cost in result.costs.items():
            parts = (f"\n{part}\t{cost.parts.get(part, 0) / MIB:.1f} MiB" for part in PARTS)
            peak, work = f"\npeak\t{cost.peak_bytes / MIB:.1f} MiB", f"{result.work(name):.2f}×"
            texts.append(f"{name}{peak}{''.join(parts)}\nwork\t{work}")
        edges = self.bars.get_xlim(), around(len(names))
        yield Region("steps", self.bars, *edges, texts, click=lambda i: {"step": names[i]})

        sizes = np.array([result.budget_at(percent) for percent in PERCENTS]) / MIB
        texts = [
            f"a budget of {p}%\n{size:.1f} MiB" for p, size in zip(PERCENTS, sizes, strict=True)
        ]
        heights = [0, *(sizes[1:] + sizes[:-1]) / 2, self.time.get_ylim()[1]]
        yield Region(
            "budgets", self.time, (0, 1), heights, texts, click=lambda i: {"budget": PERCENTS[i]}
        )

        cells = _plan(result)
        middles = [(i + 0.5) / len(cells) for i in range(len(cells))]
        yield columns("plan", self.strip, middles, ["\n".join(cell) for cell in cells])
