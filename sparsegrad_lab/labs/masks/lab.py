"""The controls of `MaskLab`."""

import copy
from types import SimpleNamespace
from typing import Any

from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.controls import DENSE_HEAD, PICK
from sparsegrad_lab.labs._shared.limits import ONE_STEP
from sparsegrad_lab.labs._shared.rules import name_of
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.labs.masks.experiment import BATCH_SIZE, MaskExperiment
from sparsegrad_lab.labs.masks.result import MaskResult, MaskSettings
from sparsegrad_lab.labs.masks.view import MaskView
from sparsegrad_lab.sparse.advice import STARVING_FACTOR, gentle_zeta
from sparsegrad_lab.sparse.policies import PICKS, Pick, check_policy

SLIDERS = {
    "S_min": "The share kept of a sample with no error",
    "S_max": "The share kept at the largest error so far",
    "zeta": "Multiplies the share once for each later layer",
}


class MaskLab(Lab):
    """TinyProp's masks in a real backward pass, at any step of a dense training run.

    `model` is the name of a built-in model, or your own. With your own model or `batch`, the
    step slider trains a copy on that one batch. `policy` is your own rule, or else the
    sliders' first values, and `pick` may be a function.
    """

    result: MaskResult

    def __init__(
        self,
        model: nn.Module | str | None = None,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        *,
        policy: sg.Policy | None = None,
        **settings: Any,
    ) -> None:
        self._workload = work = Workload(
            model, batch, loss_fn, fashion(BATCH_SIZE, test=True), limits=ONE_STEP
        )
        start = MaskExperiment(work, work.name)
        layers = start.layers()
        depth = len(layers) - 1
        zeta = 0.9 if 0.9**depth >= STARVING_FACTOR else round(gentle_zeta(depth), 2)
        given = sg.TinyProp(0.1, 0.8, zeta) if policy is None else check_policy(policy)
        if type(given) is sg.Fixed:
            given = sg.TinyProp(given.ratio, given.ratio, 1, pick=given.pick)
        self._own = work.yours("policy", copy.deepcopy(given))
        self._picks: dict[str, Any] = {name: name for name in PICKS}
        pick = self._offer(given.pick, "policy.pick")
        if callable(settings.get("pick")):
            settings["pick"] = self._offer(settings["pick"], "pick")
        widgets = {
            **{
                name: controls.share(name, getattr(given, name), about)
                for name, about in SLIDERS.items()
                if type(given) is sg.TinyProp
            },
            "model": controls.menu("model", work.name, list(work.models), "The network"),
            "layer": controls.menu(
                "layer", layers[0], layers, "Whose gradient the top panel shows"
            ),
            "pick": controls.menu("pick", pick, list(self._picks), PICK),
            "dense_head": controls.tick("dense head", len(layers) > 1, DENSE_HEAD),
            "step": controls.ladder(
                "step", 10 if work.is_built_in else 0, start.steps, "Steps of dense training so far"
            ),
            "sample": controls.count("sample", 0, 0, work.samples - 1, "Which input to follow"),
        }
        if work.is_large:
            controls.on_release(widgets.values())
        super().__init__(widgets, MaskView, **settings)

    def _offer(self, pick: Pick, in_scripts: str) -> str:
        """Its name in the menu."""
        if isinstance(pick, str):
            return pick
        name = name_of(pick) + " (yours)" * (name_of(pick) in self._picks)
        self._picks[name] = self._workload.yours(in_scripts, pick)
        return name

    @property
    def _experiment(self) -> MaskExperiment:
        return MaskExperiment(self._workload, self._values.model)

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "S_min", "S_max", moved)
        if moved == "model":
            controls.set_options(self.controls["layer"], self._experiment.layers())

    def _run(self, values: SimpleNamespace) -> MaskResult:
        pick = self._picks[values.pick]
        source = call(recipe.with_pick, self._own, pick)
        if type(self._own.value) is sg.TinyProp:
            numbers = values.S_min, values.S_max, values.zeta
            source = call(sg.TinyProp, *numbers, pick=pick, decay=self._own.value.decay)
        shown = values.layer, values.step, values.sample, values.dense_head
        return self._experiment.run(MaskSettings(source.run(), *shown, source))

    def code(self) -> str:
        return script(self._experiment.figures(self.result.settings))
