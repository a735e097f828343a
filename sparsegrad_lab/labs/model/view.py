"""The picture has a row for each technique: its memory, its time, its gradient, and why."""

import textwrap
from collections.abc import Iterator

import numpy as np

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.model.experiment import Cost, SurveyResult
from sparsegrad_lab.labs.model.reasons import WORTH_IT
from sparsegrad_lab.labs.model.techniques import TECHNIQUES

ROWS, TOP, BAR = len(TECHNIQUES), 52, 15  # the last two are in pixels
# A column has a title, a left edge, the length of a bar of 1, and the largest value that it draws.
WIDE_COLUMNS = (
    ("Peak memory", 172, 110, 1.3),
    ("Time of a step", 455, 55, 2.6),
    ("Gradient, against plain", 690, 110, 1),
)
NARROW_COLUMNS = (("Peak memory", 165, 60, 1.3), ("Time", 300, 30, 2.4), ("Gradient", 420, 40, 1))


def _colour(ratio: float) -> str:
    """Returns the colour of a cost that is clearly below the plain one, near it, or above it."""
    if ratio <= WORTH_IT:
        return style.KEPT
    return style.DROPPED if ratio <= 1 / WORTH_IT else style.WRONG


def _size(cost: Cost) -> str:
    unit, size = bytes_unit(total := cost.peak_bytes + cost.optimizer_bytes)
    return f"{total / size:,.{int(total < 100 * size)}f} {unit}"


class SurveyView(View[SurveyResult]):
    height, narrow_height = TOP + ROWS * 62 + 8, TOP + ROWS * 76 + 8
    about = "Each technique's peak memory, time and gradient, against the plain step's."
    hint = "Point at a row for its figures, and click it for its training step."

    def background(self, result: SurveyResult) -> None:
        width, height = self.width, self.height
        self.page = self.blank((0, 0, width, height), xlim=(0, width), ylim=(height, 0))
        self.columns = NARROW_COLUMNS if self.narrow else WIDE_COLUMNS
        self.tops = np.linspace(TOP, height - 8, ROWS + 1)
        for title, left, *_ in self.columns:
            self.page.text(left, TOP - 8, title, weight="bold")

    def foreground(self, result: SurveyResult) -> None:
        page, height = self.page, self.tops[1] - self.tops[0]
        letters, lines = (76, 3) if self.narrow else (126, 2)
        page.text(12, 20, result.title, weight="bold", size=10.5)
        for top, (name, row) in zip(self.tops, result.rows.items(), strict=False):
            ink = style.DENSE if row.recipe else style.MUTED
            page.plot([6, self.width - 6], [top, top], color=style.DROPPED, linewidth=0.5)
            if name == result.chosen:
                page.box((6, top, self.width - 12, height), style.PALE)
                page.box((6, top, 2, height), style.DENSE)
            page.text(14, top + 18, name, weight="bold", color=ink)
            note = textwrap.fill(row.note, letters, max_lines=lines, placeholder=" …")
            page.text(14, top + 27, note, va="top", color=ink, size=9, linespacing=1.25)
            if row.cost:
                self._draw_bars(top + 6, row.cost, is_plain=name == "plain")
            elif row.recipe:
                page.text(self.columns[0][1], top + 18, "Press Run", color=style.MUTED)

    def _draw_bars(self, top: int, cost: Cost, is_plain: bool) -> None:
        memory = f"{cost.memory:.2f}×, {_size(cost)}"
        if self.narrow:
            memory = _size(cost) if is_plain else f"{cost.memory:.2f}×"
        time = f"{1e3 * cost.seconds:,.1f} ms" if is_plain else f"{cost.time:.2f}×"
        cosine = "the same" if cost.exact else f"cosine {cost.cosine:.2f}"
        bars = (
            (cost.memory, memory, _colour(cost.memory)),
            (cost.time, time, _colour(cost.time)),
            (cost.cosine, cosine, style.DROPPED if cost.exact else style.WRONG),
        )
        for (_, left, one, most), (value, text, fill) in zip(self.columns, bars, strict=True):
            length = one * min(max(0, value), most)
            self.page.box((left, top, length, BAR), fill)
            self.page.plot([left + one] * 2, [top - 1, top + BAR + 1], **style.THIN)
            self.page.text(left + max(length, one) + 5, top + 12, text, size=9)

    def notes(self, result: SurveyResult) -> str:
        name = result.chosen if result.rows[result.chosen].recipe else "plain"
        return style.code_to_copy(f"The training step of the row “{name}”", result.training_step())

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
