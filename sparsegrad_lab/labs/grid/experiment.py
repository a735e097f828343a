"""One grid's errors, with the memory of tiling a linear layer and an MLP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs.grid import recipe

VARIANTS = ("closure bug", "silent bug", "fix")


@dataclass(frozen=True)
class GridSettings:
    in_segment: int
    out_segment: int
    variant: str
    tile: int
    hidden_segment: int


@dataclass(frozen=True, eq=False)
class GridResult(recipe.Errors):
    settings: GridSettings
    linear_bars: tuple[recipe.MemoryBar, ...]
    mlp_bars: tuple[recipe.MemoryBar, ...]

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "quantity", "of", "value"
        for (i, o), error in np.ndenumerate(self.tile_errors):
            yield "relative error of dW", f"input slice {i}, output slice {o}", error
        for i, error in enumerate(self.input_errors):
            yield "relative error of dx", f"input slice {i}", error
        for label, saved, peak in self.linear_bars + self.mlp_bars:
            yield from (("saved bytes", label, saved), ("peak bytes", label, peak))

    def __str__(self) -> str:
        return recipe.describe(self, *self.linear_bars, *self.mlp_bars)


def figures(settings: GridSettings) -> Call[str]:
    tile = settings.in_segment, settings.out_segment
    parts: tuple[Call[Any], ...] = (
        call(recipe.check_gradients, settings.variant, *tile),
        call(recipe.linear_memory),
        call(recipe.linear_memory, tile=tile),
        call(recipe.mlp_memory, "plain MLP"),
        call(recipe.mlp_memory, "one checkpoint"),
        call(recipe.mlp_memory, "GridMLP", segment=settings.hidden_segment),
    )
    return call(recipe.describe, *(part.kept() for part in parts))


def run(settings: GridSettings) -> GridResult:
    errors, *bars = (part.run() for part in figures(settings).args)
    return GridResult(
        **vars(errors), settings=settings, linear_bars=tuple(bars[:2]), mlp_bars=tuple(bars[2:])
    )
