"""The picture shows one sample's outer product, all the norms, and the samples with the largest."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.markers import CARETUP

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Box
from sparsegrad_lab.labs._shared.regions import Region, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.per_sample.experiment import PerSampleResult
from sparsegrad_lab.labs.per_sample.recipe import GALLERY

MOST_INPUTS, MOST_CLASSES = 290, 150
KINDS = {"not clipped": style.KEPT, "clipped": style.DROPPED, "wrong label": style.WRONG}


def _histogram(result: PerSampleResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the edges of the bins, and each bin's number of samples and of planted ones."""
    counts, edges = np.histogram(result.norms, 40, (0, result.norms[0] or 1))
    return edges, counts, np.histogram(result.norms[result.planted], edges)[0]


def _factors(result: PerSampleResult) -> tuple[np.ndarray, np.ndarray]:
    """Returns the activation as a row and the gradient as a column, cut to fit the picture."""
    return result.activation[None, :MOST_INPUTS], result.gradient[:MOST_CLASSES, None]


class PerSampleView(View[PerSampleResult]):
    height, narrow_height = 520, 660
    about = "One sample's gradient, a histogram of all norms, and the samples with the largest."
    hint = "Click an image or a bar to see that sample's gradient, and point at its entries."

    def layout(self, result: PerSampleResult) -> Hashable:
        return result.norms.tobytes()

    def background(self, result: PerSampleResult) -> None:
        self.input = self.blank((10, 105, 90, 90), (10, 95, 90, 90))
        title = "The last layer's gradient, g ⊗ x"
        if result.terms > 1:
            title = f"The largest of {result.terms} terms g ⊗ x"
        self.x = self.blank((215, 60, 270, 16), (215, 50, 330, 16), title=title)
        self.g = self.blank((190, 85, 16, 150), (190, 75, 16, 130), ylabel="g, by class")
        self.outer = self.blank((215, 85, 270, 150), (215, 75, 330, 130))
        if result.classes:
            self.g.label_rows(result.classes)
            self.g.set_ylabel("")
        self.outer.set_xlabel("blue is positive, and orange negative")
        for panel in (self.x, self.g, self.outer):
            panel.frame()

        edges, counts, _ = _histogram(result)
        self.norms = self.panel((565, 60, 320, 175), (62, 277, 483, 125), title="Clipping")
        self.norms.set(xlim=(0, edges[-1]), xlabel="norm of a sample's gradient")
        self.norms.set(ylim=(0, 1.1 * counts.max() ** 0.5), ylabel="number of samples")
        ticks = [n for n in (0, 10, 50, 100, 200, 400, 800) if n <= counts.max()]
        self.norms.set_yticks(np.sqrt(ticks), list(map(str, ticks)))
        corner = "upper left" if np.median(result.norms) > edges[-1] / 2 else "upper right"
        self.norms.key(KINDS, ncols=1, loc=corner)
        self._add_gallery(result)

    def _add_gallery(self, result: PerSampleResult) -> None:
        gallery = self.gallery = self.blank((15, 335, 870, 175), (5, 500, 550, 150), ylim=(2, 0))
        gallery.set_xlim(0, GALLERY / 2)
        gallery.set_title("The largest norms, with the labels that they were given")
        greys = style.shades(style.PAPER, style.DENSE)
        for index, image in enumerate(result.images[:GALLERY]):
            left, top, width, _ = square = self._square(index)
            gallery.image(image, greys, box=square)
            row, column = divmod(index, GALLERY // 2)
            ink = style.WRONG if result.planted[index] else style.DENSE
            label = result.labels[index]
            gallery.text(column + 0.5, row + 0.93, label, ha="center", size=9, color=ink)
            if result.planted[index]:
                gallery.text(left + width, top + 0.16, "✗", ha="center", size=11, color=ink)
        planted = result.planted.sum()
        found = f"{result.found} of these {GALLERY} are among the {planted} planted wrong labels"
        gallery.caption(f"{found} (✗)" if planted else "No wrong labels were planted")

    def _square(self, index: int) -> Box:
        """Returns the box of an image in the gallery."""
        row, column = divmod(index, GALLERY // 2)
        width, height = (0.86, 0.63) if self.narrow else (0.72, 0.72)
        return column + (1 - width) / 2, row + 0.75 - height, width, height

    def foreground(self, result: PerSampleResult) -> None:
        index = result.rank - 1
        self.input.image(result.images[index], style.shades(style.PAPER, style.DENSE))
        label = f"labelled\n{result.labels[index]}" + " ✗" * int(result.planted[index])
        self.input.caption(label)
        truth = f"really: {result.truth(index)}\n" * int(result.planted[index])
        self.input.label(0, -0.05, f"{truth}norm {result.norms[index]:.2g}", va="top", size=9)
        (x, g), signed = _factors(result), style.shades(style.WRONG, style.PAPER, style.KEPT)
        for panel, values in ((self.x, x), (self.g, g), (self.outer, g * x)):
            largest = np.abs(values).max() or 1
            panel.image(values, signed, (-largest, largest))
        x_norm, g_norm = np.linalg.norm(result.activation), np.linalg.norm(result.gradient)
        count = len(result.norms)
        whole = f"{g_norm * count:.2g} ÷ {count} = " if result.reduction == "mean" else ""
        self.x.caption(f"‖x‖ = {x_norm:.3g},  ‖g‖ = {whole}{g_norm:.2g}")

        (edges, counts, planted), limit = _histogram(result), result.max_norm
        heights = np.sqrt(np.append(counts, 0))
        self.norms.fill_steps(edges, heights, KINDS["clipped"])
        self.norms.fill_steps(np.minimum(edges, limit), heights, KINDS["not clipped"])
        self.norms.fill_steps(edges, np.sqrt(np.append(planted, 0)), KINDS["wrong label"])
        self.norms.axvline(limit, color=style.DENSE, linestyle="--")
        self.norms.mark(result.norms[index], 0, CARETUP, 9)
        self.norms.caption(f"Limit {limit:.2g}. Clipped and plain sum: cosine {result.cosine:.2f}")
        if index < GALLERY:
            self.gallery.outline(self._square(index), linewidth=2)

    def regions(self, result: PerSampleResult) -> Iterator[Region]:
        texts = [""] * GALLERY
        for i, norm in enumerate(result.norms[:GALLERY]):
            label = result.labels[i] + f", but really: {result.truth(i)}" * int(result.planted[i])
            texts[i] = f"rank {i + 1}: sample {result.order[i]}\nlabelled {label}\nnorm {norm:.3g}"
        cells = range(GALLERY // 2 + 1), range(3)
        yield Region("images", self.gallery, *cells, texts, click=lambda i: {"rank": i + 1})

        bins, counts, planted = _histogram(result)
        larger = counts.sum() - counts.cumsum()  # so a bar stands for its largest sample
        texts = [""] * len(counts)
        for i in np.flatnonzero(counts).tolist():
            texts[i] = f"norms from {bins[i]:.3g} to {bins[i + 1]:.3g}\n{counts[i]} of the samples"
            texts[i] += f", {planted[i]} with a wrong label" if result.planted.any() else ""
        yield strips("bars", self.norms, bins, texts, lambda i: {"rank": int(larger[i]) + 1})

        x, g = _factors(result)
        edges = np.linspace(0, 1, x.size + 1), np.linspace(1, 0, g.size + 1)
        names = result.classes or [f"class {row}" for row in range(g.size)]
        fields = (np.arange(g.size)[:, None], names), np.arange(x.size), g, x, g * x
        text = "{0}, input {1}\ng × x = {2} × {3} = {4}"
        yield Region("product", self.outer, *edges, text, fields)
