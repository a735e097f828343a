"""The controls of `PerSampleCostLab`."""

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS
from sparsegrad_lab.labs.per_sample_cost.experiment import CostResult
from sparsegrad_lab.labs.per_sample_cost.view import CostView


class PerSampleCostLab(RunningLab[CostResult]):
    """Times each way to per-sample gradients, and measures its memory, at several batch sizes."""

    def __init__(self, **settings: object) -> None:
        panel = {"model": controls.menu("model", "MLP", CLASSIFIERS, "The network to time")}
        super().__init__(panel, CostView, settings)

    def _run(self, settings: Settings) -> CostResult:
        return CostResult(settings.model, self._found)
