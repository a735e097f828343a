"""The picture shows measured speed against the share kept, between the two lines that bound it."""

from collections.abc import Iterator

import numpy as np

from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.charts import DENSE_LINE, LIMIT_LINE, SLOWEST, speed_axes
from sparsegrad_lab.labs._shared.regions import Region, columns
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.speed.experiment import SHARES, SpeedResult

MARKERS = {"kernel": "o", "narrow": "D", "masked": "s"}
PATHS = {"kernel": "compiled loops", "narrow": "a narrower product", "masked": "a masked product"}
MASKING: style.Look = {"color": style.DROPPED, "linewidth": 2.5}


class SpeedView(View[SpeedResult]):
    height, narrow_height = 400, 430
    about = "The speed of a sparse backward pass against the share kept."
    hint = "Point at a measurement for its figures."

    def background(self, result: SpeedResult) -> None:
        self.plot = self.panel((75, 50, 590, 295), (68, 50, 470, 265))
        self.plot.set_title("Speed of the backward pass, with choosing the entries")
        self.plot.set(xlabel="share kept", ylabel="speed, as a multiple of dense")
        speed_axes(self.plot)
        key = {"ideal: 1 / share": LIMIT_LINE, "dense": DENSE_LINE}
        key |= {PATHS[path]: {"color": style.KEPT, "marker": m} for path, m in MARKERS.items()}
        key["a mask in plain PyTorch"] = MASKING
        loc, ncols = ((-0.08, -0.38), 3) if self.narrow else ((1.03, 0.45), 1)
        self.plot.key(key, loc=loc, ncols=ncols)

    def foreground(self, result: SpeedResult) -> None:
        panel, points = self.plot, result.points
        panel.caption(str(result).splitlines()[0])
        if not points:
            panel.remark("Press Run", y=0.62)
            return
        best, plain = 1e3 * np.min([(p.dense_seconds, p.plain_seconds) for p in points], 0)
        slower = f",\nand torch's own layer {plain:.2f} ms" * bool(plain > 1.2 * best)
        panel.remark(f"Dense takes {best:.2f} ms at best{slower}", 1, 0.9, ha="right")
        shares, speeds = [point.share for point in points], [point.speed for point in points]
        masked = np.clip([point.masked_speed for point in points], 1.05 * SLOWEST, None)
        panel.plot(shares, masked, **MASKING)
        panel.plot(shares, speeds, color=style.KEPT)
        for point in points:
            panel.plot(point.share, point.speed, MARKERS[point.path], color=style.KEPT)
            above = point.share, max(point.speed, 1)  # the other curves crowd the space below 1
            text = f"{point.speed:.1f}"
            panel.annotate(text, above, (3, 7), "data", "offset points", ha="center")
        font: style.Look = {"color": style.WRONG, "weight": "bold"}
        if even := result.break_even:
            panel.plot([even, even], [SLOWEST, 1], "--", color=style.WRONG)
            side = "right" if even > 0.05 else "left"
            panel.text(even, 1.3 * SLOWEST, f" as fast as dense at {even:.0%} ", ha=side, **font)
        elif max(speeds) < 1:
            panel.text(0.05, 1.3 * SLOWEST, "always slower than dense", **font)

    def regions(self, result: SpeedResult) -> Iterator[Region]:
        texts = [
            f"{point.share:.0%} kept, with {PATHS[point.path]}\n"
            f"sparse\t{point.speed:.2f}×\t{1e3 * point.dense_seconds / point.speed:.2f} ms\n"
            f"plain mask\t{point.masked_speed:.2f}×\t"
            f"{1e3 * point.dense_seconds / point.masked_speed:.2f} ms\n"
            f"dense\t1×\t{1e3 * point.dense_seconds:.2f} ms"
            for point in result.points
        ]
        yield columns("points", self.plot, SHARES, texts)
