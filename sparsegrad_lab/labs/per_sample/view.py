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
KINDS = {"whole": style.KEPT, "scaled down": style.DROPPED, "planted": style.WRONG}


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
        self.input = self.blank((15, 85, 100, 100))
        several = f"Head's largest g ⊗ activation, of {result.terms}"
        title = several if result.terms > 1 else "Head's gradient = g ⊗ activation"
        self.x = self.blank((185, 60, 290, 16), (185, 50, 360, 16), title=title)
        self.g = self.blank((160, 85, 16, 150), (160, 75, 16, 110), ylabel="g, by class")
        self.outer = self.blank((185, 85, 290, 150), (185, 75, 360, 110))
        self.outer.set_xlabel("orange is positive, blue negative")
        for panel in (self.x, self.g, self.outer):
            panel.frame()

        edges, counts, _ = _histogram(result)
        self.norms = self.panel((565, 60, 320, 175), (62, 262, 483, 135), title="Clipping")
        self.norms.set(xlim=(0, edges[-1]), xlabel="norm of a sample's gradient")
        self.norms.set(ylim=(0, 1.1 * counts.max() ** 0.5), ylabel="samples (√ scale)")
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
            left, top, width, height = self._square(index)
            gallery.image(image, greys, extent=(left, left + width, top + height, top))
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
        label = result.labels[index] + " ✗" * int(result.planted[index])
        self.input.caption(f"{label}\nnorm {result.norms[index]:.2g}")
        (x, g), signed = _factors(result), style.shades(style.KEPT, style.PAPER, style.WRONG)
        for panel, values in ((self.x, x), (self.g, g), (self.outer, g * x)):
            largest = np.abs(values).max() or 1
            panel.image(values, signed, vmin=-largest, vmax=largest)
        x_norm, g_norm = np.linalg.norm(result.activation), np.linalg.norm(result.gradient)
        count = len(result.norms)
        whole = f"{g_norm * count:.2g} ÷ {count} = " if result.reduction == "mean" else ""
        self.x.caption(f"|activation| = {x_norm:.3g},  |g| = {whole}{g_norm:.2g}")

        (edges, counts, planted), limit = _histogram(result), result.max_norm
        heights = np.sqrt(np.append(counts, 0))
        self.norms.fill_steps(edges, heights, KINDS["scaled down"])
        self.norms.fill_steps(np.minimum(edges, limit), heights, KINDS["whole"])
        self.norms.fill_steps(edges, np.sqrt(np.append(planted, 0)), KINDS["planted"])
        self.norms.axvline(limit, color=style.DENSE, linestyle="--")
        self.norms.mark(result.norms[index], 0, CARETUP, 9)
        self.norms.caption(f"At {limit:.2g}: cosine {result.cosine:.2f} to the plain sum")
        if index < GALLERY:
            self.gallery.outline(self._square(index), linewidth=2)

    def regions(self, result: PerSampleResult) -> Iterator[Region]:
        texts = [""] * GALLERY
        for i, norm in enumerate(result.norms[:GALLERY]):
            label = result.labels[i] + ", which was planted" * int(result.planted[i])
            texts[i] = f"rank {i + 1}: sample {result.order[i]}\nlabelled {label}\nnorm {norm:.3g}"
        cells = range(GALLERY // 2 + 1), range(3)
        yield Region("images", self.gallery, *cells, texts, click=lambda i: {"rank": i + 1})

        bins, counts, planted = _histogram(result)
        larger = counts.sum() - counts.cumsum()  # so a bar stands for its largest sample
        texts = [""] * len(counts)
        for i in np.flatnonzero(counts).tolist():
            texts[i] = f"norms from {bins[i]:.3g} to {bins[i + 1]:.3g}\n{counts[i]} of the samples"
            texts[i] += f", {planted[i]} of them planted" if result.planted.any() else ""
        yield strips("bars", self.norms, bins, texts, lambda i: {"rank": int(larger[i]) + 1})

        x, g = _factors(result)
        edges = np.linspace(0, 1, x.size + 1), np.linspace(1, 0, g.size + 1)
        fields = np.arange(g.size)[:, None], np.arange(x.size), g, x, g * x
        yield Region("product", self.outer, *edges, "class {0}, input {1}\n{2} × {3} = {4}", fields)
