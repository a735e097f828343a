"""The controls of `BlockSparseLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call
from sparsegrad_lab.labs._shared.regions import Choice
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs.blocks import experiment, recipe
from sparsegrad_lab.labs.blocks.experiment import PATTERNS, BlocksResult, Switched
from sparsegrad_lab.labs.blocks.recipe import WIDTH
from sparsegrad_lab.labs.blocks.view import BlocksView


class BlockSparseLab(RunningLab):
    """A layout and one row's lookup table. Run times its pattern at each density.

    Each layout keeps the blocks that were switched in it.
    """

    result: BlocksResult

    def __init__(self, **settings: Any) -> None:
        self._switches: dict[tuple[str, int, float], Switched] = {}
        sizes, rows = [4, 8, 16, 32, 64, 128], WIDTH // 32
        widgets = {
            "pattern": controls.menu("pattern", "small_world", PATTERNS, "Which blocks exist"),
            "block_size": controls.ladder("block size", 32, sizes, "The side of a square block"),
            "density": controls.share("density", 0.15, "The share of blocks that exist", low=0.01),
            "row": controls.count("block row", 3, 0, rows - 1, "Whose lookup table to show"),
        }
        super().__init__(widgets, BlocksView, **settings)
        restore = controls.button(
            "restore blocks", "Undo your clicks on this layout", self._restore
        )
        self._bar.children = restore, *self._bar.children

    @property
    def _layout(self) -> tuple[str, int, float]:
        values = self._values
        return values.pattern, values.block_size, round(values.density, 6)

    @property
    def _switched(self) -> Switched:
        return self._switches.get(self._layout, ())

    def _restore(self) -> None:
        self._switches[self._layout] = ()
        self._refresh()

    def _choose(self, choice: Choice) -> None:
        block = choice["row"], choice["column"]
        self._switches[self._layout] = tuple(sorted({*self._switched} ^ {block}))
        super()._choose({"row": choice["row"]})

    def _carry(self, moved: str) -> None:
        self.controls["row"].max = WIDTH // self._values.block_size - 1

    def _job(self, values: SimpleNamespace) -> Call[recipe.Speeds]:
        return experiment.job(values.pattern, values.block_size)

    def _run(self, values: SimpleNamespace) -> BlocksResult:
        timed = self._found.of(self._job(values))
        return experiment.run(**vars(values), switched=self._switched, timed=timed)

    def code(self) -> str:
        figures = experiment.figures(**vars(self._values), switched=self._switched)
        return script(figures, self._job(self._values))
