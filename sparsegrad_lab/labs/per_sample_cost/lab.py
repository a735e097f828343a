"""The controls of `PerSampleCostLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.workload import Models
from sparsegrad_lab.labs.per_sample_cost import experiment, recipe
from sparsegrad_lab.labs.per_sample_cost.experiment import CostResult
from sparsegrad_lab.labs.per_sample_cost.view import CostView


class PerSampleCostLab(RunningLab):
    """Times each way to per-sample gradients, and measures its memory, at several batch sizes."""

    result: CostResult

    def __init__(self, **settings: Any) -> None:
        self._models = Models(None).models
        widgets = {
            "model": controls.menu("model", "MLP", list(self._models), "The network to time")
        }
        super().__init__(widgets, CostView, **settings)

    def _job(self, values: SimpleNamespace) -> Call[recipe.Costs]:
        return experiment.job(self._models[values.model])

    def _run(self, values: SimpleNamespace) -> CostResult:
        return experiment.so_far(values.model, self._found.of(self._job(values)))
