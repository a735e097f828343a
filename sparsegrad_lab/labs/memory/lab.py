"""The controls of `MemoryLab`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import nn

from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.limits import ONE_STEP
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.memory import experiment
from sparsegrad_lab.labs.memory.experiment import MemoryResult, MemorySettings, Timeline
from sparsegrad_lab.labs.memory.view import MemoryView

MOST_DEPTH, MOST_WIDTH, MOST_BATCH, MOST_SEGMENTS = 16, 256, 1024, 8


class MemoryLab(Lab):
    """The memory of one training step, on an MLP that the sliders resize or on your `model`.

    `segments` cuts an `nn.Sequential` into equal parts. In another model, each of the first blocks
    is a part, and the rest is the last. `moment` counts from the peak.
    """

    result: MemoryResult

    def __init__(
        self,
        model: nn.Module | None = None,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        **settings: Any,
    ) -> None:
        self._workload = work = Workload(
            model, batch, loss_fn, fashion(MOST_BATCH), limits=ONE_STEP
        )
        self._model, samples = work.models[work.name].run(), work.samples
        step = 32 if samples % 32 == 0 and samples > 128 else 1
        widgets, optimizers = {}, list(OPTIMIZERS)
        if model is None:
            widgets["depth"] = controls.count("depth", 12, 1, MOST_DEPTH, "Hidden layers")
            widgets["width"] = controls.count(
                "width", MOST_WIDTH, 32, MOST_WIDTH, "Their units", 32
            )
        least = min(max(step, 2), samples)  # batch norm cannot train on one sample
        widgets["batch_size"] = controls.count(
            "batch", samples, least, samples, controls.BATCH, step
        )
        widgets["optimizer"] = controls.menu("optimizer", "Adam", optimizers, "Updates the weights")
        if is_chain(self._model):
            about = "Parts that are checkpointed, all but the last. With 1 there are none"
            widgets["segments"] = controls.count("segments", 1, 1, MOST_SEGMENTS, about)
        elif blocks := experiment.blocks(work):
            about = f"Each one after the first checkpoints one more of the {len(blocks)} blocks"
            widgets["segments"] = controls.count("segments", 1, 1, len(blocks) + 1, about)
        widgets["zoom"] = controls.tick("zoom to fit", False, "Scale the axis to these settings")
        about = "The pinned moment, in allocations and releases after the peak"
        widgets["moment"] = controls.count("moment", 0, 0, 0, about)

        size = (MOST_DEPTH, MOST_WIDTH) if model is None else (0, 0)
        self._largest = MemorySettings(samples, "Adam", 1, *size)
        if work.is_large:
            controls.on_release(widgets.values())
        super().__init__(widgets, MemoryView, **settings)

    def _carry(self, moved: str) -> None:
        if is_chain(self._model):
            model = self._model
            modules = 2 * self._values.depth + 2 if "depth" in self.controls else len(model)
            self.controls["segments"].max = min(
                max(MOST_SEGMENTS, math.isqrt(2 * modules)), modules
            )

    def _settings(self, values: SimpleNamespace) -> MemorySettings:
        return MemorySettings(
            **{k: v for k, v in vars(values).items() if k not in ("zoom", "moment")}
        )

    def _assign(self, settings: Mapping[str, Any]) -> None:
        """The range of `moment` takes a measurement, so that waits for all the other settings."""
        super()._assign({name: value for name, value in settings.items() if name != "moment"})
        if "moment" in settings:
            self._offer_moments()
            super()._assign({"moment": settings["moment"]})

    def _offer_moments(self) -> Timeline:
        timeline = experiment.timeline_of(self._workload, self._settings(self._values))
        with self._holding():
            slider = self.controls["moment"]
            slider.min, slider.max = map(int, timeline.offsets[[0, -1]])
            slider.value = self._meant.get("moment", slider.value)
        return timeline

    def _run(self, values: SimpleNamespace) -> MemoryResult:
        timeline, settings = self._offer_moments(), self._settings(values)
        tallest = replace(settings, segments=1) if values.zoom else self._largest
        return replace(
            experiment.run(self._workload, settings, tallest),
            pinned=int(timeline.moments[self._values.moment - timeline.offsets[0]]),
            can_zoom="zoom" in self._shown,
        )

    def code(self) -> str:
        return script(experiment.figures(self._workload, self.result.settings))
