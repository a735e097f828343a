"""A row for each technique: its memory, its time, its gradient, and a line on why."""

import textwrap

from matplotlib.patches import Rectangle

from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PALE, WRONG, bytes_unit
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.model.experiment import WORTH_IT, Cost, SurveyResult

ROW, TOP, BAR = 52, 52, 15  # pixels
# The title, where the column starts, how long a bar of 1 is, and the longest bar.
COLUMNS = (
    ("Peak memory", 172, 110, 1.3),
    ("Time of a step", 455, 55, 2.6),
    ("Gradient: cosine to plain", 690, 110, 1),
)


def _colour(ratio: float) -> str:
    return KEPT if ratio <= WORTH_IT else DROPPED if ratio <= 1 / WORTH_IT else WRONG


class SurveyView(View[SurveyResult]):
    height = TOP + 9 * ROW + 8

    def background(self, result: SurveyResult) -> None:
        self.page = self.axes(0, 0, 900, self.height, xlim=(0, 900), ylim=(self.height, 0))
        self.page.set_axis_off()
        for title, left, *_ in COLUMNS:
            self.page.text(left, TOP - 8, title, weight="bold")

    def foreground(self, result: SurveyResult) -> None:
        page = self.page
        page.text(12, 20, textwrap.shorten(result.title, 90), weight="bold", size=10.5)
        for index, (name, row) in enumerate(result.rows.items()):
            top, ink = TOP + index * ROW, DENSE if row.recipe else "#707070"
            page.plot([6, 894], [top, top], color=DROPPED, linewidth=0.5)
            if name == result.chosen:
                page.add_artist(Rectangle((6, top), 888, ROW, color=PALE, zorder=0))
                page.add_artist(Rectangle((6, top), 2, ROW, color=DENSE))
            page.text(14, top + 19, name, weight="bold", color=ink)
            if row.recipe is None:
                note = textwrap.fill(row.note, 106, max_lines=2, placeholder=" …")
                page.text(172, top + 8, note, va="top", color=ink, size=9, linespacing=1.5)
                continue
            page.text(14, top + 42, textwrap.shorten(row.note, 142, placeholder=" …"), size=8.7)
            if row.cost:
                self._draw_bars(top + 7, row.cost, is_plain=not index)
            else:
                page.text(172, top + 19, "Press Run", color="#707070")

    def _draw_bars(self, top: int, cost: Cost, is_plain: bool) -> None:
        unit, size = bytes_unit(cost.peak_bytes)
        cells = (
            (cost.memory, f"{cost.memory:.2f}×, {cost.peak_bytes / size:.1f} {unit}"),
            (cost.time, f"{1e3 * cost.seconds:,.1f} ms" if is_plain else f"{cost.time:.2f}×"),
            (cost.cosine, "the same" if cost.exact else f"{cost.cosine:.3f}"),
        )
        colours = _colour(cost.memory), _colour(cost.time), DROPPED if cost.exact else WRONG
        for (_, left, one, most), (value, text), fill in zip(COLUMNS, cells, colours, strict=True):
            length = one * min(max(0, value), most)
            self.page.add_artist(Rectangle((left, top), length, BAR, color=fill, linewidth=0))
            self.page.plot([left + one] * 2, [top - 1, top + BAR + 1], color=DENSE, linewidth=0.8)
            self.page.text(left + max(length, one) + 5, top + 12, text, size=9)
