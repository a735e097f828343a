"""The controls of `PerSampleLab`."""

from torch import nn

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.recipe import Batch
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.per_sample.experiment import PerSampleResult
from sparsegrad_lab.labs.per_sample.recipe import SAMPLES
from sparsegrad_lab.labs.per_sample.view import PerSampleView


class PerSampleLab(Lab[PerSampleResult]):
    """Shows the per-sample gradients of our classifier, with `planted` wrong labels, or of yours.

    `rank` picks a sample, 1 having the largest norm. `clip` is the share of samples to scale down.
    """

    def __init__(
        self, model: nn.Module | None = None, batch: Batch = None, **settings: object
    ) -> None:
        self._workload = Workload(model, batch, None, fashion(SAMPLES))
        samples, losses = self._workload.samples, ["sum", "mean"]
        panel = {
            "rank": controls.count("image", 1, 1, samples, "Image 1 has the largest gradient"),
            "clip": controls.share("clip share", 0.2, "The share of the samples that is clipped"),
            "reduction": controls.menu("loss", "sum", losses, "How the batch's loss is made"),
        }
        if model is None and batch is None:
            about = "How many labels were made wrong before training"
            panel["planted"] = controls.ladder("planted", 50, [0, 20, 50, 200], about)
        super().__init__(panel, PerSampleView, settings)

    def _run(self, settings: Settings) -> PerSampleResult:
        return PerSampleResult(self._workload, settings)
