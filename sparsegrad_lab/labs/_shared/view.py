"""Drawing fast enough to follow a slider.

Axes, ticks and labels take most of matplotlib's time and seldom change. So a view draws them
once, in `background`, and keeps the pixels. Each frame restores those pixels, draws what
`foreground` added, and removes it again; nothing of one frame can reach the next.
"""

import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from sparsegrad_lab.labs._shared.style import RC

Result = TypeVar("Result")
WIDTH = 900  # pixels


class View(ABC, Generic[Result]):
    height = 420

    def __init__(self) -> None:
        # No pyplot: it would hold on to the figure and show it a second time.
        self.figure = Figure((WIDTH / 100, self.height / 100), dpi=100, facecolor="white")
        self.canvas = FigureCanvasAgg(self.figure)
        self._kept: tuple[Hashable, Any] | None = None

    def layout(self, result: Result) -> Hashable:
        """Everything that `background` reads from the result. A new value redraws it."""
        return None

    @abstractmethod
    def background(self, result: Result) -> None:
        """Add the axes, with fixed limits, and whatever else stays put."""

    @abstractmethod
    def foreground(self, result: Result) -> None:
        """Add the artists of this frame to the axes."""

    def axes(self, left: int, top: int, width: int, height: int, **options: Any) -> Axes:
        """Axes placed in pixels from the top left corner."""
        bottom = self.height - top - height
        box = (left / WIDTH, bottom / self.height, width / WIDTH, height / self.height)
        axes = self.figure.add_axes(box, **options)
        axes.set_autoscale_on(False)
        return axes

    def render(self, result: Result) -> bytes:
        """The result as a PNG."""
        with matplotlib.rc_context():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(RC)
            self._restore_background(result)
            fixed = {artist for axes in self.figure.axes for artist in axes.get_children()}
            kept, self._kept = self._kept, None  # a frame that fails half way is not reused
            self.foreground(result)
            for axes in self.figure.axes:
                added = [artist for artist in axes.get_children() if artist not in fixed]
                for artist in sorted(added, key=lambda artist: artist.get_zorder()):
                    axes.draw_artist(artist)
                    artist.remove()
            self._kept = kept
        return _png(np.asarray(self.canvas.buffer_rgba()))

    def _restore_background(self, result: Result) -> None:
        layout = self.layout(result)
        if self._kept is None or self._kept[0] != layout:
            self._kept = None
            self.figure.clear()
            self.background(result)
            self.canvas.draw()
            self._kept = layout, self.canvas.copy_from_bbox(self.figure.bbox)
        self.canvas.restore_region(self._kept[1])


def caption(axes: Axes, text: str, **options: Any) -> None:
    """A line above the axes that may change with every frame, as a title may not."""
    axes.annotate(text, (0, 1), (0, 5), "axes fraction", "offset points", **options)


def _png(rgba: np.ndarray) -> bytes:
    """Pillow tries filters on every row, which triples the time and gains a plot nothing."""
    height, width, _ = rgba.shape
    rows = np.pad(rgba.reshape(height, -1), ((0, 0), (1, 0)))  # a leading 0 means "no filter"
    header = struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)  # 8-bit RGBA
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 1), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
