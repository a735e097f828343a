"""The controls of `SweepLab`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.labelled import labelled
from sparsegrad_lab.labs._shared.running import Report, RunningLab
from sparsegrad_lab.labs._shared.workload import YOURS, Models
from sparsegrad_lab.labs.sweep import stored
from sparsegrad_lab.labs.sweep.experiment import (
    SEEDS,
    SHARES,
    ZETAS,
    Grid,
    Point,
    SweepResult,
    job,
)
from sparsegrad_lab.labs.sweep.recipe import Trial
from sparsegrad_lab.labs.sweep.view import SweepView
from sparsegrad_lab.sparse.convert import convertible
from sparsegrad_lab.sparse.policies import Policy

MOST_VALUES = 7
MAPS = {"S_min × S_max": "zeta", "S_min × zeta": "S_max", "S_max × zeta": "S_min"}


def _ladder(name: str, values: Any, *always: float) -> tuple[float, ...]:
    if isinstance(values, str) or not hasattr(values, "__iter__") or not (values := list(values)):
        raise TypeError(f"{name} must be a list of numbers such as [0.1, 0.5], got {values!r:.80}")
    numbers = {*(checks.fraction(f"each of {name}", v, allow_zero=False) for v in values), *always}
    checks.at_most(f"the values in {name}", len(numbers), MOST_VALUES, "sweep in two labs")
    return tuple(sorted(numbers))


def _nearest(values: Sequence[float], wanted: float) -> float:
    return min(values, key=lambda value: abs(value - wanted))


class SweepLab(RunningLab):
    """Accuracy and backward work over a grid of TinyProp's settings, and of fixed shares.

    S_min and S_max take each value in `shares`, and zeta each in `zetas` and 1. `model` is the
    name of a built-in model or your own, and `data` is a (train, test) pair of data sets. Given
    nothing of yours, it opens on a stored sweep.
    """

    result: SweepResult

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Any = None,
        *,
        shares: Sequence[float] = SHARES,
        zetas: Sequence[float] = ZETAS,
        **settings: Any,
    ) -> None:
        self._grid = grid = Grid(_ladder("shares", shares), _ladder("zetas", zetas, 1.0))
        self._models = models = Models(model)
        self._data = labelled(data, models)
        if models.name == YOURS and not convertible(models.models[YOURS].run()):
            raise ValueError("model must have a Linear or Conv layer before its head, got none")
        has_stored = models.name != YOURS and data is None and grid == Grid()

        def setting(name: str, start: float, about: str) -> Any:
            options = grid.values(name)
            return controls.ladder(name, _nearest(options, start), options, about)

        widgets = {
            "S_min": setting("S_min", 0.1, "The chosen point's share for a sample with no error"),
            "S_max": setting("S_max", 0.8, "The chosen point's share at the largest error"),
            "zeta": setting("zeta", 0.9, "The chosen point's factor for each later layer"),
            "map": controls.menu("map", next(iter(MAPS)), list(MAPS), "The map's two settings"),
            "model": controls.menu("model", models.name, list(models.models), "The network"),
            "seeds": controls.count("seeds", SEEDS if has_stored else 1, 1, SEEDS, "Runs of each"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
        }
        if has_stored:
            about = "Show the sweep that comes with the package, which is of one epoch"
            widgets["stored"] = controls.tick("stored sweep", True, about)
        super().__init__(widgets, SweepView, **settings)

    @property
    def policy(self) -> Policy:
        """The chosen point's."""
        return self.result.chosen.policy

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "S_min", "S_max", moved)
        epochs, tick = self.controls["epochs"], self.controls.get("stored")
        if tick is not None and tick.value and epochs.value > 1:
            if moved == "epochs":
                tick.value = False
            elif moved == "stored":
                epochs.value = 1

    def _job(self, values: SimpleNamespace) -> Call[Trial]:
        model = self._models.models[values.model]
        return job(model, self._data, self._grid, values.epochs, values.seeds)

    def _run(self, values: SimpleNamespace) -> SweepResult:
        policies, is_stored = self._grid.policies, getattr(values, "stored", False)
        if is_stored:
            whole = call(stored.read, values.model, policies).kept().run()
            trials = {policy: whole[policy][: values.seeds] for policy in policies}
        else:
            every = self._job(values)
            trials = {policy: self._found.of(every.having(policy=policy)) for policy in policies}
        course = values.model, values.epochs, values.seeds, is_stored
        chosen = Point(values.S_min, values.S_max, values.zeta)
        return SweepResult(*course, self._grid, chosen, MAPS[values.map], trials)

    def _work(self, values: SimpleNamespace, report: Report) -> None:
        """Runs that were finished earlier are not repeated."""
        turns = list(self._job(values).turns())
        for done, turn in enumerate(turns, 1):
            if turn not in self._found:
                self._found.put(turn, turn.run())
                report(done / len(turns))

    def run(self) -> Self:
        """Press the button. The picture turns from the stored sweep to yours."""
        if "stored" in self.controls:
            self.set(stored=False)
        return super().run()
