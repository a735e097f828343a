"""The controls of `MemoryLab`."""

import math
from collections.abc import Mapping
from dataclasses import replace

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
        self._moments: dict[MemorySettings, int] = {}  # what was chosen in each kind of step
        panel = {}
        if model is None:
            panel["depth"] = controls.count(
                "depth", 12, 1, experiment.MOST_DEPTH, "Linear layers before the last"
            )
            panel["width"] = controls.count(
                "width",
                256,
                32,
                experiment.MOST_WIDTH,
                "The number of outputs of each of those layers",
                32,
            )
        panel["batch_size"] = controls.count("batch", samples, least, samples, controls.BATCH, step)
        panel["optimizer"] = controls.menu(
            "optimizer", "Adam", OPTIMIZERS, "The rule of the update"
        )
        if is_chain(self._model):
            about = "The layers are cut into this many parts. All but the last get a checkpoint"
            panel["segments"] = controls.count("segments", 1, 1, MOST_SEGMENTS, about)
        elif blocks := experiment.blocks(work):
            about = f"Each step to the right puts one more of {len(blocks)} blocks in a checkpoint"
            panel["segments"] = controls.count("segments", 1, 1, len(blocks) + 1, about)
        panel["zoom"] = controls.tick("zoom to fit", False, "Scale the axis to these settings")
        about = "The moment that the table shows. 0 is the peak, and higher numbers are later"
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

    def _offer_moments(self) -> MemorySettings:
        """Gives `moment` the range of the step that the other controls describe, and returns that.

        A moment of one step means nothing in another, so a new step starts at its peak.
        """
        step = replace(MemorySettings(**vars(self._values)), moment=0, zoom=False)
        if step != next(reversed(self._moments), None):
            offsets = experiment.timeline_of(self._workload, step).offsets
            with self._holding():
                slider = self.controls["moment"]
                slider.min, slider.max = map(int, offsets[[0, -1]])
                self._moments[step] = self._moments.pop(step, 0)
                self._reset("moment", self._moments[step])
        return step

    def _run(self, settings: Settings) -> MemoryResult:
        step = self._offer_moments()  # this may move the slider, so the values are read again
        chosen = MemorySettings(**vars(self._values))
        self._moments[step] = chosen.moment
        return MemoryResult(self._workload, chosen, can_zoom="zoom" in self._shown)
