"""The controls of `BlockSparseLab`."""

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.regions import Choice
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs.blocks.experiment import PATTERNS, BlocksResult, Switched
from sparsegrad_lab.labs.blocks.recipe import WIDTH
from sparsegrad_lab.labs.blocks.view import BlocksView


class BlockSparseLab(RunningLab[BlocksResult]):
    """Shows a layout and one row's lookup table. Run times its pattern at each density.

    Each layout keeps the blocks that were switched in it.
    """

    def __init__(self, **settings: object) -> None:
        self._switched: dict[tuple[str, int, float], Switched] = {}  # by layout
        sizes, rows = [4, 8, 16, 32, 64, 128], WIDTH // 32
        panel = {
            "pattern": controls.menu("pattern", "small_world", PATTERNS, "Which blocks exist"),
            "block_size": controls.ladder("block size", 32, sizes, "The side of a square block"),
            "density": controls.share("density", 0.15, "The share of blocks that exist", low=0.01),
            "row": controls.count("block row", 3, 0, rows - 1, "The row for the lookup table"),
        }
        super().__init__(panel, BlocksView, settings)
        undo = controls.button("restore blocks", "Undo your clicks on this layout", self._restore)
        self._bar.children = undo, *self._bar.children

    def _restore(self) -> None:
        self._switched[_layout(self._values)] = ()
        self._refresh()

    def _choose(self, choice: Choice) -> None:
        block, layout = (choice["row"], choice["column"]), _layout(self._values)
        self._switched[layout] = tuple(sorted({*self._switched.get(layout, ())} ^ {block}))
        super()._choose({"row": choice["row"]})

    def _carry(self, moved: str) -> None:
        self.controls["row"].max = WIDTH // self._values.block_size - 1

    def _run(self, settings: Settings) -> BlocksResult:
        return BlocksResult(settings, self._switched.get(_layout(settings), ()), self._found)


def _layout(settings: Settings) -> tuple[str, int, float]:
    return settings.pattern, settings.block_size, round(settings.density, 6)
