"""Measured speed against the share kept, between the two lines that bound it."""

from collections.abc import Iterator

import numpy as np
from matplotlib.lines import Line2D

from sparsegrad_lab.labs._shared.charts import SLOWEST, speed_axes
from sparsegrad_lab.labs._shared.regions import Region, columns
from sparsegrad_lab.labs._shared.style import DROPPED, KEPT, WRONG
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.speed.experiment import SHARES, SpeedResult

MARKERS = {"kernel": "o", "narrow": "D", "masked": "s"}


class SpeedView(View[SpeedResult]):
    height, narrow_height = 400, 430
    about = "The speed of a sparse backward pass against the share kept."
    hint = "Point at a measurement for its figures."

    def background(self, result: SpeedResult) -> None:
        axes = self.plot = self.axes(
            (75, 50, 590, 295), (68, 50, 470, 265), xscale="log", yscale="log"
        )
        handles = speed_axes(axes, "share")
        axes.set_title("Backward, selection included: best times on this machine", pad=22)
        axes.set_xlabel("share kept")
        handles += [
            *(Line2D([], [], color=KEPT, marker=m, label=f"path: {p}") for p, m in MARKERS.items()),
            Line2D([], [], color=DROPPED, linewidth=2.5, label="plain torch, masking only"),
        ]
        place = {"loc": (-0.08, -0.38), "ncols": 3} if self.narrow else {"loc": (1.03, 0.45)}
        axes.legend(handles=handles, **place)

    def foreground(self, result: SpeedResult) -> None:
        axes, points = self.plot, result.points
        title = str(result).splitlines()[0]
        if not points:
            caption(axes, title)
            axes.text(0.5, 0.62, "Press Run", ha="center", transform=axes.transAxes)
            return
        caption(axes, title)
        dense = f"Dense takes {1e3 * min(point.dense_seconds for point in points):.2f} ms at best"
        axes.text(1, 0.93, dense, ha="right", transform=axes.transAxes)
        shares = [point.share for point in points]
        masked = np.clip([point.masked_speed for point in points], 1.05 * SLOWEST, None)
        axes.plot(shares, masked, color=DROPPED, linewidth=2.5)
        axes.plot(shares, [point.speed for point in points], color=KEPT)
        for point in points:
            axes.plot(point.share, point.speed, MARKERS[point.path], color=KEPT)
            above = point.share, max(point.speed, 1)  # the other curves crowd the space below 1
            axes.annotate(
                f"{point.speed:.1f}", above, (3, 7), textcoords="offset points", ha="center"
            )
        if even := result.break_even:
            axes.plot([even, even], [SLOWEST, 1], "--", color=WRONG)
        verdict = "slower than dense throughout" if max(p.speed for p in points) < 1 else ""
        axes.text(
            even or 0.05,
            1.3 * SLOWEST,
            f" break-even at {even:.0%} " if even else verdict,
            color=WRONG,
            weight="bold",
            ha="right" if even and even > 0.05 else "left",
        )

    def regions(self, result: SpeedResult) -> Iterator[Region]:
        texts = [
            f"{point.share:.0%} kept, on the {point.path} path\n"
            f"sparse\t{point.speed:.2f}×\t{1e3 * point.dense_seconds / point.speed:.2f} ms\n"
            f"masking only\t{point.masked_speed:.2f}×\t"
            f"{1e3 * point.dense_seconds / point.masked_speed:.2f} ms\n"
            f"dense\t1×\t{1e3 * point.dense_seconds:.2f} ms"
            for point in result.points
        ]
        yield columns("points", self.plot, SHARES, texts)
