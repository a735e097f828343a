"""One sample's outer product, everybody's norms, and the samples with the largest."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.patches import Patch, Rectangle

from sparsegrad_lab.labs._shared.style import DENSE, DROPPED, KEPT, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.per_sample.experiment import PerSampleResult
from sparsegrad_lab.labs.per_sample.recipe import GALLERY

BARE: dict[str, Any] = {"xticks": [], "yticks": []}
FILL: dict[str, Any] = {"extent": (0, 1, 0, 1), "aspect": "auto", "interpolation": "nearest"}


def _histogram(result: PerSampleResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts, edges = np.histogram(result.norms, 40, (0, result.norms[0] or 1))
    return edges, counts, np.histogram(result.norms[result.planted], edges)[0]


class PerSampleView(View[PerSampleResult]):
    height = 520

    def layout(self, result: PerSampleResult) -> Hashable:
        return result.norms.tobytes()

    def background(self, result: PerSampleResult) -> None:
        self.image = self.axes(15, 85, 100, 100, frame_on=False, **BARE)
        self.x = self.axes(185, 60, 290, 16, **BARE)
        self.x.set_title("Head's gradient = g ⊗ activation", pad=22)
        self.g = self.axes(160, 85, 16, 150, ylabel="g, by class", **BARE)
        self.outer = self.axes(185, 85, 290, 150, xlabel="red is positive, blue negative", **BARE)
        for axes in (self.x, self.g, self.outer):
            axes.spines[:].set(visible=True, color=DROPPED)

        edges, counts, _ = _histogram(result)
        limits = {"xlim": (0, edges[-1]), "ylim": (0, 1.1 * counts.max() ** 0.5)}
        self.norms = self.axes(565, 60, 320, 175, xlabel="norm of a sample's gradient", **limits)
        self.norms.set_title("Clipping", pad=22)
        ticks = [n for n in (0, 10, 50, 100, 200, 400, 800) if n <= counts.max()]
        self.norms.set_yticks(np.sqrt(ticks), list(map(str, ticks)))
        self.norms.set_ylabel("samples (√ scale)")
        kinds = {"whole": KEPT, "scaled down": DROPPED, "planted": WRONG}
        self.norms.legend(
            handles=[Patch(color=c, label=k) for k, c in kinds.items()], loc="upper right"
        )

        self.gallery = self.axes(15, 335, 870, 175, xlim=(0, GALLERY / 2), ylim=(2, 0))
        self.gallery.set_title("The largest norms, with the labels that they were given", pad=22)
        self.gallery.set_axis_off()
        for rank, image in enumerate(result.images[:GALLERY]):
            row, column = divmod(rank, GALLERY // 2)
            box = column + 0.14, column + 0.86, row + 0.75, row + 0.03
            self.gallery.imshow(image, "gray_r", extent=box, aspect="auto", interpolation="nearest")
            wrong = result.planted[rank]
            label = result.labels[rank] + " ✗" * int(wrong)
            self.gallery.text(
                column + 0.5, row + 0.93, label, ha="center", color=WRONG if wrong else DENSE
            )
        planted = result.planted.sum()
        found = (
            f"{result.found} of these {GALLERY} are among the {planted} planted wrong labels (✗)"
        )
        caption(self.gallery, found if planted else "No wrong labels were planted")

    def foreground(self, result: PerSampleResult) -> None:
        index = result.rank - 1
        self.image.imshow(result.images[index], "gray_r", **FILL)
        label = result.labels[index] + " ✗" * int(result.planted[index])
        caption(self.image, f"{label}\nnorm {result.norms[index]:.2g}")
        x, g = result.activation[:290], result.gradient[:150]
        for axes, values in ((self.x, x[None]), (self.g, g[:, None]), (self.outer, np.outer(g, x))):
            largest = np.abs(values).max() or 1
            axes.imshow(values, "RdBu_r", vmin=-largest, vmax=largest, **FILL)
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
            row, column = divmod(index, GALLERY // 2)
            self.gallery.add_artist(
                Rectangle((column + 0.12, row + 0.01), 0.76, 0.76, fill=False, color=DENSE)
            )
