"""The controls of `SpeedLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs.speed import experiment, recipe
from sparsegrad_lab.labs.speed.experiment import KINDS, SpeedResult, SpeedSettings
from sparsegrad_lab.labs.speed.view import SpeedView
from sparsegrad_lab.sparse.policies import PICKS


class SpeedLab(RunningLab):
    """Times one layer's backward pass at several shares. A convolution has width / 16 channels."""

    result: SpeedResult

    def __init__(self, **settings: Any) -> None:
        widths, batches = [128, 256, 512, 1024, 2048], [1, 8, 32, 64, 128, 256]
        widgets = {
            "kind": controls.menu("layer", KINDS[0], KINDS, "The kind of layer to time"),
            "width": controls.ladder("width", 2048, widths, "Units, or 16 times the channels"),
            "batch_size": controls.ladder("batch", 128, batches, controls.BATCH),
            "pick": controls.menu("pick", "top", PICKS, controls.PICK),
        }
        super().__init__(widgets, SpeedView, **settings)

    def _job(self, values: SimpleNamespace) -> Call[recipe.SpeedPoint]:
        return experiment.job(SpeedSettings(**vars(values)))

    def _run(self, values: SimpleNamespace) -> SpeedResult:
        return SpeedResult(SpeedSettings(**vars(values)), tuple(self._found.of(self._job(values))))
