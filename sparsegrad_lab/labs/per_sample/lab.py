"""The controls of `PerSampleLab`."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.per_sample import experiment, recipe
from sparsegrad_lab.labs.per_sample.experiment import PerSampleResult
from sparsegrad_lab.labs.per_sample.view import PerSampleView


class PerSampleLab(Lab):
    """Per-sample gradients of a classifier: ours, with `planted` wrong labels, or yours as it is.

    `rank` picks a sample, 1 having the largest norm. `clip` is the share of samples to scale down.
    """

    result: PerSampleResult

    def __init__(self, model: nn.Module | None = None, batch: Any = None, **settings: Any) -> None:
        self._workload = Workload(model, batch, None, fashion(recipe.SAMPLES))
        samples, losses = self._workload.samples, ["sum", "mean"]
        widgets = {
            "rank": controls.count("image", 1, 1, samples, "1 has the largest gradient"),
            "clip": controls.share("clip share", 0.2, "The share of gradients to scale down"),
            "reduction": controls.menu("loss", "sum", losses, "How the samples' losses are joined"),
        }
        if model is None and batch is None:
            about = "How many labels were made wrong before training"
            widgets["planted"] = controls.ladder("planted", 50, [0, 20, 50, 200], about)
        super().__init__(widgets, PerSampleView, **settings)

    @property
    def _ranked(self) -> Call[recipe.Ranked]:
        return experiment.ranked(self._workload, vars(self._values).get("planted"))

    def _run(self, values: SimpleNamespace) -> PerSampleResult:
        return experiment.run(self._ranked, values.rank, values.clip, values.reduction)

    def code(self) -> str:
        figures = experiment.figures(self._ranked, self._values.clip)
        return script(figures, call(recipe.suspects, self._ranked))
