"""The controls of `RaceLab`."""

import copy
from collections.abc import Mapping

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.recipe import Data, built_in
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.style import OWN_COLOURS
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, Models
from sparsegrad_lab.labs.race.experiment import RaceResult, entrants
from sparsegrad_lab.labs.race.recipe import wide_cnn
from sparsegrad_lab.labs.race.view import RaceView
from sparsegrad_lab.sparse.policies import PICKS, Fixed, Policy, TinyProp, check_policy

MODELS = CLASSIFIERS | {"wide CNN": call(built_in, wide_cnn)}
RIVALS = {
    "top": "Race the largest entries of each sample",
    "random": "Race entries picked at random",
    "sampled": "Race entries drawn by their size, and rescaled",
    "shared": "Race the same units for the whole batch",
}


def _own(policies: Mapping[str, Policy], models: Models) -> dict[str, object]:
    """Returns the user's policies as arguments for calls, once they are checked."""
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise TypeError(f"policies must be like {{'mine': policy}}, got {policies!r:.80}")
    if "dense" in policies:
        raise ValueError("policies must not use the name 'dense', which the baseline has")
    checks.at_most("policies", len(policies), len(OWN_COLOURS), "race them in two labs")
    own: dict[str, object] = {}
    for name, policy in policies.items():
        # A script can write one of ours out. It refers to any other, of which the lab keeps a copy.
        is_ours = type(check_policy(policy)) in (TinyProp, Fixed) and isinstance(policy.pick, str)
        own[name] = (
            policy if is_ours else models.yours(f"policies[{name!r}]", copy.deepcopy(policy))
        )
    return own


class RaceLab(RunningLab[RaceResult]):
    """Trains a classifier densely and under the ticked policies, over several seeds.

    The four picks keep a fixed `share`, which is also TinyProp's S_min. `policies` adds your own,
    by name. `model` is the name of a built-in model or your own, and `data` is a (train, test)
    pair of data sets. With `seconds` above 0, every run gets that much time in place of `epochs`.
    """

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Data = None,
        *,
        policies: Mapping[str, Policy] | None = None,
        **settings: object,
    ) -> None:
        self._models = models = Models(model, MODELS)
        self._data = models.labelled(data)
        self._own = _own({} if policies is None else policies, models)
        shares, decays = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], [0.9, 0.99, 1.0]
        ticked = () if policies else ("top", "sampled")
        panel = {
            "model": controls.menu("model", models.name, models.models, "The network"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
            "seconds": controls.count("seconds", 0, 0, 30, "Each run's time; 0 counts epochs"),
            "seeds": controls.count("seeds", 3, 1, 3, "Runs of each policy, from other weights"),
            "share": controls.ladder("share", 0.05, shares, "The share kept, and TinyProp's S_min"),
            "S_max": controls.ladder("S_max", 0.8, [*shares, 0.8], "TinyProp's largest share"),
            "decay": controls.ladder("decay", 1.0, decays, "Multiplies TinyProp's Y_max each step"),
            "outlier": controls.tick("outlier", False, "Make one batch's gradient 32 times larger"),
            **{pick: controls.tick(pick, pick in ticked, RIVALS[pick]) for pick in PICKS},
            "tinyprop": controls.tick("TinyProp", True, "Race a share that follows the error"),
            "dense_head": controls.tick("dense head", True, controls.DENSE_HEAD),
        }
        super().__init__(panel, RaceView, settings)

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "share", "S_max", moved)
        if moved == "seconds":
            self.controls["epochs"].disabled = bool(self.controls["seconds"].value)

    def _run(self, settings: Settings) -> RaceResult:
        model, field = self._models.models[settings.model], entrants(settings, self._own)
        return RaceResult(model, self._data, field, settings.seeds, self._found)
