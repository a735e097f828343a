"""A view draws a lab's result, fast enough to follow a slider, for the screen at hand.

Axes, ticks and labels take most of matplotlib's time and seldom change. So a view draws them
once, in `background`, and keeps the pixels. Each frame restores those pixels, draws what
`foreground` added, and removes it again. Nothing of one frame can reach the next.

A view is laid out in pixels of a picture that is WIDE or NARROW, and scaled from there. Its
smallest text is 9 points, or 12.5 of those pixels, and no scale takes that below 11.
"""

import io
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from sparsegrad_lab.labs._shared.panel import Box, Key, Panel, handles
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import PAPER, in_hex, rc

Result = TypeVar("Result")
WIDE, NARROW = 900, 560
LEAST_WIDE, LEAST_NARROW, MOST_NARROW = 800, 495, 680
# Matplotlib's settings are global, and JupyterLab may run widgets in a thread.
drawing = threading.RLock()


class Screen(NamedTuple):
    width: int = WIDE  # of the picture, in CSS pixels
    density: float = 1  # the device's pixels for each CSS pixel
    dark: bool = False

    @staticmethod
    def fitting(room: int, density: float, dark: bool) -> "Screen":
        """Returns the screen of the largest picture for a width of `room` CSS pixels."""
        most = WIDE if room >= LEAST_WIDE else MOST_NARROW
        return Screen(max(min(room, most), LEAST_NARROW), min(density, 3), dark)


STANDARD = Screen()


class View(ABC, Generic[Result]):
    """A subclass writes `background` and `foreground`, and may add `layout`, `regions`, `notes`."""

    height = 420
    narrow_height = 0  # if it differs
    about = ""  # what the picture shows, for those who cannot see it
    hint = ""  # what the pointer can do in it
    is_draft = False  # True during a drag, when a frame may leave out what is slow to work out

    def __init__(self, screen: Screen = STANDARD) -> None:
        self.dark, self.narrow = screen.dark, screen.width < LEAST_WIDE
        self.width = NARROW if self.narrow else WIDE
        self.height = (self.narrow and self.narrow_height) or self.height
        inches = self.width / 100, self.height / 100
        pixels = round(screen.width * screen.density) + 1e-6  # matplotlib rounds down
        # No pyplot: it would hold on to the figure and show it a second time.
        self.figure = Figure(inches, dpi=pixels / inches[0], facecolor=in_hex(PAPER, self.dark))
        self.canvas = FigureCanvasAgg(self.figure)
        self._kept: tuple[Hashable, object] | None = None  # a layout and its background's pixels

    def layout(self, result: Result) -> Hashable:
        """Returns everything that `background` reads from the result. A new value redraws it."""
        return None

    @abstractmethod
    def background(self, result: Result) -> None:
        """Adds the panels, with fixed limits, and whatever else stays in place."""

    @abstractmethod
    def foreground(self, result: Result) -> None:
        """Adds the artists of this frame to the panels."""

    def regions(self, result: Result) -> Iterable[Region]:
        """Returns what lies where in the frame that was just rendered."""
        return ()

    def notes(self, result: Result) -> str:
        """Returns the HTML that stands under the picture."""
        return ""

    def panel(self, wide: Box, narrow: Box | None = None, **options: Any) -> Panel:
        """Adds a panel. Its box in each layout is given in pixels from the top left corner."""
        left, top, width, height = narrow if self.narrow and narrow else wide
        box = np.array([left, self.height - top - height, width, height], float)
        panel = Panel(self.figure, tuple(box / np.tile([self.width, self.height], 2)), **options)
        panel.set_autoscale_on(False)
        self.figure.add_axes(panel)
        return panel

    def blank(self, wide: Box, narrow: Box | None = None, **options: Any) -> Panel:
        """Adds a panel that has no ticks and no frame."""
        return self.panel(wide, narrow, xticks=[], yticks=[], frame_on=False, **options)

    def key(self, key: Key, **place: Any) -> None:
        """Adds a legend for the whole picture. By default it is one row at the upper right."""
        place = {"ncols": len(key), "loc": "upper right", **place}
        self.figure.legend(handles=handles(key), **place)

    def render(self, result: Result, is_draft: bool = False) -> bytes:
        """Returns the result's frame as a PNG."""
        self.is_draft = is_draft
        with self._styled():
            self.prepare(result)
            assert self._kept
            self.canvas.restore_region(self._kept[1])
            fixed = {artist for axes in self.figure.axes for artist in axes.get_children()}
            kept, self._kept = self._kept, None  # a frame that fails half way is not reused
            self.foreground(result)
            for axes in self.figure.axes:
                added = [artist for artist in axes.get_children() if artist not in fixed]
                for artist in sorted(added, key=lambda artist: artist.get_zorder()):
                    artist.draw(self.canvas.renderer)
                    artist.remove()
            self._kept = kept
            return _png(np.asarray(self.canvas.buffer_rgba()))

    def prepare(self, result: Result) -> None:
        """Draws the background, unless it is there already."""
        layout = self.layout(result)
        if self._kept is None or self._kept[0] != layout:
            with self._styled():
                self._new_background(result)
                self.canvas.draw()
                self._kept = layout, self.canvas.copy_from_bbox(self.figure.bbox)

    def export(self, result: Result, format: str) -> bytes:
        """Returns the whole picture in one of matplotlib's formats, and leaves it in `figure`."""
        with self._styled():
            self._new_background(result)
            self.foreground(result)
            self.figure.savefig(file := io.BytesIO(), format=format)
        return file.getvalue()

    def _new_background(self, result: Result) -> None:
        self._kept = None
        self.figure.clear()
        self.background(result)

    @contextmanager
    def _styled(self) -> Iterator[None]:
        """Inside the block, matplotlib has the labs' settings and none of the user's."""
        with drawing:  # Only those that differ are set, since matplotlib checks each of them.
            now = matplotlib.rcParams
            ours = {key: value for key, value in _settings(self.dark) if now[key] != value}
            theirs = {key: now[key] for key in ours}
            try:
                now.update(ours)
                yield
            finally:
                now.update(theirs)


@cache
def _settings(dark: bool) -> list[tuple[Any, object]]:
    """Returns all of matplotlib's settings that affect a picture, as the labs have them."""
    with matplotlib.style.context(rc(dark), after_reset=True):
        return [(key, matplotlib.rcParams[key]) for key in matplotlib.rcParams if key != "backend"]


def _png(rgba: np.ndarray) -> bytes:
    """Returns the pixels as a PNG.

    Pillow tries filters on every row, which triples the time and gains nothing on a plot.
    """
    height, width, _ = rgba.shape
    # A stride that is one byte longer ends each row with a 0, and that tells the next "no filter".
    rows = Image.fromarray(rgba).tobytes("raw", "RGB", 3 * width + 1)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + rows[:-1], 1), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
