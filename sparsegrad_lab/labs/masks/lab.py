"""The controls of `MaskLab`."""

from types import SimpleNamespace
from typing import Any

from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.controls import DENSE_HEAD, PICK
from sparsegrad_lab.labs._shared.limits import ONE_STEP
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks.experiment import BATCH_SIZE, MaskExperiment
from sparsegrad_lab.labs.masks.result import MaskResult, MaskSettings
from sparsegrad_lab.labs.masks.view import MaskView
from sparsegrad_lab.sparse.advice import STARVING_FACTOR, gentle_zeta
from sparsegrad_lab.sparse.policies import PICKS


class MaskLab(Lab):
    """TinyProp's masks in a real backward pass, at any step of a dense training run.

    `model` is the name of a built-in model, or your own. With your own model or `batch`, the
    step slider trains a copy on that one batch.
    """

    result: MaskResult

    def __init__(
        self,
        model: nn.Module | str | None = None,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        **settings: Any,
    ) -> None:
        self._workload = work = Workload(
            model, batch, loss_fn, fashion(BATCH_SIZE, test=True), limits=ONE_STEP
        )
        start = MaskExperiment(work, work.name)
        layers = start.layers()
        depth = len(layers) - 1
        zeta = 0.9 if 0.9**depth >= STARVING_FACTOR else round(gentle_zeta(depth), 2)
        widgets = {
            "S_min": controls.share("S_min", 0.1, "The share kept of a sample with no error"),
            "S_max": controls.share("S_max", 0.8, "The share kept at the largest error so far"),
            "zeta": controls.share("zeta", zeta, "Multiplies the share once for each later layer"),
            "model": controls.menu("model", work.name, list(work.models), "The network"),
            "layer": controls.menu(
                "layer", layers[0], layers, "Whose gradient the top panel shows"
            ),
            "pick": controls.menu("pick", "top", PICKS, PICK),
            "dense_head": controls.tick("dense head", len(layers) > 1, DENSE_HEAD),
            "step": controls.ladder(
                "step", 10 if work.is_built_in else 0, start.steps, "Steps of dense training so far"
            ),
            "sample": controls.count("sample", 0, 0, work.samples - 1, "Which input to follow"),
        }
        if work.is_large:
            controls.on_release(widgets.values())
        super().__init__(widgets, MaskView, **settings)

    @property
    def _experiment(self) -> MaskExperiment:
        return MaskExperiment(self._workload, self._values.model)

    def _carry(self, moved: str) -> None:
        low, high = self.controls["S_min"], self.controls["S_max"]
        if moved == "S_min":
            high.value = max(low.value, high.value)
        elif moved == "S_max":
            low.value = min(low.value, high.value)
        elif moved == "model":
            controls.set_options(self.controls["layer"], self._experiment.layers())

    def _run(self, values: SimpleNamespace) -> MaskResult:
        policy = sg.TinyProp(values.S_min, values.S_max, values.zeta, pick=values.pick)
        settings = MaskSettings(policy, values.layer, values.step, values.sample, values.dense_head)
        return self._experiment.run(settings)

    def code(self) -> str:
        return script(self._experiment.figures(self.result.settings))
