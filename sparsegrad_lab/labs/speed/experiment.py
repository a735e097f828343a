"""One layer's speed against the share kept."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegrad_lab.labs._shared.calls import Call, Each, call
from sparsegrad_lab.labs._shared.speeds import break_even
from sparsegrad_lab.labs.speed import recipe
from sparsegrad_lab.labs.speed.recipe import SpeedPoint

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
KINDS = ("linear", "convolution")
SIDE = 16  # of a convolution's feature maps


@dataclass(frozen=True)
class SpeedSettings:
    kind: str
    width: int
    batch_size: int
    pick: str

    @property
    def layer_code(self) -> str:
        if self.kind == "linear":
            return f"Linear({self.width}, {self.width})"
        return f"Conv2d({self.channels}, {self.channels}, 3, padding=1)"

    @property
    def channels(self) -> int:
        return self.width // 16

    @property
    def shape(self) -> tuple[int, ...]:
        sample = (self.width,) if self.kind == "linear" else (self.channels, SIDE, SIDE)
        return self.batch_size, *sample


@dataclass(frozen=True)
class SpeedResult:
    settings: SpeedSettings
    points: tuple[SpeedPoint, ...] = ()

    @property
    def break_even(self) -> float | None:
        return break_even([p.share for p in self.points], [p.speed for p in self.points])

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield SpeedPoint._fields
        yield from self.points

    def __str__(self) -> str:
        settings = self.settings
        title = f"{settings.layer_code} on {settings.shape}, pick {settings.pick}"
        # No paths: like the times, they depend on the processor.
        done = f"{len(self.points)} of {len(SHARES)} shares measured"
        return f"{title}\n  {done if self.points else 'not measured yet'}"


def job(settings: SpeedSettings) -> Call[SpeedPoint]:
    return call(recipe.time_backward, settings.shape, settings.pick, Each("share", SHARES))
