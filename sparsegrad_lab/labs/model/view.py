"""A row for each technique: its memory, its time, its gradient, and a line on why."""

import textwrap
from collections.abc import Iterator

import numpy as np
from matplotlib.patches import Rectangle

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, MUTED, PALE, WRONG
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.model.experiment import Cost, SurveyResult
from sparsegrad_lab.labs.model.reasons import WORTH_IT

ROWS, TOP, BAR = 10, 52, 15  # the last two in pixels
# The title, where the column starts, how long a bar of 1 is, and the longest bar.
WIDE_COLUMNS = (
    ("Peak memory", 172, 110, 1.3),
    ("Time of a step", 455, 55, 2.6),
    ("Gradient: cosine to plain", 690, 110, 1),
)
NARROW_COLUMNS = (("Peak memory", 165, 60, 1.3), ("Time", 300, 30, 2.4), ("Cosine", 430, 50, 1))


def _colour(ratio: float) -> str:
    return KEPT if ratio <= WORTH_IT else DROPPED if ratio <= 1 / WORTH_IT else WRONG


def _size(cost: Cost) -> str:
    unit, size = bytes_unit(total := cost.peak_bytes + cost.optimizer_bytes)
    return f"{total / size:,.{int(total < 100 * size)}f} {unit}"


class SurveyView(View[SurveyResult]):
    height, narrow_height = TOP + ROWS * 62 + 8, TOP + ROWS * 76 + 8
    about = "Each technique's peak memory, time and gradient, against the plain step's."
    hint = "Point at a row for its figures, and click it for its code."

    def background(self, result: SurveyResult) -> None:
        self.page = self.axes((0, 0, self.width, self.height))
        self.page.set(xlim=(0, self.width), ylim=(self.height, 0))
        self.page.set_axis_off()
        self.columns = NARROW_COLUMNS if self.narrow else WIDE_COLUMNS
        self.tops = np.linspace(TOP, self.height - 8, ROWS + 1)
        for title, left, *_ in self.columns:
            self.page.text(left, TOP - 8, title, weight="bold")

    def foreground(self, result: SurveyResult) -> None:
        page, height = self.page, self.tops[1] - self.tops[0]
        letters, lines = (76, 3) if self.narrow else (126, 2)
        page.text(12, 20, result.title, weight="bold", size=10.5)
        for top, (name, row) in zip(self.tops, result.rows.items(), strict=False):
            ink = DENSE if row.recipe else MUTED
            page.plot([6, self.width - 6], [top, top], color=DROPPED, linewidth=0.5)
            if name == result.chosen:
                page.add_artist(Rectangle((6, top), self.width - 12, height, color=PALE, zorder=0))
                page.add_artist(Rectangle((6, top), 2, height, color=DENSE))
            page.text(14, top + 18, name, weight="bold", color=ink)
            note = textwrap.fill(row.note, letters, max_lines=lines, placeholder=" …")
            page.text(14, top + 27, note, va="top", color=ink, size=9, linespacing=1.25)
            if row.cost:
                self._draw_bars(top + 6, row.cost, is_plain=name == "plain")
            elif row.recipe:
                page.text(self.columns[0][1], top + 18, "Press Run", color=MUTED)

    def _draw_bars(self, top: int, cost: Cost, is_plain: bool) -> None:
        memory = f"{cost.memory:.2f}×"
        memory = (
            (_size(cost) if is_plain else memory) if self.narrow else f"{memory}, {_size(cost)}"
        )
        cells = (
            (cost.memory, memory),
            (cost.time, f"{1e3 * cost.seconds:,.1f} ms" if is_plain else f"{cost.time:.2f}×"),
            (cost.cosine, "the same" if cost.exact else f"{cost.cosine:.3f}"),
        )
        colours = _colour(cost.memory), _colour(cost.time), DROPPED if cost.exact else WRONG
        for (_, left, one, most), (value, text), fill in zip(
            self.columns, cells, colours, strict=True
        ):
            length = one * min(max(0, value), most)
            self.page.add_artist(Rectangle((left, top), length, BAR, color=fill, linewidth=0))
            self.page.plot([left + one] * 2, [top - 1, top + BAR + 1], color=DENSE, linewidth=0.8)
            self.page.text(left + max(length, one) + 5, top + 12, text, size=9)

    def regions(self, result: SurveyResult) -> Iterator[Region]:
        names, texts = list(result.rows), []
        for name, row in result.rows.items():
            cost = row.cost
            figures = cost and (
                f"\npeak\t{_size(cost)}\t{cost.memory:.2f}×"
                f"\ntime\t{1e3 * cost.seconds:,.1f} ms\t{cost.time:.2f}×"
                f"\nFLOPs\t\t{cost.flops:.2f}×\ncosine\t\t{cost.cosine:.4f}"
            )
            texts.append(f"{name}{figures or ''}\n{textwrap.fill(row.note, 60)}")
        edges = (6, self.width - 6), self.tops
        yield Region("rows", self.page, *edges, texts, click=lambda i: {"technique": names[i]})
