"""The controls of `GridLab`."""

import math

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.grid.experiment import VARIANTS, GridResult
from sparsegrad_lab.labs.grid.recipe import HIDDEN, INPUTS, OUTPUTS
from sparsegrad_lab.labs.grid.view import GridView


class GridLab(Lab[GridResult]):
    """Really runs a tiled layer with the closure bug, its silent form or the fix."""

    def __init__(self, **settings: object) -> None:
        slices = [HIDDEN // 2**halvings for halvings in range(7)][::-1]
        widths, heights = [2, 3, 4, 5, 6, INPUTS], [2, 3, 4, OUTPUTS]
        panel = {
            "in_segment": controls.ladder("tile width", 4, widths, "Inputs that one tile reads"),
            "out_segment": controls.ladder(
                "tile height", 4, heights, "Outputs that one tile adds to"
            ),
            "tile": controls.count("chosen tile", 0, 0, 5, "The tile to show in detail"),
            "variant": controls.switch(VARIANTS, "The code that runs"),
            "hidden_segment": controls.ladder("MLP slice", 256, slices, "Hidden units in a slice"),
        }
        super().__init__(panel, GridView, settings)

    def _carry(self, moved: str) -> None:
        values = self._values
        tiles = math.ceil(INPUTS / values.in_segment) * math.ceil(OUTPUTS / values.out_segment)
        self.controls["tile"].max = tiles - 1

    def _run(self, settings: Settings) -> GridResult:
        return GridResult(settings)
