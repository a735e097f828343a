"""One sample's outer product, everybody's norms, and the samples with the largest."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, PAPER, WRONG, shades
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.per_sample.experiment import PerSampleResult
from sparsegrad_lab.labs.per_sample.recipe import GALLERY

BARE: dict[str, Any] = {"xticks": [], "yticks": []}
FILL: dict[str, Any] = {"extent": (0, 1, 0, 1), "aspect": "auto", "interpolation": "nearest"}
MOST_INPUTS, MOST_CLASSES = 290, 150


def _histogram(result: PerSampleResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts, edges = np.histogram(result.norms, 40, (0, result.norms[0] or 1))
    return edges, counts, np.histogram(result.norms[result.planted], edges)[0]


class PerSampleView(View[PerSampleResult]):
    height, narrow_height = 520, 660
    about = "One sample's gradient, a histogram of all norms, and the samples with the largest."
    hint = "Click an image or a bar to see that sample's gradient, and point at its entries."

    def layout(self, result: PerSampleResult) -> Hashable:
        return result.norms.tobytes()

    def background(self, result: PerSampleResult) -> None:
        self.image = self.axes((15, 85, 100, 100), frame_on=False, **BARE)
        self.x = self.axes((185, 60, 290, 16), (185, 50, 360, 16), **BARE)
        several = f"Head's largest g ⊗ activation, of {result.terms}"
        self.x.set_title(
            several if result.terms > 1 else "Head's gradient = g ⊗ activation", pad=22
        )
        self.g = self.axes((160, 85, 16, 150), (160, 75, 16, 110), ylabel="g, by class", **BARE)
        self.outer = self.axes((185, 85, 290, 150), (185, 75, 360, 110), **BARE)
        self.outer.set_xlabel("orange is positive, blue negative")
        for axes in (self.x, self.g, self.outer):
            axes.spines[:].set(visible=True, color=DROPPED, position=("outward", 1))

        edges, counts, _ = _histogram(result)
        limits = {"xlim": (0, edges[-1]), "ylim": (0, 1.1 * counts.max() ** 0.5)}
        self.norms = self.axes((565, 60, 320, 175), (62, 262, 483, 135), **limits)
        self.norms.set_title("Clipping", pad=22)
        ticks = [n for n in (0, 10, 50, 100, 200, 400, 800) if n <= counts.max()]
        self.norms.set_yticks(np.sqrt(ticks), list(map(str, ticks)))
        self.norms.set(xlabel="norm of a sample's gradient", ylabel="samples (√ scale)")
        kinds = {"whole": KEPT, "scaled down": DROPPED, "planted": WRONG}
        corner: Any = "upper left" if np.median(result.norms) > edges[-1] / 2 else "upper right"
        self.norms.legend(handles=[Patch(color=c, label=k) for k, c in kinds.items()], loc=corner)

        self.gallery = self.axes(
            (15, 335, 870, 175), (5, 500, 550, 150), xlim=(0, GALLERY / 2), ylim=(2, 0)
        )
        self.gallery.set_title("The largest norms, with the labels that they were given", pad=22)
        self.gallery.set_axis_off()
        for rank, image in enumerate(result.images[:GALLERY]):
            row, column = divmod(rank, GALLERY // 2)
            left, top, width, height = self._frame(rank)
            box = left, left + width, top + height, top
            self.gallery.imshow(image, shades(PAPER, DENSE), **FILL).set_extent(box)
            wrong = result.planted[rank]
            look: Any = {"ha": "center", "size": 9, "color": WRONG if wrong else DENSE}
            self.gallery.text(column + 0.5, row + 0.93, result.labels[rank], **look)
            if wrong:
                self.gallery.text(left + width, top + 0.16, "✗", **look | {"size": 11})
        planted = result.planted.sum()
        found = (
            f"{result.found} of these {GALLERY} are among the {planted} planted wrong labels (✗)"
        )
        caption(self.gallery, found if planted else "No wrong labels were planted")

    def _frame(self, index: int) -> tuple[float, float, float, float]:
        """A square in the gallery: left, top, width and height."""
        row, column = divmod(index, GALLERY // 2)
        width, height = (0.86, 0.63) if self.narrow else (0.72, 0.72)
        return column + (1 - width) / 2, row + 0.75 - height, width, height

    def foreground(self, result: PerSampleResult) -> None:
        index = result.rank - 1
        self.image.imshow(result.images[index], shades(PAPER, DENSE), **FILL)
        label = result.labels[index] + " ✗" * int(result.planted[index])
        caption(self.image, f"{label}\nnorm {result.norms[index]:.2g}")
        x, g = result.activation[:MOST_INPUTS], result.gradient[:MOST_CLASSES]
        for axes, values in ((self.x, x[None]), (self.g, g[:, None]), (self.outer, np.outer(g, x))):
            largest = np.abs(values).max() or 1
            axes.imshow(values, shades(KEPT, PAPER, WRONG), vmin=-largest, vmax=largest, **FILL)
        sizes = np.linalg.norm(result.activation), np.linalg.norm(result.gradient)
        count = len(result.norms)
        whole = f"{sizes[1] * count:.2g} ÷ {count} = " if result.reduction == "mean" else ""
        caption(self.x, f"|activation| = {sizes[0]:.3g},  |g| = {whole}{sizes[1]:.2g}")

        edges, counts, planted = _histogram(result)
        heights = np.sqrt(np.append(counts, 0))
        self.norms.fill_between(edges, heights, step="post", color=DROPPED, linewidth=0)
        self.norms.fill_between(
            np.minimum(edges, result.max_norm), heights, step="post", color=KEPT, linewidth=0
        )
        self.norms.fill_between(
            edges, np.sqrt(np.append(planted, 0)), step="post", color=WRONG, linewidth=0
        )
        self.norms.axvline(result.max_norm, color=DENSE, linestyle="--")
        self.norms.plot(result.norms[index], 0, marker=6, color=DENSE, markersize=9, clip_on=False)
        caption(
            self.norms, f"At {result.max_norm:.2g}: cosine {result.cosine:.2f} to the plain sum"
        )
        if index < GALLERY:
            left, top, *size = self._frame(index)
            self.gallery.add_artist(Rectangle((left, top), *size, fill=False, color=DENSE, lw=2))

    def regions(self, result: PerSampleResult) -> Iterator[Region]:
        texts = [
            f"rank {i + 1}: sample {result.order[i]}\nlabelled {result.labels[i]}"
            f"{', which was planted' * int(result.planted[i])}\nnorm {result.norms[i]:.3g}"
            if i < len(result.norms)
            else ""
            for i in range(GALLERY)
        ]
        edges: tuple[Any, Any] = range(GALLERY // 2 + 1), range(3)
        yield Region("images", self.gallery, *edges, texts, click=lambda i: {"rank": i + 1})

        bins, counts, planted = _histogram(result)
        larger = counts.sum() - counts.cumsum()  # so a bar stands for its largest sample
        texts = [
            f"norms from {bins[i]:.3g} to {bins[i + 1]:.3g}\n{count} of the samples"
            + (f", {planted[i]} of them planted" if result.planted.any() else "")
            if count
            else ""
            for i, count in enumerate(counts)
        ]
        edges = bins, self.norms.get_ylim()
        yield Region(
            "bars", self.norms, *edges, texts, click=lambda i: {"rank": int(larger[i]) + 1}
        )

        x, g = result.activation[:MOST_INPUTS], result.gradient[:MOST_CLASSES, None]
        edges = np.linspace(0, 1, len(x) + 1), np.linspace(1, 0, len(g) + 1)
        fields = np.arange(len(g))[:, None], np.arange(len(x)), g, x, g * x
        yield Region("product", self.outer, *edges, "class {0}, input {1}\n{2} × {3} = {4}", fields)
