"""One layer's speed against the share kept."""

from sparsegrad_lab.labs._shared.calls import Cache, Each, call
from sparsegrad_lab.labs._shared.results import Settings, SlowResult, Table, break_even
from sparsegrad_lab.labs.speed.recipe import SpeedPoint, time_backward

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
KINDS = ("linear", "convolution")
PRECISIONS = ("float32", "bfloat16")
SIDE = 16  # of a convolution's feature maps


class SpeedResult(SlowResult):
    """The timings of one layer, for the shares that have been measured so far."""

    def __init__(self, settings: Settings, found: Cache) -> None:
        width, channels = settings.width, settings.width // 16
        if settings.kind == "linear":
            layer, sample = f"Linear({width}, {width})", [width]
        else:
            layer, sample = f"Conv2d({channels}, {channels}, 3)", [channels, SIDE, SIDE]
        shape = settings.batch_size, *sample
        self.title = f"{layer} on {shape}, pick {settings.pick}, {settings.precision}"
        share = Each("share", SHARES)
        self.job = job = call(time_backward, shape, settings.pick, share, settings.precision)
        self.calls, self.points = [job], tuple(found.of(job))

    @property
    def break_even(self) -> float | None:
        return break_even([p.share for p in self.points], [p.speed for p in self.points])

    def table(self) -> Table:
        yield SpeedPoint._fields
        yield from self.points

    def __str__(self) -> str:
        # The paths are left out: like the times, they depend on the processor.
        done = f"{len(self.points)} of {len(SHARES)} shares measured"
        return f"{self.title}\n  {done if self.points else 'not measured yet'}"
