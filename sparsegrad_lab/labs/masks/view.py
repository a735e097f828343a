"""A gradient and its mask, the share rule, the cut, and what each layer pays."""

import math
from collections.abc import Hashable

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import PercentFormatter

from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    KEPT,
    PINK,
    SKY,
    STORED,
    WRONG,
    shorten,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.masks.experiment import MaskResult

KEPT_SHADES = LinearSegmentedColormap.from_list("kept", ["#7DBFEA", KEPT, "#00243A"])
DROPPED_SHADES = LinearSegmentedColormap.from_list("dropped", ["#E2E2E2", "#666666"])
KEPT_ZERO, DROPPED_ZERO = (215, 236, 250, 255), (250, 250, 250, 255)
LAYER_STYLES = ((KEPT, "o"), (STORED, "s"), (PINK, "^"), (SKY, "D"), (WRONG, "v"))
MAP_WIDTH, MAP_HEIGHT = 690, 200
MOST_ROWS, MOST_UNITS, MOST_CHANNELS = 32, 345, 32
NUMBERED_ROWS, NUMBERED_UNITS = 8, 12


def _window(result: MaskResult) -> tuple[slice, ...]:
    """The part of the gradient that fits the picture."""
    if result.gradient.ndim > 2:
        return slice(result.row, result.row + 1), slice(0, MOST_CHANNELS)
    rows = NUMBERED_ROWS if result.gradient.shape[1] <= NUMBERED_UNITS else MOST_ROWS
    first = result.row // rows * rows
    return slice(first, min(first + rows, len(result.gradient))), slice(0, MOST_UNITS)


def _mosaic(maps: np.ndarray) -> np.ndarray:
    """(channels, height, width, RGBA) side by side, with white gaps."""
    count, height, width, _ = maps.shape
    columns = min(
        range(1, count + 1),
        key=lambda c: max(
            c * (width + 1) / MAP_WIDTH, math.ceil(count / c) * (height + 1) / MAP_HEIGHT
        ),
    )
    rows = math.ceil(count / columns)
    cells = np.pad(maps, ((0, rows * columns - count), (0, 1), (0, 1), (0, 0)), constant_values=255)
    cells = cells.reshape(rows, columns, height + 1, width + 1, 4)
    return cells.transpose(0, 2, 1, 3, 4).reshape(rows * (height + 1), -1, 4)


def _coloured(result: MaskResult) -> np.ndarray:
    window = _window(result)
    # The dense gradient sets the scale, so that it holds still while the sliders move.
    shade = np.sqrt(result.gradient[window] / (result.dense_gradient[window].max() or 1)).clip(0, 1)
    kept, dropped = KEPT_SHADES(shade, bytes=True), DROPPED_SHADES(shade, bytes=True)
    kept[shade == 0], dropped[shade == 0] = KEPT_ZERO, DROPPED_ZERO
    colours = np.where(result.mask[window][..., None], kept, dropped)
    if result.gradient.ndim == 2:
        return colours
    return colours[0] if result.gradient.ndim == 3 else _mosaic(colours[0])


class MaskView(View[MaskResult]):
    height = 560

    def layout(self, result: MaskResult) -> Hashable:
        layers = tuple((layer.name, layer.depth) for layer in result.near(len(LAYER_STYLES)))
        first_row = _window(result)[0].start if result.gradient.ndim == 2 else 0
        return layers, result.settings.layer, result.gradient.shape, first_row

    def background(self, result: MaskResult) -> None:
        self.image = self.axes(15, 60, 120, 120, xticks=[], yticks=[], frame_on=False)
        self._map_background(result)

        percent = {"ylim": (0, 1.04), "xlim": (-0.02, 1.02)}
        self.rule = self.axes(72, 345, 220, 165, xlabel="error, Y / Y_max", **percent)
        self.rule.set_title("Share kept of each sample", pad=22)
        self.rule.set_ylabel("K / N")
        self.rule.yaxis.set_major_formatter(PercentFormatter(1))
        self.cut = self.axes(360, 345, 220, 165, xlabel="entries, largest first", **percent)
        self.cut.set_title("The sample's cut", pad=22)
        self.cut.set_ylabel("|g| / largest |g|")
        self.cut.xaxis.set_major_formatter(PercentFormatter(1))

        layers = result.near(len(LAYER_STYLES))
        self.bars = self.axes(690, 345, 195, 165, xlim=(0, 1.27), ylim=(len(layers) - 0.5, -0.5))
        self.bars.set_title("Cost and agreement", pad=22)
        self.bars.set(xticks=[0, 0.5, 1], xlabel="1 = the dense backward pass")
        self.bars.set_yticks(range(len(layers)), [shorten(layer.name, 11) for layer in layers])
        handles = [Patch(color=KEPT, label="work"), Patch(color=DENSE, label="cosine to dense")]
        self.bars.legend(handles=handles, ncols=2, loc=(-0.03, 1.01))
        lines = [
            self.rule.plot([], [], color=colour, marker=marker, markersize=4)[0]
            for colour, marker in LAYER_STYLES[: len(layers)]
        ]
        names = [shorten(layer.name, 18 // len(layers) + 1) for layer in layers]
        self.rule.legend(
            lines, names, ncols=5, loc=(-0.03, 1.01), handletextpad=0.3, columnspacing=0.6
        )

    def _map_background(self, result: MaskResult) -> None:
        shape = result.gradient.shape
        height, width = _coloured(result).shape[:2]
        first = _window(result)[0].start if len(shape) == 2 else 0
        self.extent = (-0.5, width - 0.5, first + height - 0.5, first - 0.5)
        self.map = self.axes(
            195, 48, MAP_WIDTH, MAP_HEIGHT, xlim=self.extent[:2], ylim=self.extent[2:]
        )
        most = MOST_UNITS if len(shape) == 2 else MOST_CHANNELS
        part = f" (first {most} of {shape[1]})" if shape[1] > most else ""
        if len(shape) == 2:
            self.map.set(xlabel=f"output unit{part}", ylabel="sample")
        elif len(shape) == 3:
            self.map.set(xlabel="position", ylabel=f"channel{part}")
        else:
            self.map.set(xticks=[], yticks=[], frame_on=False, aspect="equal", anchor="W")
            self.map.set_xlabel(
                f"one {shape[2]}×{shape[3]} feature map per channel{part}", loc="left"
            )
        if len(shape) < 4:
            self.map.locator_params(integer=True)
        title = f"|g| at layer {shorten(result.settings.layer or '0')}; darker is larger"
        self.figure.text(195 / 900, 1 - 22 / self.height, title, weight="bold", size=10)
        handles = [Patch(color=KEPT, label="kept"), Patch(color=DROPPED, label="dropped")]
        handles.insert(
            1, Patch(color="#{:02x}{:02x}{:02x}".format(*KEPT_ZERO), label="kept, but 0")
        )
        self.figure.legend(handles=handles, ncols=3, loc="upper right")

    def foreground(self, result: MaskResult) -> None:
        self._draw_input(result)
        self._draw_map(result)
        self._draw_cut(result)
        for index, layer in enumerate(result.near(len(LAYER_STYLES))):
            colour, marker = LAYER_STYLES[index]
            self.rule.plot((0, 1), layer.line, color=colour, linewidth=1.2)
            self.rule.plot(
                layer.error[:256], layer.K[:256] / layer.N, marker, color=colour, markersize=3.5
            )
            for offset, value, text, fill in (
                (-0.36, layer.work, f"{layer.work:.{int(layer.work < 0.01)}%}", KEPT),
                (0.02, layer.cosine, f"{layer.cosine:.2f}", DENSE),
            ):
                length = value if value > 0 else 0
                self.bars.add_artist(
                    Rectangle((0, index + offset), length, 0.34, color=fill, linewidth=0)
                )
                self.bars.text(length + 0.03, index + offset + 0.19, text, va="center", size=9)
        chosen = result.chosen
        point = chosen.error[result.row], chosen.K[result.row] / chosen.N
        self.rule.plot(*point, "o", color=DENSE, markerfacecolor="none", markersize=11)

    def _draw_input(self, result: MaskResult) -> None:
        image = result.image
        image = (
            image.reshape(-1, *image.shape[-2:]).mean(0) if image.ndim > 1 else np.atleast_2d(image)
        )
        self.image.imshow(
            image, "gray_r", extent=(0, 1, 0, 1), aspect="auto", interpolation="nearest"
        )
        caption(self.image, f"Sample {result.settings.sample}")

    def _draw_map(self, result: MaskResult) -> None:
        aspect = self.map.get_aspect()
        self.map.imshow(
            _coloured(result), extent=self.extent, aspect=aspect, interpolation="nearest"
        )
        if result.gradient.ndim > 2:
            return
        corner, width = (-0.5, result.row - 0.5), self.extent[1] + 0.5
        self.map.add_artist(Rectangle(corner, width, 1, fill=False, color=DENSE, clip_on=False))
        if result.gradient.shape[1] <= NUMBERED_UNITS:
            window = _window(result)
            values, largest = result.gradient[window], result.dense_gradient[window].max() or 1
            caption(self.map, f"|g| in percent of {largest:.2g}")
            for (row, unit), value in np.ndenumerate(values / largest):
                dark = result.mask[window][row, unit] and value > 0.05
                place = unit, window[0].start + row
                self.map.text(
                    *place,
                    f"{100 * value:.0f}",
                    ha="center",
                    va="center",
                    color="white" if dark else DENSE,
                )

    def _draw_cut(self, result: MaskResult) -> None:
        magnitudes, mask = result.gradient[result.row].ravel(), result.mask[result.row].ravel()
        N, K = len(magnitudes), int(mask.sum())
        order = np.argsort(-magnitudes)
        ranks = np.unique(np.linspace(0, N - 1, 220).astype(int))
        edges = np.append(ranks, N) / N
        heights = magnitudes[order[ranks]] / (magnitudes.max() or 1)
        for values, colour in ((heights, DROPPED), (heights * mask[order[ranks]], KEPT)):
            self.cut.fill_between(
                edges, np.append(values, 0), step="post", color=colour, linewidth=0
            )
        if result.settings.policy.pick == "top":  # the other picks make no clean cut
            self.cut.axvline(K / N, color=DENSE, linewidth=1, linestyle="--")
        held = magnitudes[mask].sum() / (magnitudes.sum() or 1)
        caption(self.cut, f"{K:,} of {N:,} hold {held:.0%} of Y")
        self.cut.text(
            0.97, 0.9, f"{(magnitudes == 0).mean():.0%} are 0", ha="right", backgroundcolor="white"
        )
