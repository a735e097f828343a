"""The controls of `GroupingLab`."""

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.grouping.experiment import MOST_GROUP, GroupingResult
from sparsegrad_lab.labs.grouping.recipe import STEPS
from sparsegrad_lab.labs.grouping.view import GroupingView


class GroupingLab(Lab[GroupingResult]):
    """Shows a gated block-sparse cell's backward pass. `segment` steps at a time share a gate."""

    def __init__(self, **settings: object) -> None:
        lengths = [1, 2, 3, 5, 7, 10, STEPS]
        panel = {
            "group_size": controls.count("group size", 8, 1, MOST_GROUP, "Pairs in one product"),
            "segment": controls.ladder("steps per gate", STEPS, lengths, "How often gates change"),
            "batch_size": controls.ladder("batch", 8, [1, 8, 32, 128], controls.BATCH),
        }
        super().__init__(panel, GroupingView, settings)

    def _run(self, settings: Settings) -> GroupingResult:
        return GroupingResult(settings)
