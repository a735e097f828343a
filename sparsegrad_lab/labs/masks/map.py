"""The top panel of the masks' picture shows a layer's gradient, entry by entry."""

import math
import re

import numpy as np
from matplotlib.colors import to_rgba_array

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Field, Region, around
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.masks.result import MaskResult

WIDE_BOX, NARROW_BOX = (195, 48, 690, 200), (52, 48, 498, 144)
MOST_ROWS, MOST_UNITS, MOST_CHANNELS = 32, 345, 32
NUMBERED_ROWS, NUMBERED_UNITS = 8, 12  # a gradient this narrow shows its values as numbers
SHADES, RAMPS = 256, (style.DROPPED_SHADES, style.KEPT_SHADES)
FATES = "dropped", "kept", "dropped, and 0 anyway", "kept, but 0"
KEY = {"kept": style.KEPT, "kept, but 0": style.KEPT_ZERO, "dropped": style.DROPPED}


def window(result: MaskResult) -> tuple[slice, slice]:
    """Returns the samples, and the units or channels, that the panel has room for."""
    if result.gradient.ndim > 2:
        return slice(result.row, result.row + 1), slice(0, MOST_CHANNELS)
    rows = NUMBERED_ROWS if result.gradient.shape[1] <= NUMBERED_UNITS else MOST_ROWS
    first = result.row // rows * rows
    part = slice(first, min(first + rows, len(result.gradient)))
    # A wide layer shows the units with the most gradient, since the others have little to keep.
    totals = np.cumsum([0, *result.dense_gradient[part].sum(0)])
    start = (totals[MOST_UNITS:] - totals[:-MOST_UNITS]).argmax() if len(totals) > MOST_UNITS else 0
    return part, slice(int(start), int(start) + MOST_UNITS)


def brief(name: str, length: int) -> str:
    """Returns the end of a long name, behind the number that tells its block from the others."""
    numbers = re.findall(r"\d+", name[: 3 - length]) if len(name) > length else []
    block = numbers[0] if numbers and len(numbers[0]) < 4 else ""
    return block + style.shorten(name, length - len(block)).replace("….", "…")


def _flat(values: np.ndarray, gap: object) -> np.ndarray:
    """Returns a window's entries as a matrix. Feature maps go side by side, with `gap` between."""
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
    side_by_side = cells.reshape(rows, columns, height + 1, -1).swapaxes(1, 2)
    return side_by_side.reshape(rows * (height + 1), -1)


class GradientMap:
    """Adds the panel to a view's background. `draw` then adds each frame's entries."""

    def __init__(self, view: View[MaskResult], result: MaskResult) -> None:
        shape = result.gradient.shape
        height, width = _flat(result.mask[window(result)], False).shape
        first, unit = (part.start if len(shape) == 2 else 0 for part in window(result))
        x, y = self.edges = around(width, unit), around(height, first)
        panel = self.panel = view.panel(WIDE_BOX, NARROW_BOX, xlim=x[[0, -1]], ylim=y[[-1, 0]])
        panel.locator_params(integer=True, min_n_ticks=1)
        which, most = ("only", MOST_UNITS) if len(shape) == 2 else ("first", MOST_CHANNELS)
        part = f" ({which} {most} of {shape[1]:,})" if shape[1] > most else ""
        if len(shape) == 2:
            row = "row (a position)" if result.chosen.is_sequence else "sample"
            panel.set(xlabel=f"output unit{part}", ylabel=row)
        elif len(shape) == 3:
            panel.set(xlabel="position", ylabel=f"channel{part}")
        else:
            panel.set(xticks=[], yticks=[], frame_on=False, aspect="equal", anchor="W")
            panel.set_xlabel(f"one {shape[2]}×{shape[3]} feature map per channel{part}", loc="left")
        name = brief(result.settings.layer or "0", 14 if view.narrow else 22)
        title = f"Gradient at {name}"
        title += "" if view.narrow else f"; {'brighter' if view.dark else 'darker'} is larger"
        left = 10 if view.narrow else WIDE_BOX[0]
        view.figure.text(left / view.width, 1 - 22 / view.height, title, weight="bold", size=10)
        view.key(KEY, handletextpad=0.4)
        # The colours of dropped entries and of kept ones start at 0. A gap and NaN come last.
        dropped, kept = (style.shades(*each)(range(SHADES)) for each in RAMPS)
        table = [style.DROPPED_ZERO, *dropped, style.KEPT_ZERO, *kept, style.PAPER, style.WRONG]
        self.colours = (255 * to_rgba_array(table)).round().astype(np.uint8)

    def draw(self, result: MaskResult) -> None:
        panel, part = self.panel, window(result)
        # The dense gradient sets the scale, so that it holds still while the sliders move.
        largest = result.dense_gradient[part].max() or 1
        values, mask = _flat(result.gradient[part] / largest, -1), _flat(result.mask[part], False)
        places = np.ceil(SHADES * np.sqrt(values.clip(0, 1))).astype(int) + (1 + SHADES) * mask
        places[values < 0], places[_flat(np.isnan(result.signed[part]), False)] = -2, -1
        panel.image(self.colours.take(places, 0))
        if result.gradient.ndim > 2:
            return
        panel.outline((panel.get_xlim()[0], result.row - 0.5, values.shape[1], 1))
        if result.gradient.shape[1] <= NUMBERED_UNITS:
            panel.caption(f"Magnitudes, in percent of {largest:.2g}")
            for (row, unit), value in np.ndenumerate(values):
                ink = style.PAPER if mask[row, unit] and value > 0.05 else style.DENSE
                panel.centred(unit, part[0].start + row, f"{100 * value:.0f}", color=ink)

    def region(self, result: MaskResult) -> Region:
        """Returns the region of the entries. In a matrix of samples, a click chooses the sample."""
        rows, units = window(result)
        gradient, mask = result.gradient[rows], result.mask[rows]
        order = np.argsort(-gradient.reshape(len(gradient), -1), 1, kind="stable")
        rank = 1 + np.argsort(order, 1).reshape(gradient.shape)
        row, *index = np.indices(gradient.shape)
        layer, signed, row = result.chosen, result.signed[rows], rows.start + row
        arrays = [mask + 2 * (signed == 0), signed, rank, layer.sample[row], layer.position[row]]
        fate, g, rank, sample, *place = (_flat(each[:, units], -1) for each in arrays + index)
        fields: list[Field] = [(fate, FATES), g, rank, sample, *place]
        where = ("unit {5}", "channel {5}, position {6}", "channel {5}, at ({6}, {7})")
        whose = "sample {3}" + ", position {4}" * layer.is_sequence
        text = f"{whose}, {where[len(index) - 1]}\ngradient {{1}}, rank {{2}} of {layer.N:,}\n{{0}}"
        click = (lambda i: {"sample": int(sample.flat[i])}) if gradient.ndim == 2 else None
        return Region("entries", self.panel, *self.edges, text, fields, click=click)
