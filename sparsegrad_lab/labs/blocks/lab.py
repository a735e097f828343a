"""The controls of `BlockSparseLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs.blocks import experiment, recipe
from sparsegrad_lab.labs.blocks.experiment import PATTERNS, BlocksResult
from sparsegrad_lab.labs.blocks.recipe import WIDTH
from sparsegrad_lab.labs.blocks.view import BlocksView


class BlockSparseLab(RunningLab):
    """A layout and one row's lookup table. Run times its kind at each density."""

    result: BlocksResult

    def __init__(self, **settings: Any) -> None:
        widgets = {
            "pattern": controls.menu("pattern", "small_world", PATTERNS),
            "block_size": controls.ladder("block size", 32, [4, 8, 16, 32, 64, 128]),
            "density": controls.share("density", 0.15, low=0.01),
            "row": controls.count("block row", 3, 0, WIDTH // 32 - 1),
        }
        super().__init__(widgets, BlocksView(), **settings)

    def _carry(self, moved: str) -> None:
        self.controls["row"].max = WIDTH // self._values.block_size - 1

    def _job(self, values: SimpleNamespace) -> Call[recipe.Speeds]:
        return experiment.job(values.pattern, values.block_size)

    def _run(self, values: SimpleNamespace) -> BlocksResult:
        return experiment.run(**vars(values), timed=self._found.of(self._job(values)))

    def code(self) -> str:
        return script(experiment.figures(**vars(self._values)), self._job(self._values))
