"""The controls of `RaceLab`."""

import copy
from collections.abc import Mapping
from functools import partial

from torch import nn
from torch.utils.data import DataLoader

from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, Data, built_in
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.style import OWN_COLOURS
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, RATES, Models, TrainingWorkload
from sparsegrad_lab.labs.race.experiment import RIVALS, RaceResult
from sparsegrad_lab.labs.race.recipe import wide_cnn
from sparsegrad_lab.labs.race.view import RaceView
from sparsegrad_lab.sparse.policies import PICKS, Fixed, Policy, TinyProp, check_policy

MODELS = CLASSIFIERS | {"wide CNN": call(built_in, wide_cnn)}
TRAINED = 0.33  # any other share also ticks the frozen body
ABOUT = {
    "top": "Add a run that keeps the largest entries of each sample",
    "random": "Add a run that keeps entries at random",
    "sampled": "Add a run that keeps entries at random, but the large ones more often",
    "shared": "Add a run that keeps the same units for all samples of a batch",
    "TinyProp": "Add a run that keeps more entries of a sample whose error is larger",
    "frozen body": "Add a run that trains only the last layers",
    "bfloat16": "Add a dense run that multiplies with numbers of 2 bytes",
}


def _own(policies: Mapping[str, Policy], models: Models) -> dict[str, object]:
    """Returns the user's policies as arguments for calls, once they are checked."""
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise TypeError(f"policies must be like {{'mine': policy}}, got {policies!r:.80}")
    if taken := [name for name in RIVALS if name in policies]:
        raise ValueError(f"policies must not use the name {taken[0]!r}, which a baseline has")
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
    """Trains a model densely and in each of the ticked ways, over several seeds.

    The four picks keep a fixed `share`, which is also TinyProp's `S_min`. `policies` adds your own,
    by name. `model` is the name of a built-in model or your own, and `data` is a (train, test)
    pair of data sets or loaders. With `seconds` above 0, every run gets that much time in place of
    `epochs`. Without `lr`, a larger model gets a smaller learning rate.
    """

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Data = None,
        loss_fn: LossFn | None = None,
        *,
        policies: Mapping[str, Policy] | None = None,
        **settings: object,
    ) -> None:
        self._work = work = TrainingWorkload(model, data, loss_fn, MODELS)
        self._own = _own({} if policies is None else policies, work)
        if "S_min" in settings:
            settings["share"] = settings.pop("S_min")
        shares = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 0.8]
        shares += [
            checks.fraction(n, settings[n], allow_zero=False)
            for n in ("share", "S_max")
            if n in settings
        ]
        ticked = () if policies else ("top", "sampled")
        size = checks.integer("batch_size", settings.get("batch_size", 32), 1)
        ladder = partial(controls.open_ladder, given=settings)
        panel = {
            "model": controls.menu("model", work.name, work.models, "The network"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
            "seconds": controls.count(
                "seconds",
                0,
                0,
                30,
                "Each run trains for this long. With 0, it trains for the epochs",
            ),
            "seeds": controls.count(
                "seeds", 3, 1, 3, "How often each run is repeated, with other random numbers"
            ),
            "batch_size": controls.ladder(
                "batch", size, sorted({1, 8, 32, 128, size}), controls.BATCH
            ),
            "optimizer": controls.menu("optimizer", "Adam", OPTIMIZERS, "The rule of the update"),
            "lr": ladder("lr", work.rate, RATES, controls.RATE),
            "share": ladder(
                "share",
                0.05,
                shares,
                "The share of entries that is kept. For TinyProp it is S_min, the least share",
            ),
            "S_max": ladder("S_max", 0.8, shares, "TinyProp's largest share"),
            "zeta": ladder(
                "zeta",
                work.zeta,
                [0.5, 0.7, 0.9, work.zeta, 1.0],
                "TinyProp multiplies a layer's share by this, once for each layer after it",
            ),
            "decay": ladder(
                "decay",
                1.0,
                [0.9, 0.99, 1.0],
                "TinyProp's largest error so far, Y_max, is multiplied by this at each step",
            ),
            "trained": ladder(
                "trained",
                TRAINED,
                [0.1, TRAINED, 0.5, 0.66],
                "The share of the layers that still learn beside a frozen body",
            ),
            "outlier": controls.tick("outlier", False, "Make one batch's gradient 32 times larger"),
            **{pick: controls.tick(pick, pick in ticked, ABOUT[pick]) for pick in PICKS},
            "tinyprop": controls.tick("TinyProp", True, ABOUT["TinyProp"]),
            "frozen": controls.tick("frozen body", False, ABOUT["frozen body"]),
            "bfloat16": controls.tick("bfloat16", False, ABOUT["bfloat16"]),
            "dense_head": controls.tick("dense head", True, controls.DENSE_HEAD),
        }
        panel["batch_size"].disabled = data is not None and isinstance(data[0], DataLoader)
        super().__init__(panel, RaceView, settings)

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "share", "S_max", moved)
        if moved == "trained" and self.controls["trained"].value != TRAINED:
            self.controls["frozen"].value = True
        if moved == "seconds":
            self.controls["epochs"].disabled = bool(self.controls["seconds"].value)

    def _run(self, settings: Settings) -> RaceResult:
        return RaceResult(self._work, settings, self._own, self._found)
