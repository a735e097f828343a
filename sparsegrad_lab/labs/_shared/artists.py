"""Artists that are quick enough to be made anew for each frame of a slider.

Matplotlib's own rectangles, lines and images can do much more, and take a third of a millisecond
or longer to make and to draw. These give their shapes straight to the renderer, through the
interface that all of matplotlib's file formats share.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.backend_bases import GraphicsContextBase, RendererBase
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Bbox, IdentityTransform


@dataclass(eq=False)
class Shape(Artist):
    """A path through these points, which are in data coordinates, or else a marker at each."""

    points: np.ndarray
    fill: str = "none"
    edge: str = "none"
    linewidth: float = 1  # in points, as is the marker's `size`
    is_dashed: bool = False
    marker: Any = None
    size: float = 0
    zorder: float = 1

    def __post_init__(self) -> None:
        super().__init__()

    def draw(self, renderer: RendererBase) -> None:
        pen, ink = _pen(self, renderer), rcParams["text.color"]
        fill = None if self.fill == "none" else _rgba(self.fill, ink)
        pen.set_foreground(_rgba(self.edge, ink))
        pen.set_linewidth(self.linewidth * (self.edge != "none"))
        pen.set_joinstyle("miter")
        pen.set_dashes(0, [3.7, 1.6] if self.is_dashed else None)
        points = self.get_transform().transform(self.points)
        path = Path(points, closed=len(points) > 4 and (points[0] == points[-1]).all())
        if self.marker is None:
            renderer.draw_path(pen, path, IdentityTransform(), fill)
        else:
            pixels: Any = renderer.points_to_pixels(self.size)
            outline = _outline(self.marker, pixels)
            renderer.draw_markers(pen, outline, Affine2D(), Path(points), Affine2D(), fill)
        pen.restore()


@lru_cache
def _rgba(colour: str, ink: str) -> tuple[float, float, float, float]:
    """Returns a colour of the palette as numbers. They depend on the theme, which `ink` tells."""
    return to_rgba(colour)


@lru_cache
def _outline(marker: Any, pixels: float) -> Path:
    style = MarkerStyle(marker)
    return style.get_path().transformed(style.get_transform() + Affine2D().scale(pixels))


@dataclass(eq=False)
class Pixels(Artist):
    """An array of RGBA bytes, with its first row at the top, which is stretched over an area."""

    rgba: np.ndarray
    corners: np.ndarray  # two opposite ones, in data coordinates

    def __post_init__(self) -> None:
        super().__init__()

    def draw(self, renderer: RendererBase) -> None:
        low, high = np.sort(self.get_transform().transform(self.corners), 0).round()
        width, height = (high - low) * renderer.get_image_magnification()
        rows, columns = (
            ((np.arange(round(pixels)) + 0.5) * entries / round(pixels)).astype(int)
            for pixels, entries in zip((height, width), self.rgba.shape, strict=False)
        )
        whole = np.ascontiguousarray(self.rgba[::-1]).view(np.uint32)  # one number for each pixel
        stretched = whole.take(columns, 1).take(rows, 0).view(np.uint8)
        renderer.draw_image(pen := _pen(self, renderer), low[0], low[1], stretched)
        pen.restore()


class Label(Text):
    """An upright text with no box. Its pixels are remembered, since most labels come again."""

    def draw(self, renderer: RendererBase) -> None:
        if not (isinstance(renderer, RendererAgg) and self.get_text().strip()):
            return super().draw(renderer)
        look = self.get_fontproperties(), _rgba(self.get_color(), rcParams["text.color"])
        alignment = self.get_horizontalalignment(), self.get_verticalalignment()
        rgba, corner = _lettered(self.get_text(), *look, *alignment, renderer.dpi)
        x, y = self.get_transform().transform(self.get_position()).round() + corner
        renderer.draw_image(renderer.new_gc(), x, y, rgba)


@lru_cache(1024)
def _lettered(
    words: str, font: FontProperties, colour: Any, ha: str, va: str, dpi: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a text's pixels, and where their lower left corner lies from the text's position."""
    text = Text(0, 0, words, color=colour, fontproperties=font, ha=ha, va=va)
    figure, ruler = _sheet(dpi)
    text.set_figure(figure)
    low, high = Bbox.padded(text.get_window_extent(ruler), 2).get_points().round()
    text.set_position(tuple(-low))
    width, height = map(int, high - low)
    text.draw(renderer := RendererAgg(width, height, dpi))
    return np.asarray(renderer.buffer_rgba())[::-1].copy(), low


@lru_cache(4)
def _sheet(dpi: float) -> tuple[Figure, RendererAgg]:
    """Returns a figure and a renderer, which matplotlib needs to measure a text."""
    return Figure(dpi=dpi), RendererAgg(1, 1, dpi)


def _pen(artist: Artist, renderer: RendererBase) -> GraphicsContextBase:
    pen = renderer.new_gc()
    if artist.get_clip_on() and artist.axes:
        pen.set_clip_rectangle(artist.axes.bbox)
    return pen
