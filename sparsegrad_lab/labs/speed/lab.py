"""The controls of `SpeedLab`."""

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs.speed.experiment import KINDS, PRECISIONS, SpeedResult
from sparsegrad_lab.labs.speed.view import SpeedView
from sparsegrad_lab.sparse.policies import PICKS


class SpeedLab(RunningLab[SpeedResult]):
    """Times one layer's backward pass at several shares. A convolution has width / 16 channels."""

    def __init__(self, **settings: object) -> None:
        widths, batches = [128, 256, 512, 1024, 2048], [1, 8, 32, 64, 128, 256]
        panel = {
            "kind": controls.menu("layer", KINDS[0], KINDS, "The kind of layer to time"),
            "width": controls.ladder(
                "width",
                2048,
                widths,
                "The layer's inputs and outputs. A convolution has a sixteenth as many channels",
            ),
            "batch_size": controls.ladder("batch", 128, batches, controls.BATCH),
            "pick": controls.menu("pick", "top", PICKS, controls.PICK),
            "precision": controls.menu(
                "precision",
                "float32",
                PRECISIONS,
                "The number format, for the sparse and for the dense layer",
            ),
        }
        super().__init__(panel, SpeedView, settings)

    def _run(self, settings: Settings) -> SpeedResult:
        return SpeedResult(settings, self._found)
