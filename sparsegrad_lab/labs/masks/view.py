"""A gradient and its mask, the share rule, the cut, and what each layer pays."""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle, StepPatch
from matplotlib.ticker import PercentFormatter

from sparsegrad_lab.labs._shared.regions import Choice, Region, around
from sparsegrad_lab.labs._shared.style import (
    DENSE,
    DROPPED,
    KEPT,
    PAPER,
    PINK,
    SKY,
    STORED,
    WRONG,
    code_note,
    shades,
)
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.masks.map import GradientMap, brief, window
from sparsegrad_lab.labs.masks.result import LayerResult, MaskResult

LAYER_STYLES = ((KEPT, "o"), (STORED, "s"), (PINK, "^"), (SKY, "D"), (WRONG, "v"))
MOST_DOTS, MOST_STAIRS, MOST_IDS = 256, 220, 8
ENDS = "S_min", "S_max"


def _layers(result: MaskResult) -> tuple[LayerResult, ...]:
    return result.near(len(LAYER_STYLES))


def _draggable(result: MaskResult) -> LayerResult | None:
    """The chosen layer's line has the handles, unless S_min and S_max do not move it."""
    layers, line = (result.chosen, *reversed(_layers(result))), result.settings.line
    return next((x for x in layers if line and not x.dense and line.zeta**x.depth), None)


def _stairs(result: MaskResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some ranks of the chosen sample's entries, their magnitudes, and whether they are kept."""
    magnitudes, mask = result.gradient[result.row].ravel(), result.mask[result.row].ravel()
    ranks = np.unique(np.linspace(0, len(mask) - 1, MOST_STAIRS).astype(int))
    entries = np.argsort(-magnitudes, kind="stable")[ranks]
    return ranks, magnitudes[entries], mask[entries]


class MaskView(View[MaskResult]):
    height, narrow_height = 560, 650
    about = "A layer's gradient with its kept entries, each sample's share, and each layer's cost."
    hint = "Point at an entry. Click a row, a dot or a bar. If the line has square ends, drag them."

    def layout(self, result: MaskResult) -> Hashable:
        layers = tuple((layer.name, layer.depth) for layer in _layers(result))
        corner = tuple(part.start for part in window(result) if result.gradient.ndim == 2)
        return layers, result.settings.layer, result.gradient.shape, corner

    def background(self, result: MaskResult) -> None:
        bare = {"xticks": [], "yticks": [], "frame_on": False}
        self.image = self.axes((15, 60, 120, 120), (20, 515, 100, 100), **bare)
        self.map = GradientMap(self, result)

        percent = {"ylim": (0, 1.04), "xlim": (-0.02, 1.02)}
        self.rule = self.axes((72, 345, 220, 165), (68, 285, 205, 130), **percent)
        self.rule.set_title("Share kept of each sample", pad=22)
        self.rule.set(xlabel="error, Y / Y_max", ylabel="K / N")
        self.rule.yaxis.set_major_formatter(PercentFormatter(1))
        self.cut = self.axes((360, 345, 220, 165), (215, 515, 325, 88), **percent)
        self.cut.set_title("The sample's cut", pad=22)
        self.cut.set(xlabel="entries, largest first", ylabel="|g| / largest")
        self.cut.xaxis.set_major_formatter(PercentFormatter(1))

        layers = _layers(result)
        self.bars = self.axes((690, 345, 195, 165), (365, 285, 185, 130), xlim=(0, 1.27))
        self.bars.set_title("Cost and agreement", pad=22)
        self.bars.set(
            xticks=[0, 0.5, 1], xlabel="1 = the dense pass", ylim=(len(layers) - 0.5, -0.5)
        )
        names = [brief(layer.name, 8 if self.narrow else 11) for layer in layers]
        self.bars.set_yticks(range(len(layers)), names)
        self.bars.get_yticklabels()[layers.index(result.chosen)].set_fontweight("bold")
        handles = [Patch(color=KEPT, label="work"), Patch(color=DENSE, label="cosine")]
        self.bars.legend(handles=handles, ncols=2, loc=(-0.03, 1.01))
        self._key(layers)

    def _key(self, layers: tuple[LayerResult, ...]) -> None:
        """Says which line is whose: in a legend, or beside the bars if names are too long."""
        names = [layer.name for layer in layers]
        if max(map(len, names)) <= 18 // len(layers) + 1:
            lines = [
                self.rule.plot([], [], color=colour, marker=marker, markersize=4)[0]
                for colour, marker in LAYER_STYLES[: len(layers)]
            ]
            self.rule.legend(
                lines, names, ncols=5, loc=(-0.03, 1.01), handletextpad=0.3, columnspacing=0.6
            )
            return
        caption(self.rule, "Marked as at the bars")
        self.bars.tick_params("y", length=0, pad=11)
        place = self.bars.get_yaxis_transform()
        for row, (colour, marker) in enumerate(LAYER_STYLES[: len(layers)]):
            self.bars.plot(
                -0.04, row, marker, color=colour, markersize=5, transform=place, clip_on=False
            )

    def foreground(self, result: MaskResult) -> None:
        self._draw_input(result)
        self.map.draw(result)
        self._draw_cut(result)
        for index, layer in enumerate(_layers(result)):
            colour, marker = LAYER_STYLES[index]
            if layer.line:
                self.rule.add_artist(Line2D((0, 1), layer.line, color=colour, linewidth=1.2))
            dots = layer.error[:MOST_DOTS], layer.K[:MOST_DOTS] / layer.N
            self.rule.add_artist(Line2D(*dots, ls="", color=colour, marker=marker, markersize=3.5))
            for offset, value, text, fill in (
                (-0.42, layer.work, f"{layer.work:.{int(layer.work < 0.01)}%}", KEPT),
                (0.04, layer.cosine, f"{layer.cosine:z.2f}", DENSE),
            ):
                length = value if value > 0 else 0
                self.bars.add_artist(
                    Rectangle((0, index + offset), length, 0.38, color=fill, linewidth=0)
                )
                self.bars.text(length + 0.03, index + offset + 0.21, text, va="center", size=9)
        chosen = result.chosen
        point = chosen.error[result.row], chosen.K[result.row] / chosen.N
        self.rule.plot(*point, "o", color=DENSE, markerfacecolor="none", markersize=11)
        if handled := _draggable(result):
            look = {"color": DENSE, "markerfacecolor": PAPER, "markeredgewidth": 1.6}
            self.rule.plot((0, 1), handled.line, "s", markersize=7, clip_on=False, **look)  # type: ignore[arg-type]

    def _draw_input(self, result: MaskResult) -> None:
        image = result.image
        caption(self.image, f"Sample {result.settings.sample}")
        if image.ndim == 1 and image.dtype.kind == "i":  # token ids, which make no picture
            ids = [*map(str, image[:MOST_IDS]), "…" * (len(image) > MOST_IDS)]
            lines = [" ".join(ids[i : i + 2]) for i in range(0, len(ids), 2)]
            self.image.text(
                0, 0.97, "\n".join(["ids:", *lines]), va="top", transform=self.image.transAxes
            )
            return
        image = (
            image.reshape(-1, *image.shape[-2:]).mean(0) if image.ndim > 1 else np.atleast_2d(image)
        )
        self.image.imshow(
            image, shades(PAPER, DENSE), extent=(0, 1, 0, 1), aspect="auto", interpolation="nearest"
        )

    def _draw_cut(self, result: MaskResult) -> None:
        magnitudes, mask = result.gradient[result.row].ravel(), result.mask[result.row].ravel()
        N, K = len(magnitudes), int(mask.sum())
        ranks, heights, kept = _stairs(result)
        edges, heights = np.append(ranks, N) / N, heights / (magnitudes.max() or 1)
        for values, colour in ((heights, DROPPED), (heights * kept, KEPT)):
            self.cut.add_artist(StepPatch(values, edges, color=colour, linewidth=0))
        if result.settings.policy.pick == "top":  # the other picks make no clean cut
            self.cut.axvline(K / N, color=DENSE, linewidth=1, linestyle="--")
        held = magnitudes[mask].sum() / (magnitudes.sum() or 1)
        caption(self.cut, f"{K:,} of {N:,} hold {held:.0%} of Y")
        zeros = f"{(magnitudes == 0).mean():.0%} are 0"
        self.cut.text(0.97, 0.8, zeros, ha="right", backgroundcolor=PAPER)

    def notes(self, result: MaskResult) -> str:
        return code_note(result.formula)

    def regions(self, result: MaskResult) -> Iterator[Region]:
        yield from self.map.regions(result)
        if (handled := _draggable(result)) and (policy := result.settings.line):
            for x, name in enumerate(ENDS):
                text = f"{name} = {getattr(policy, name):g}\nDrag up or down"
                drag = partial(_end, name, policy.zeta**handled.depth)
                yield Region(name, self.rule, [x], [handled.line[x]], text, dots=True, drag=drag)

        layers = _layers(result)
        rows = [(layer, row) for layer in layers for row in range(min(len(layer.K), MOST_DOTS))]
        choices = [{"layer": x.name, "sample": int(x.sample[i])} for x, i in rows]
        texts = [
            f"{layer.whose(row)} at {layer.name}\nY / Y_max = {layer.error[row]:.2f}\n"
            f"keeps {layer.K[row]:,} of {layer.N:,}"
            for layer, row in rows
        ]
        errors, shares = zip(*((x.error[i], x.K[i] / x.N) for x, i in rows), strict=True)
        yield Region(
            "samples", self.rule, errors, shares, texts, dots=True, click=choices.__getitem__
        )

        texts = [
            f"{layer.name}, at depth {layer.depth}\n{layer.work:.1%} of the dense work\n"
            f"cosine {layer.cosine:.3f} to the dense weight gradient"
            for layer in layers
        ]
        edges = (-0.35, 1.27), around(len(layers))
        yield Region("layers", self.bars, *edges, texts, click=lambda i: {"layer": layers[i].name})

        (ranks, heights, kept), N = _stairs(result), result.chosen.N
        fields = ranks + 1, heights, (kept, ("dropped", "kept"))
        yield Region(
            "cut", self.cut, np.append(ranks, N) / N, (0, 1), "rank {0}\n|g| = {1}, {2}", fields
        )


def _end(name: str, damping: float, x: float, y: float) -> Choice:
    return {name: max(0.0, round(y / damping, 2))}
