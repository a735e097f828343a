"""The top panel of the masks' picture: a layer's gradient, entry by entry."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Field, Region, around
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PAPER, shades, shorten
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.masks.result import MaskResult

WIDE_BOX, NARROW_BOX = (195, 48, 690, 200), (52, 48, 498, 144)
MOST_ROWS, MOST_UNITS, MOST_CHANNELS = 32, 345, 32
NUMBERED_ROWS, NUMBERED_UNITS = 8, 12
FATES = "dropped", "kept", "dropped, and 0 anyway", "kept, but 0"


def window(result: MaskResult) -> tuple[slice, slice]:
    """The part of the gradient that fits the picture."""
    if result.gradient.ndim > 2:
        return slice(result.row, result.row + 1), slice(0, MOST_CHANNELS)
    rows = NUMBERED_ROWS if result.gradient.shape[1] <= NUMBERED_UNITS else MOST_ROWS
    first = result.row // rows * rows
    part = slice(first, min(first + rows, len(result.gradient)))
    # Of a wide layer, the units with the most gradient: there is little to keep among the others.
    totals = np.cumsum([0, *result.dense_gradient[part].sum(0)])
    start = (totals[MOST_UNITS:] - totals[:-MOST_UNITS]).argmax() if len(totals) > MOST_UNITS else 0
    return part, slice(int(start), int(start) + MOST_UNITS)


def brief(name: str, length: int) -> str:
    """The end of a long name, behind the number that tells its block from the others."""
    numbers = re.findall(r"\d+", name[: 3 - length]) if len(name) > length else []
    block = numbers[0] if numbers and len(numbers[0]) < 4 else ""
    return block + shorten(name, length - len(block)).replace("….", "…")


def _flat(values: np.ndarray, gap: object) -> np.ndarray:
    """A window's entries as (rows, columns). Feature maps go side by side, with gaps."""
    if values.ndim < 4:
        return values.reshape(values.shape[-2:])
    _, count, height, width = values.shape
    aspect = WIDE_BOX[2] / WIDE_BOX[3]
    columns = min(
        range(1, count + 1),
        key=lambda c: max(c * (width + 1) / aspect, math.ceil(count / c) * (height + 1)),
    )
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + 1, width + 1), gap, values.dtype)
    cells[:count, :-1, :-1] = values[0]
    return (
        cells.reshape(rows, columns, height + 1, -1).swapaxes(1, 2).reshape(rows * (height + 1), -1)
    )


class GradientMap:
    def __init__(self, view: View[MaskResult], result: MaskResult) -> None:
        shape = result.gradient.shape
        height, width = _flat(result.mask[window(result)], False).shape
        first, unit = (part.start if len(shape) == 2 else 0 for part in window(result))
        self.edges = around(width, unit), around(height, first)
        self.extent = (unit - 0.5, unit + width - 0.5, first + height - 0.5, first - 0.5)
        axes = self.axes = view.axes(
            WIDE_BOX, NARROW_BOX, xlim=self.extent[:2], ylim=self.extent[2:]
        )
        most = MOST_UNITS if len(shape) == 2 else MOST_CHANNELS
        part = f" ({'first' if len(shape) > 2 else 'the busiest'} {most} of {shape[1]:,})"
        part = part if shape[1] > most else ""
        if len(shape) == 2:
            row = "row (a position)" if result.chosen.is_sequence else "sample"
            axes.set(xlabel=f"output unit{part}", ylabel=row)
        elif len(shape) == 3:
            axes.set(xlabel="position", ylabel=f"channel{part}")
        else:
            axes.set(xticks=[], yticks=[], frame_on=False, aspect="equal", anchor="W")
            axes.set_xlabel(f"one {shape[2]}×{shape[3]} feature map per channel{part}", loc="left")
        if len(shape) < 4:
            axes.locator_params(integer=True)
        name = brief(result.settings.layer or "0", 9 if view.narrow else 30)
        title = f"|g| at {name}; {'brighter' if view.dark else 'darker'} is larger"
        left = 10 if view.narrow else WIDE_BOX[0]
        view.figure.text(left / view.width, 1 - 22 / view.height, title, weight="bold", size=10)
        keys = {"kept": KEPT, "kept, but 0": style.KEPT_ZERO, "dropped": DROPPED}
        handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
        view.figure.legend(handles=handles, ncols=3, loc="upper right", handletextpad=0.4)

    def draw(self, result: MaskResult) -> None:
        axes, part = self.axes, window(result)
        # The dense gradient sets the scale, so that it holds still while the sliders move.
        largest = result.dense_gradient[part].max() or 1
        values, mask = _flat(result.gradient[part] / largest, -1), _flat(result.mask[part], False)
        ramp = np.sqrt(values.clip(0, 1))
        kept = shades(*style.KEPT_SHADES)(ramp, bytes=True)
        dropped = shades(*style.DROPPED_SHADES)(ramp, bytes=True)
        flat = 255 * to_rgba_array([style.KEPT_ZERO, style.DROPPED_ZERO, PAPER])
        kept[values == 0], dropped[values == 0], dropped[values < 0] = flat.round()
        colours = np.where(mask[..., None], kept, dropped)
        axes.imshow(colours, extent=self.extent, aspect=axes.get_aspect(), interpolation="nearest")
        if result.gradient.ndim > 2:
            return
        corner, width = (self.extent[0], result.row - 0.5), self.extent[1] - self.extent[0]
        axes.add_artist(Rectangle(corner, width, 1, fill=False, color=DENSE, clip_on=False))
        if result.gradient.shape[1] <= NUMBERED_UNITS:
            caption(axes, f"|g| in percent of {largest:.2g}")
            for (row, unit), value in np.ndenumerate(values):
                ink = PAPER if mask[row, unit] and value > 0.05 else DENSE
                place = unit, part[0].start + row
                axes.text(*place, f"{100 * value:.0f}", ha="center", va="center", color=ink)

    def regions(self, result: MaskResult) -> Iterator[Region]:
        rows, units = window(result)
        gradient, mask = result.gradient[rows], result.mask[rows]
        order = np.argsort(-gradient.reshape(len(gradient), -1), 1, kind="stable")
        rank = 1 + np.argsort(order, 1).reshape(gradient.shape)
        row, *index = np.indices(gradient.shape)
        layer, signed, row = result.chosen, result.signed[rows], rows.start + row
        owner = layer.sample[row], layer.position[row]
        values: Any = mask + 2 * (signed == 0), signed, rank, *owner, *index
        fate, *numbers = (_flat(each[:, units], -1) for each in values)
        where = ("unit {5}", "channel {5}, position {6}", "channel {5}, at ({6}, {7})")
        whose = "sample {3}" + ", position {4}" * layer.is_sequence
        text = f"{whose}, {where[len(index) - 1]}\ng = {{1}}, rank {{2}} of {layer.N:,}"
        fields: list[Field] = [(fate, FATES), *numbers]
        yield Region(
            "entries",
            self.axes,
            *self.edges,
            text + "\n{0}",
            fields,
            click=(lambda i: {"sample": int(numbers[2].flat[i])}) if gradient.ndim == 2 else None,
        )
