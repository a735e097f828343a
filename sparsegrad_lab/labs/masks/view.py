"""The picture shows a gradient and its mask, the share rule, the cut, and what each layer pays.

`map.py` draws the gradient, which is the top panel.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.regions import Choice, Region, around
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.masks.map import GradientMap, brief, window
from sparsegrad_lab.labs.masks.result import LayerResult, MaskResult

COLOURS = style.KEPT, style.STORED, style.PINK, style.SKY, style.WRONG  # one for each layer
MARKERS = "os^Dv"
BARS = {"work": style.KEPT, "cosine": style.DENSE}
MOST_DOTS, MOST_STAIRS, MOST_IDS = 256, 220, 8
HANDLES = {"S_min": -0.08, "S_max": 1.08}  # They lie beside the dots, and so hide none.


def _layers(result: MaskResult) -> tuple[LayerResult, ...]:
    """Returns the layers that the picture has room for."""
    return result.near(len(COLOURS))


def _handles(result: MaskResult) -> Iterator[tuple[str, float, float, float]]:
    """Yields a handle for each slider on show: its name, its place, and its layer's damping.

    They are on the chosen layer's line, unless S_min and S_max do not move that one.
    """
    layers, line = (result.chosen, *reversed(_layers(result))), result.line
    layer = next((x for x in layers if line and not x.dense and line.zeta**x.depth), None)
    for (name, x), y in zip(HANDLES.items(), layer.line if layer else (), strict=False):
        if line and layer and name in result.settings.shown:
            yield name, x, y, line.zeta**layer.depth


def _dragged_end(name: str, damping: float, x: float, y: float) -> Choice:
    """Returns the value of S_min or S_max that puts its end of a line at the height y."""
    return {name: max(0.0, round(y / damping, 2))}


def _stairs(result: MaskResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns some ranks among the sample's entries, their magnitudes, and which are kept."""
    magnitudes, mask = result.gradient[result.row].ravel(), result.mask[result.row].ravel()
    ranks = np.unique(np.linspace(0, len(mask) - 1, MOST_STAIRS).astype(int))
    entries = np.argsort(-magnitudes, kind="stable")[ranks]
    return ranks, magnitudes[entries], mask[entries]


class MaskView(View[MaskResult]):
    height, narrow_height = 560, 650
    about = "A layer's gradient with its kept entries, each sample's share, and each layer's cost."
    hint = "Point at an entry. Click a row, a dot or a bar. A white square can be dragged."

    def layout(self, result: MaskResult) -> Hashable:
        layers = tuple((layer.name, layer.depth) for layer in _layers(result))
        corner = tuple(part.start for part in window(result) if result.gradient.ndim == 2)
        return layers, result.settings.layer, result.gradient.shape, corner

    def background(self, result: MaskResult) -> None:
        self.input = self.blank((15, 60, 120, 120), (20, 515, 100, 100))
        self.map = GradientMap(self, result)

        limits = {"xlim": (-0.02, 1.02), "ylim": (0, 1.04)}
        self.rule = self.panel((72, 345, 220, 165), (68, 285, 205, 130), **limits)
        self.rule.set(title="Share that each sample keeps", xlabel="error ÷ largest error")
        self.rule.set(xlim=(-0.13, 1.13), xticks=[0, 0.5, 1], ylabel="entries kept")
        self.rule.in_percent("xy")
        self.cut = self.panel(
            (360, 345, 220, 165), (215, 515, 325, 88), title="One sample's entries"
        )
        self.cut.set(xlabel="sorted, largest first", ylabel="magnitude ÷ largest", **limits)
        self.cut.in_percent("x")

        names = [layer.name for layer in _layers(result)]
        self.bars = self.panel((690, 345, 195, 165), (365, 285, 185, 130), xlim=(0, 1.27))
        self.bars.set(
            title="Work and agreement", xticks=[0, 0.5, 1], xlabel="1 = nothing is skipped"
        )
        self.bars.label_rows([brief(name, 8 if self.narrow else 11) for name in names])
        self.bars.get_yticklabels()[names.index(result.chosen.name)].set_fontweight("bold")
        self.bars.key(BARS, loc=(-0.03, 1.01))
        self._name_lines(names)

    def _name_lines(self, names: list[str]) -> None:
        """Says which line is whose: in a legend, or beside the bars if the names are too long."""
        if max(map(len, names)) <= 18 // len(names) + 1:
            key = {
                name: {"color": COLOURS[i], "marker": MARKERS[i], "markersize": 4}
                for i, name in enumerate(names)
            }
            self.rule.key(key, loc=(-0.03, 1.01), handletextpad=0.3, columnspacing=0.6)
            return
        self.rule.caption("The bars name the markers")
        self.bars.tick_params("y", length=0, pad=11)
        for row in range(len(names)):
            self.bars.beside_row(row, -0.04, MARKERS[row], 5, COLOURS[row])

    def foreground(self, result: MaskResult) -> None:
        self._draw_input(result)
        self.map.draw(result)
        self._draw_cut(result)
        for i, layer in enumerate(_layers(result)):
            if layer.line:
                self.rule.shape((0, 1), layer.line, edge=COLOURS[i], linewidth=1.2)
            dots = layer.error[:MOST_DOTS], layer.K[:MOST_DOTS] / layer.N
            on_top = 2 + (layer is result.chosen)
            self.rule.mark(*dots, MARKERS[i], 3.5, COLOURS[i], clip_on=True, zorder=on_top)
            work = f"{layer.work:.{int(layer.work < 0.01)}%}"
            self._draw_bar(i - 0.42, layer.work, work, BARS["work"])
            self._draw_bar(i + 0.04, layer.cosine, f"{layer.cosine:z.2f}", BARS["cosine"])
        chosen = result.chosen
        point = chosen.error[result.row], chosen.K[result.row] / chosen.N
        self.rule.mark(*point, "o", 11, fill="none", zorder=4)
        for _, x, y, _ in _handles(result):
            self.rule.shape((x, round(x)), (y, y), edge=style.DENSE)
            self.rule.mark(x, y, "s", 7, fill=style.PAPER, linewidth=1.6)

    def _draw_bar(self, top: float, value: float, text: str, colour: str) -> None:
        length = value if value > 0 else 0  # a cosine may be negative, or NaN
        self.bars.box((0, top, length, 0.38), colour)
        self.bars.label(length + 0.03, top + 0.21, text, va="center", size=9)

    def _draw_input(self, result: MaskResult) -> None:
        image = result.image
        self.input.caption(f"Sample {result.settings.sample}")
        if image.ndim == 1 and image.dtype.kind == "i":  # token ids, which make no picture
            ids = [*map(str, image[:MOST_IDS]), "…" * (len(image) > MOST_IDS)]
            lines = [" ".join(ids[i : i + 2]) for i in range(0, len(ids), 2)]
            self.input.text(0, 0.97, "\n".join(["ids:", *lines]), va="top")
        else:
            flat = image.reshape(-1, *image.shape[-2:]).mean(0) if image.ndim > 1 else image
            self.input.image(np.atleast_2d(flat), style.shades(style.PAPER, style.DENSE))

    def _draw_cut(self, result: MaskResult) -> None:
        magnitudes, mask = result.gradient[result.row].ravel(), result.mask[result.row].ravel()
        N, K = len(magnitudes), int(mask.sum())
        ranks, heights, kept = _stairs(result)
        edges, heights = np.append(ranks, N) / N, heights / (magnitudes.max() or 1)
        for values, colour in ((heights, style.DROPPED), (heights * kept, style.KEPT)):
            self.cut.shape(edges.repeat(2), [0, *values.repeat(2), 0], fill=colour)
        if result.settings.policy.pick == "top":  # the other picks make no clean cut
            self.cut.shape([K / N] * 2, (0, 1.04), edge=style.DENSE, is_dashed=True)
        held = magnitudes[mask].sum() / (magnitudes.sum() or 1)
        self.cut.caption(f"The {K:,} kept hold{'s' * (K == 1)} {held:.0%} of the sum")
        zeros = f"{(magnitudes == 0).mean():.0%} are zero"
        self.cut.label(0.97, 0.8, zeros, ha="right")

    def notes(self, result: MaskResult) -> str:
        return style.code_note(result.formula)

    def regions(self, result: MaskResult) -> Iterator[Region]:
        yield self.map.region(result)
        for name, x, y, damping in _handles(result):
            text = f"{name} = {getattr(result.line, name):g}\nDrag up or down"
            drag = partial(_dragged_end, name, damping)
            yield Region(name, self.rule, [x], [y], text, dots=True, drag=drag)

        layers = _layers(result)
        dots = [(layer, row) for layer in layers for row in range(min(len(layer.K), MOST_DOTS))]
        choices = [{"layer": layer.name, "sample": int(layer.sample[row])} for layer, row in dots]
        texts = [
            f"{layer.whose(row)} at {layer.name}\n"
            f"Its error is {layer.error[row]:.0%} of the largest so far\n"
            f"It keeps {layer.K[row]:,} of {layer.N:,} entries"
            for layer, row in dots
        ]
        xs, ys = np.transpose([(layer.error[row], layer.K[row] / layer.N) for layer, row in dots])
        yield Region("samples", self.rule, xs, ys, texts, dots=True, click=choices.__getitem__)

        texts = [
            f"{layer.name}, with {layer.depth} layer{'s' * (layer.depth != 1)} after it\n"
            f"It does {layer.work:.1%} of the usual backward work\n"
            f"Its weight gradient has a cosine of {layer.cosine:.3f} with the true one"
            for layer in layers
        ]
        edges = (-0.35, 1.27), around(len(layers))  # the names can be clicked too
        yield Region("layers", self.bars, *edges, texts, click=lambda i: {"layer": layers[i].name})

        (ranks, heights, kept), N = _stairs(result), result.chosen.N
        text = "rank {0} by magnitude\nmagnitude {1}, {2}"
        fields = ranks + 1, heights, (kept, ("dropped", "kept"))
        yield Region("cut", self.cut, np.append(ranks, N) / N, (0, 1), text, fields)
