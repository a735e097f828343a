"""The controls of `RaceLab`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.labelled import labelled
from sparsegrad_lab.labs._shared.recipe import built_in
from sparsegrad_lab.labs._shared.rules import source_of
from sparsegrad_lab.labs._shared.running import Report, RunningLab
from sparsegrad_lab.labs._shared.style import OWN_COLOURS
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, Models
from sparsegrad_lab.labs.race import recipe
from sparsegrad_lab.labs.race.experiment import Entrant, Race, RaceResult
from sparsegrad_lab.labs.race.view import RaceView
from sparsegrad_lab.sparse.policies import PICKS, Fixed, Policy, TinyProp

ZETA = 0.9
MODELS = CLASSIFIERS | {"wide CNN": call(built_in, recipe.wide_cnn)}
RIVALS = (  # in the order of PICKS
    "the largest entries of each sample",
    "entries picked at random",
    "entries drawn by their size, and rescaled",
    "the same units for the whole batch",
)


def _check(policies: Any) -> None:
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise TypeError(f"policies must be like {{'mine': policy}}, got {policies!r:.80}")
    if "dense" in policies:
        raise ValueError("policies must not use the name 'dense', which the baseline has")
    checks.at_most("policies", len(policies), len(OWN_COLOURS), "race them in two labs")


class RaceLab(RunningLab):
    """Trains a classifier densely and under the ticked policies, over several seeds.

    The four picks keep a fixed `share`, which is also TinyProp's S_min. `policies` adds your own,
    by name. `model` is the name of a built-in model or your own, and `data` is a (train, test)
    pair of data sets. With `seconds` above 0, every run gets that much time in place of `epochs`.
    """

    result: RaceResult

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Any = None,
        *,
        policies: Mapping[str, Policy] | None = None,
        **settings: Any,
    ) -> None:
        self._models = models = Models(model, MODELS)
        self._data = labelled(data, models)
        _check(policies := {} if policies is None else policies)
        self._own = {
            name: source_of(policy, f"policies[{name!r}]", models)
            for name, policy in policies.items()
        }
        shares, decays = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], [0.9, 0.99, 1.0]
        ticked = () if policies else ("top", "sampled")
        widgets = {
            "model": controls.menu("model", models.name, list(models.models), "The network"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
            "seconds": controls.count("seconds", 0, 0, 30, "Each run's time; 0 counts epochs"),
            "seeds": controls.count("seeds", 3, 1, 3, "Runs of each policy, from other weights"),
            "share": controls.ladder("share", 0.05, shares, "The share kept, and TinyProp's S_min"),
            "S_max": controls.ladder("S_max", 0.8, [*shares, 0.8], "TinyProp's largest share"),
            "decay": controls.ladder("decay", 1.0, decays, "Multiplies TinyProp's Y_max each step"),
            "outlier": controls.tick("outlier", False, "Make one batch's gradient 32 times larger"),
            **{
                pick: controls.tick(pick, pick in ticked, f"Race {about}")
                for pick, about in zip(PICKS, RIVALS, strict=True)
            },
            "tinyprop": controls.tick("TinyProp", True, "Race a share that follows the error"),
            "dense_head": controls.tick("dense head", True, controls.DENSE_HEAD),
        }
        super().__init__(widgets, RaceView, **settings)

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "share", "S_max", moved)
        if moved == "seconds":
            self.controls["epochs"].disabled = bool(self.controls["seconds"].value)

    def _entrants(self, values: SimpleNamespace) -> dict[str, Entrant]:
        policies: dict[str, Any] = {"dense": None}
        for pick in PICKS:
            if getattr(values, pick):
                policies[f"{pick} {values.share:.0%}"] = Fixed(values.share, pick=pick)
        if values.tinyprop:
            decay = f", decay {values.decay}" if values.decay < 1 else ""
            label = f"TinyProp {values.share:.0%}–{values.S_max:.0%}{decay}"
            policies[label] = TinyProp(values.share, values.S_max, ZETA, decay=values.decay)
        course = values.outlier, 1 if values.seconds else values.epochs, values.seconds
        return {
            label: Entrant(
                values.model, policy, values.dense_head or not policy, *course, label in self._own
            )
            for label, policy in (policies | self._own).items()
        }

    def _race(self, values: SimpleNamespace) -> Race:
        model = self._models.models[values.model]
        return Race(model, self._data, self._entrants(values), values.seeds)

    def _job(self, values: SimpleNamespace) -> Call[recipe.Run]:
        return self._race(values).job

    def _run(self, values: SimpleNamespace) -> RaceResult:
        return self._race(values).standings(self._found)

    def _work(self, values: SimpleNamespace, report: Report) -> None:
        self._race(values).go(self._found, report)
