"""A layout with one row's lookup table, and the speed of its kind against density."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import sparsegrad_lab as sg
from sparsegrad_lab.blocksparse.products import Blocks
from sparsegrad_lab.labs._shared.calls import Call, Each, call
from sparsegrad_lab.labs.blocks import recipe

PATTERNS = ("random", "banded", "small_world", "by_magnitude")
DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0)
Switched = tuple[tuple[int, int], ...]  # the blocks that differ from the pattern


@dataclass(frozen=True, eq=False)
class BlocksResult:
    pattern: str
    block_size: int
    row: int
    blocks: Blocks
    steps: int | None
    speeds: tuple[dict[str, float], ...]  # of each rival, for the densities measured so far
    figures: str
    switched: Switched

    @property
    def entries(self) -> list[tuple[int, int]]:
        """The chosen row's lookup table: each block's place in the weight, and its column."""
        start, block, source, _ = self.blocks.by_row
        return [
            (int(block[j]), int(source[j])) for j in range(start[self.row], start[self.row + 1])
        ]

    @property
    def mixing(self) -> str:
        return recipe.mixing(self.steps)

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "quantity", "output block", "input block", "density", "value"
        for block, (row, column) in enumerate(zip(*self.blocks.layout.nonzero(), strict=True)):
            yield "place in the weight", row, column, "", block
        for density, speeds in zip(DENSITIES, self.speeds, strict=False):
            yield from ((f"speed of {name}", "", "", density, x) for name, x in speeds.items())

    def __str__(self) -> str:
        timed = f"timed at {len(self.speeds)} of {len(DENSITIES)} densities"
        changed = f" with {len(self.switched)} switched" * bool(self.switched)
        return f"{self.pattern}{changed}: {self.figures}; {timed}"


def _layout(pattern: str, block_size: int, density: float | Each) -> Call[Tensor]:
    if pattern == "by_magnitude":
        trained = call(recipe.trained_layer).named("trained").kept()
        return call(sg.layouts.by_magnitude, trained, block_size, density).kept(8)
    return call(recipe.layout_by, getattr(sg.layouts, pattern), block_size, density).kept(8)


def figures(
    pattern: str, block_size: int, density: float, row: int, switched: Switched
) -> Call[str]:
    layout = _layout(pattern, block_size, density)
    layout = (call(recipe.with_switched, layout, switched) if switched else layout).named("layout")
    return call(recipe.describe, layout, call(recipe.steps_to_connect, layout).kept(), row=row)


def job(pattern: str, block_size: int) -> Call[recipe.Speeds]:
    """The timings hold for any density and row that the controls show."""
    density = Each("density", DENSITIES)
    return call(recipe.time_layout, _layout(pattern, block_size, density), density)


def run(
    pattern: str,
    block_size: int,
    density: float,
    row: int,
    switched: Switched,
    timed: list[recipe.Speeds],
) -> BlocksResult:
    text = figures(pattern, block_size, density, row, switched)
    layout, steps = (part.run() for part in text.args)
    speeds = tuple(point.speeds for point in timed)
    blocks = Blocks(layout.numpy())
    return BlocksResult(pattern, block_size, row, blocks, steps, speeds, text.run(), switched)
