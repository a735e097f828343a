"""A panel is one of matplotlib's axes, with a method for each thing that several views draw.

Positions are in the panel's data coordinates, unless a method says otherwise. Keywords that a
method does not name go to the matplotlib artist that it makes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch
from matplotlib.path import Path
from matplotlib.ticker import NullLocator
from matplotlib.transforms import IdentityTransform, ScaledTranslation, TransformedPath
from numpy.typing import ArrayLike

from sparsegrad_lab.labs._shared.artists import Label, Pixels, Shape
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, Look

Box = tuple[float, float, float, float]  # left, top, width and height
# The entries of a legend, by label. A colour is shown as a patch, and a look as a line.
Key = Mapping[str, str | Look]
_EVERYWHERE = TransformedPath(Path.circle(radius=1e5), IdentityTransform())


def handles(key: Key) -> list[Artist]:
    """Returns the artists that stand for a legend's entries."""
    return [
        Patch(color=look, label=name)
        if isinstance(look, str)
        else Line2D([], [], label=name, **look)
        for name, look in key.items()
    ]


class Panel(Axes):
    """A view draws on these axes. Make them with `View.panel` or `View.blank`."""

    # These methods lay a panel out, in a view's `background`.

    def key(self, key: Key, **place: Any) -> None:
        """Adds a legend. It has one row, unless `ncols` is given."""
        self.legend(handles=handles(key), **{"ncols": len(key)} | place)

    def label_rows(self, labels: Sequence[str]) -> None:
        """Gives the y axis a row for each label. Row 0 is at the top."""
        self.set(ylim=(len(labels) - 0.5, -0.5), yticks=range(len(labels)), yticklabels=labels)

    def label_spans(self, edges: ArrayLike, labels: Iterable[str]) -> None:
        """Names the spans of the x axis that lie between these edges."""
        self.set_xticks(np.convolve(np.asarray(edges), [0.5, 0.5], "valid"), labels)
        self.tick_params("x", length=0)

    def log_axis(self, axis: Literal["x", "y"], ticks: Mapping[float, str]) -> None:
        """Makes an axis logarithmic, with only these ticks and labels. Set its limits first."""
        self.set(**{f"{axis}scale": "log"})
        scaled = self.xaxis if axis == "x" else self.yaxis
        scaled.set_ticks(list(ticks), ticks.values())
        scaled.set_minor_locator(NullLocator())

    def in_percent(self, axes: Literal["x", "y", "xy"]) -> None:
        """Labels the ticks of these axes so that 1 reads "100%"."""
        for axis in axes:
            (self.xaxis if axis == "x" else self.yaxis).set_major_formatter("{x:.0%}")

    def frame(self) -> None:
        """Puts a grey frame around a blank panel."""
        self.set_frame_on(True)
        self.spines[:].set(visible=True, color=DROPPED, position=("outward", 1))

    # These methods write text.

    def label(self, x: float, y: float, text: str, **font: Any) -> None:
        """Writes a text, as matplotlib's `text` does. It is quicker, but has no box or rotation."""
        self._add(Label(x, y, text, **font), clip_on=False)

    def caption(self, text: str, rise: float = 5, **font: Any) -> None:
        """Writes a line `rise` points above the panel. Unlike a title, a frame may change it."""
        above = ScaledTranslation(0, rise / 72, self.figure.dpi_scale_trans)
        self.label(0, 1, text, transform=self.transAxes + above, **font)

    def remark(self, text: str, x: float = 0.5, y: float = 0.5, **font: Any) -> None:
        """Writes at a place that is given in shares of the panel's size, from the lower left."""
        font = {"ha": "center"} | font
        self.text(x, y, text, transform=self.transAxes, **font)

    def centred(self, x: float, y: float, text: str, **font: Any) -> None:
        """Writes a text with its centre at (x, y)."""
        self.label(x, y, text, ha="center", va="center", **font)

    # These methods draw shapes. Their keywords are those of `Shape`.

    def shape(self, x: ArrayLike, y: ArrayLike, clip_on: bool = True, **look: Any) -> None:
        """Draws a line through the points, or fills the area inside it."""
        self._add(Shape(np.array([x, y], float).reshape(2, -1).T, **look), clip_on)

    def box(self, box: Box, colour: str, **look: Any) -> None:
        """Fills a rectangle. It has no edge, unless `edge` gives that a colour."""
        left, top, right, bottom = *box[:2], box[0] + box[2], box[1] + box[3]
        x, y = [left, right, right, left, left], [top, top, bottom, bottom, top]
        self.shape(x, y, fill=colour, **look)

    def outline(self, box: Box, colour: str = DENSE, **look: Any) -> None:
        """Draws the edge of a rectangle, even where it leaves the panel."""
        self.box(box, "none", edge=colour, clip_on=False, **look)

    def mark(
        self, x: ArrayLike, y: ArrayLike, marker: Any, size: float, colour: str = DENSE, **look: Any
    ) -> None:
        """Draws a marker at each point, even where it leaves the panel."""
        look = {"fill": colour, "edge": colour, "clip_on": False, "zorder": 2, **look}
        self.shape(x, y, marker=marker, size=size, **look)

    def beside_row(self, row: int, x: float, marker: str, size: float, colour: str) -> None:
        """Draws a marker beside a row's label. `x` is in shares of the panel's width."""
        self.mark(x * self.get_xlim()[1], row, marker, size, colour)

    def _add(self, artist: Artist, clip_on: bool) -> None:
        artist.set_clip_on(clip_on)
        artist.set_clip_path(_EVERYWHERE)  # or matplotlib works one out, which takes a while
        self.add_artist(artist)

    def curved_arrow(self, ends: Sequence[tuple[float, float]], bend: float, **look: Any) -> None:
        """Draws an arrow from the first end to the second. With a bend of 0 it is straight."""
        curve = f"arc3,rad={bend}"
        self.add_artist(FancyArrowPatch(*ends, arrowstyle="-|>", connectionstyle=curve, **look))

    def image(
        self,
        values: np.ndarray,
        colours: Colormap | None = None,
        limits: tuple[float, float] | None = None,
        box: Box | None = None,
    ) -> None:
        """Draws an array with its first row at the top. It fills the panel, or else the `box`.

        The `colours` span the `limits`, or else all of the values. Without them, values are RGBA.
        """
        if colours:
            low, high = limits or (values.min(), values.max())
            values = colours((values - low) / float(high - low or 1), bytes=True)
        corners = np.reshape(box, (2, 2)).cumsum(0) if box else self.viewLim.get_points()
        self._add(Pixels(values, corners), clip_on=False)

    def stack(self, edges: np.ndarray, heights: ArrayLike, colours: Sequence[str]) -> None:
        """Stacks a filled staircase for each row of heights. A step lies between two edges."""
        heights = np.pad(heights, ((0, 0), (0, 1)), "edge")
        self.stackplot(edges, heights, colors=colours, step="post", linewidth=0)

    def fill_steps(self, x: np.ndarray, y: np.ndarray, colour: str) -> None:
        """Fills the area under a curve that keeps each value until the next x."""
        self.fill_between(x, y, step="post", color=colour, linewidth=0)
