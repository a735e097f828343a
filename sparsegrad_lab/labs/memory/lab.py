"""The controls of `MemoryLab`."""

import math
from collections.abc import Mapping

from torch import nn

from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.limits import ONE_STEP
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, Batch
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.memory import experiment
from sparsegrad_lab.labs.memory.experiment import MemoryResult, MemorySettings
from sparsegrad_lab.labs.memory.view import MemoryView

MOST_BATCH, MOST_SEGMENTS = 1024, 8


class MemoryLab(Lab[MemoryResult]):
    """Shows the memory of one training step, on an MLP that the sliders resize or on your `model`.

    `segments` cuts an `nn.Sequential` into equal parts. In another model, each of the first blocks
    is a part, and the rest is the last. `moment` counts from the peak.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        batch: Batch = None,
        loss_fn: LossFn | None = None,
        **settings: object,
    ) -> None:
        work = Workload(model, batch, loss_fn, fashion(MOST_BATCH), limits=ONE_STEP)
        self._workload, self._model, samples = work, work.models[work.name].run(), work.samples
        step = 32 if samples % 32 == 0 and samples > 128 else 1
        least = min(max(step, 2), samples)  # batch norm cannot train on one sample
        panel = {}
        if model is None:
            panel["depth"] = controls.count("depth", 12, 1, experiment.MOST_DEPTH, "Hidden layers")
            panel["width"] = controls.count(
                "width", 256, 32, experiment.MOST_WIDTH, "Their units", 32
            )
        panel["batch_size"] = controls.count("batch", samples, least, samples, controls.BATCH, step)
        panel["optimizer"] = controls.menu("optimizer", "Adam", OPTIMIZERS, "Updates the weights")
        if is_chain(self._model):
            about = "Parts that are checkpointed, all but the last. With 1 there are none"
            panel["segments"] = controls.count("segments", 1, 1, MOST_SEGMENTS, about)
        elif blocks := experiment.blocks(work):
            about = f"Each one after the first checkpoints one more of the {len(blocks)} blocks"
            panel["segments"] = controls.count("segments", 1, 1, len(blocks) + 1, about)
        panel["zoom"] = controls.tick("zoom to fit", False, "Scale the axis to these settings")
        about = "The pinned moment, in allocations and releases after the peak"
        panel["moment"] = controls.count("moment", 0, 0, 0, about)
        if work.is_large:
            controls.on_release(panel.values())
        super().__init__(panel, MemoryView, settings)

    def _carry(self, moved: str) -> None:
        if isinstance(model := self._model, nn.Sequential) and is_chain(model):
            modules = 2 * self._values.depth + 2 if "depth" in self.controls else len(model)
            useful = max(MOST_SEGMENTS, math.isqrt(2 * modules))
            self.controls["segments"].max = min(useful, modules)

    def _assign(self, settings: Mapping[str, object]) -> None:
        """Sets `moment` last, because its range takes a measurement with the other settings."""
        super()._assign({name: value for name, value in settings.items() if name != "moment"})
        if "moment" in settings:
            self._offer_moments()
            super()._assign({"moment": settings["moment"]})

    def _offer_moments(self) -> None:
        """Gives the `moment` slider the range of the step that the other controls describe."""
        timeline = experiment.timeline_of(self._workload, MemorySettings(**vars(self._values)))
        with self._holding():
            slider = self.controls["moment"]
            slider.min, slider.max = map(int, timeline.offsets[[0, -1]])
            slider.value = self._meant.get("moment", slider.value)

    def _run(self, settings: Settings) -> MemoryResult:
        self._offer_moments()  # this may move the slider, so the values are read again
        chosen = MemorySettings(**vars(self._values))
        return MemoryResult(self._workload, chosen, can_zoom="zoom" in self._shown)
