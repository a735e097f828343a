"""A region says what lies where: the text under the pointer, and what a click there chooses.

Regions travel with their frame, so the browser shows a value without asking a kernel that may be
busy. A region's texts are one template and the fields that fill it, since a mask has thousands of
entries. `picture.js` reads what `Region.packed` writes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Transform

Choice = Mapping[str, Any]  # settings of the lab, by name
Click = Callable[[int], Choice] | None  # takes the number of the place that was clicked
Numbers = Sequence[float] | np.ndarray
# A field is numbers, one text, a text for each place, or numbers that index the texts beside them.
# Numbers broadcast to (rows, columns).
Field = np.ndarray | str | list[str] | tuple[np.ndarray, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Region:
    """A region is a grid of cells between the edges `x` and `y`, or with `dots` points at (x, y).

    Places are in the axes' data coordinates, and are numbered row by row. `text` is a template
    such as "unit {0}" for the `fields`, or else a text for each place. A place with no text, or
    an index of -1, is not there. Tabs make a table. Where regions overlap, a dot counts first.
    """

    name: str
    axes: Axes
    x: Numbers
    y: Numbers
    text: str | list[str]
    fields: Sequence[Field] = ()
    _: KW_ONLY
    dots: bool = False
    click: Click = None
    drag: Callable[[float, float], Choice] | None = None  # takes the pointer's data coordinates

    @property
    def shape(self) -> tuple[int, int]:
        return (1, len(self.x)) if self.dots else (len(self.y) - 1, len(self.x) - 1)

    @property
    def _to_picture(self) -> Transform:
        return self.axes.transData - self.axes.figure.transFigure

    def at(self, left: float, top: float) -> tuple[float, float]:
        """Returns the data coordinates of a point that is given in shares of the picture's size."""
        x, y = self._to_picture.inverted().transform((left, 1 - top))
        return float(x), float(y)

    def packed(self) -> dict[str, object]:
        """Returns the region as the browser gets it, in shares of the picture's size."""
        x, y = (np.nan_to_num(np.asarray(values, float)) for values in (self.x, self.y))
        left = self._to_picture.transform(np.column_stack([x, np.ones_like(x)]))[:, 0]
        top = 1 - self._to_picture.transform(np.column_stack([np.ones_like(y), y]))[:, 1]
        listed = isinstance(self.text, list)
        return {
            "name": self.name,
            "x": np.nan_to_num(left).round(5).tolist(),
            "y": np.nan_to_num(top).round(5).tolist(),
            "shape": self.shape,
            "text": "{0}" if listed else self.text,
            "fields": [self._packed(field) for field in ([self.text] if listed else self.fields)],
            "dots": self.dots,
            "action": "drag" if self.drag else "click" if self.click else "",
        }

    def _packed(self, field: Field) -> dict[str, object]:
        if isinstance(field, str):
            field = np.zeros(1), [field]
        elif isinstance(field, list):
            field = np.arange(len(field)).reshape(self.shape), field
        numbers, texts = field if isinstance(field, tuple) else (field, None)
        numbers = np.atleast_2d(numbers).astype("<f4")
        return {"shape": numbers.shape, "numbers": numbers.tobytes(), "texts": texts}


def around(places: int, first: int = 0) -> np.ndarray:
    """Returns the edges of cells that are centred on whole numbers."""
    return np.arange(first, first + places + 1) - 0.5


def rows(name: str, axes: Axes, texts: list[str], click: Click = None) -> Region:
    """Returns a region with a row of the axes' full width around each of y = 0, 1, 2 and so on."""
    return Region(name, axes, axes.get_xlim(), around(len(texts)), texts, click=click)


def strips(name: str, axes: Axes, x: Numbers, texts: list[str], click: Click = None) -> Region:
    """Returns a region of strips of the axes' full height, which lie between the edges `x`."""
    return Region(name, axes, x, axes.get_ylim(), texts, click=click)


def columns(name: str, axes: Axes, x: Numbers, texts: list[str], click: Click = None) -> Region:
    """Returns a region with a strip around each x. The last ones may have no text yet."""
    scale = axes.xaxis.get_transform()
    middles = np.convolve(scale.transform(np.array(x, float)), [0.5, 0.5])[1:-1]
    edges = [axes.get_xlim()[0], *scale.inverted().transform(middles), axes.get_xlim()[1]]
    return strips(name, axes, edges[: len(texts) + 1], texts, click)
