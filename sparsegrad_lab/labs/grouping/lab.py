"""The controls of `GroupingLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.grouping import experiment
from sparsegrad_lab.labs.grouping.experiment import MOST_GROUP, GroupingResult, GroupingSettings
from sparsegrad_lab.labs.grouping.recipe import STEPS
from sparsegrad_lab.labs.grouping.view import GroupingView


class GroupingLab(Lab):
    """A gated block-sparse cell's real backward pass. `segment` steps at a time share a gate."""

    result: GroupingResult

    def __init__(self, **settings: Any) -> None:
        lengths = [1, 2, 3, 5, 7, 10, STEPS]
        widgets = {
            "group_size": controls.count("group size", 8, 1, MOST_GROUP, "Pairs in one product"),
            "segment": controls.ladder("gate lasts", STEPS, lengths, "Steps that share a gate"),
            "batch_size": controls.ladder("batch", 8, [1, 8, 32, 128], controls.BATCH),
        }
        super().__init__(widgets, GroupingView, **settings)

    def _run(self, values: SimpleNamespace) -> GroupingResult:
        return experiment.run(GroupingSettings(**vars(values)))

    def code(self) -> str:
        return script(experiment.figures(self.result.settings))
