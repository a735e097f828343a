"""The controls of `MaskLab`."""

import copy

import torch
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.limits import ONE_STEP
from sparsegrad_lab.labs._shared.recipe import Batch
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.labs.masks.experiment import BATCH_SIZE, Training
from sparsegrad_lab.labs.masks.result import MaskResult, name_of
from sparsegrad_lab.labs.masks.view import MaskView
from sparsegrad_lab.sparse.advice import STARVING_FACTOR, gentle_zeta
from sparsegrad_lab.sparse.policies import PICKS, Pick, check_policy

SLIDERS = {
    "S_min": "The share of its entries that a sample keeps if it has no error",
    "S_max": "The share of its entries that a sample keeps if it has the largest error so far",
    "zeta": "A layer's share is multiplied by this, once for each layer after it",
}


class MaskLab(Lab[MaskResult]):
    """Shows TinyProp's masks in a real backward pass, at any step of a dense training run.

    `model` is the name of a built-in model, or your own. With your own model or `batch`, the
    step slider trains a copy on that one batch. `policy` is your own rule, or else the
    sliders' first values, and `pick` may be a function.
    """

    def __init__(
        self,
        model: nn.Module | str | None = None,
        batch: Batch = None,
        loss_fn: LossFn | None = None,
        *,
        policy: sg.Policy | None = None,
        **settings: object,
    ) -> None:
        images = fashion(BATCH_SIZE, test=True)
        self._workload = work = Workload(model, batch, loss_fn, images, limits=ONE_STEP)
        training = Training(work, work.name)
        layers = training.layers()
        depth, step = len(layers) - 1, 10 if work.is_built_in else 0
        zeta = 0.9 if 0.9**depth >= STARVING_FACTOR else round(gentle_zeta(depth), 2)
        given = sg.TinyProp(0.1, 0.8, zeta) if policy is None else check_policy(policy)
        if type(given) is sg.Fixed:
            given = sg.TinyProp(given.ratio, given.ratio, 1, pick=given.pick)
        self._own = work.yours("policy", copy.deepcopy(given))
        self._picks: dict[str, object] = {name: name for name in PICKS}
        pick = self._offer(given.pick, "policy.pick")
        if callable(function := settings.get("pick")):
            settings["pick"] = self._offer(function, "pick")
        sliders = SLIDERS if type(given) is sg.TinyProp else {}
        panel = {
            **{name: controls.share(name, getattr(given, name), sliders[name]) for name in sliders},
            "model": controls.menu("model", work.name, work.models, "The network"),
            "layer": controls.menu(
                "layer", layers[0], layers, "The layer whose output gradient is shown at the top"
            ),
            "pick": controls.menu("pick", pick, self._picks, controls.PICK),
            "dense_head": controls.tick("dense head", len(layers) > 1, controls.DENSE_HEAD),
            "step": controls.ladder("step", step, training.steps, "How many steps it has trained"),
            "sample": controls.count(
                "sample", 0, 0, work.samples - 1, "The sample to show in detail"
            ),
        }
        if work.is_large:
            controls.on_release(panel.values())
        super().__init__(panel, MaskView, settings)

    def _offer(self, pick: Pick, in_scripts: str) -> str:
        """Adds a pick to the menu if it is the user's, and returns its name there."""
        if isinstance(pick, str):
            return pick
        name = name_of(pick) + " (yours)" * (name_of(pick) in self._picks)
        self._picks[name] = self._workload.yours(in_scripts, pick)
        return name

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "S_min", "S_max", moved)
        if moved == "model":
            layers = Training(self._workload, self._values.model).layers()
            controls.set_options(self.controls["layer"], layers)

    def _run(self, settings: Settings) -> MaskResult:
        pick, own = self._picks[settings.pick], self._own.value
        policy = call(recipe.with_pick, self._own, pick)
        if type(own) is sg.TinyProp:
            numbers = settings.S_min, settings.S_max, settings.zeta
            policy = call(sg.TinyProp, *numbers, pick=pick, decay=own.decay)
        settings.shown = self._shown
        threads = torch.get_num_threads()
        try:  # In tiny products, more threads only wait for each other, and slow the browser down.
            torch.set_num_threads(1 if self._workload.is_built_in else threads)
            return MaskResult(Training(self._workload, settings.model), policy, settings)
        finally:
            torch.set_num_threads(threads)
