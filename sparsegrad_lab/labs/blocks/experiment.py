"""A layout with one row's lookup table, and the speed of its kind against density."""

from torch import Tensor

import sparsegrad_lab as sg
from sparsegrad_lab.blocksparse.products import Blocks
from sparsegrad_lab.labs._shared.calls import Cache, Call, Each, call
from sparsegrad_lab.labs._shared.results import Settings, SlowResult, Table
from sparsegrad_lab.labs.blocks import recipe

PATTERNS = ("random", "banded", "small_world", "by_magnitude")
DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0)
Switched = tuple[tuple[int, int], ...]  # the blocks that differ from the pattern


class BlocksResult(SlowResult):
    """A layout, and its pattern's timings, which hold for any density and row on show."""

    def __init__(self, settings: Settings, switched: Switched, found: Cache) -> None:
        self.pattern, self.block_size = settings.pattern, settings.block_size
        self.row, self.switched = settings.row, switched
        layout = self._layout(settings.density)
        if switched:
            layout = call(recipe.with_switched, layout, switched)
        layout = layout.named("layout")
        steps = call(recipe.steps_to_connect, layout).kept()
        figures = call(recipe.describe, layout, steps, row=self.row)
        self.blocks, self.steps = Blocks(layout.run().numpy()), steps.run()
        self.mixing, self.figures = recipe.mixing(self.steps), figures.run()

        density = Each("density", DENSITIES)
        self.job = job = call(recipe.time_layout, self._layout(density), density)
        self.speeds = tuple(point.speeds for point in found.of(job))  # by density, and by rival
        self.calls = figures, job

    def _layout(self, density: float | Each) -> Call[Tensor]:
        pattern = getattr(sg.layouts, self.pattern)
        if pattern is sg.layouts.by_magnitude:
            trained = call(recipe.trained_layer).named("trained").kept()
            return call(pattern, trained, self.block_size, density).kept(8)
        return call(recipe.layout_by, pattern, self.block_size, density).kept(8)

    @property
    def entries(self) -> list[tuple[int, int]]:
        """Returns the row's lookup table: each block's place in the weight, and its column."""
        start, block, source, _ = self.blocks.by_row
        places = range(start[self.row], start[self.row + 1])
        return [(int(block[j]), int(source[j])) for j in places]

    def table(self) -> Table:
        yield "quantity", "output block", "input block", "density", "value"
        for block, (row, column) in enumerate(zip(*self.blocks.layout.nonzero(), strict=True)):
            yield "place in the weight", row, column, "", block
        for density, speeds in zip(DENSITIES, self.speeds, strict=False):
            yield from ((f"speed of {name}", "", "", density, x) for name, x in speeds.items())

    def __str__(self) -> str:
        timed = f"timed at {len(self.speeds)} of {len(DENSITIES)} densities"
        changed = f" with {len(self.switched)} switched" if self.switched else ""
        return f"{self.pattern}{changed}: {self.figures}; {timed}"
