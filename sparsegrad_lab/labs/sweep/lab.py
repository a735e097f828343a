"""The controls of `SweepLab`."""

from collections.abc import Sequence
from typing import Self

from ipywidgets import Widget
from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.recipe import Data
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.workload import YOURS, Models
from sparsegrad_lab.labs.sweep.experiment import MAPS, SEEDS, SHARES, ZETAS, Grid, SweepResult, job
from sparsegrad_lab.labs.sweep.view import SweepView
from sparsegrad_lab.sparse.convert import convertible
from sparsegrad_lab.sparse.policies import Policy

MOST_VALUES = 7


def _ladder(name: str, values: Sequence[float], *always: float) -> tuple[float, ...]:
    """Returns the user's values for a slider, checked and sorted, with `always` among them."""
    if isinstance(values, str) or not hasattr(values, "__iter__") or not (values := list(values)):
        raise TypeError(f"{name} must be a list of numbers such as [0.1, 0.5], got {values!r:.80}")
    numbers = {*(checks.fraction(f"each of {name}", v, allow_zero=False) for v in values), *always}
    checks.at_most(f"the values in {name}", len(numbers), MOST_VALUES, "sweep in two labs")
    return tuple(sorted(numbers))


class SweepLab(RunningLab[SweepResult]):
    """Shows accuracy and backward work over a grid of TinyProp's settings, and of fixed shares.

    S_min and S_max take each value in `shares`, and zeta each in `zetas` and 1. `model` is the
    name of a built-in model or your own, and `data` is a (train, test) pair of data sets. Given
    nothing of yours, it opens on a stored sweep.
    """

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Data = None,
        *,
        shares: Sequence[float] = SHARES,
        zetas: Sequence[float] = ZETAS,
        **settings: object,
    ) -> None:
        self._grid = grid = Grid(_ladder("shares", shares), _ladder("zetas", zetas, 1.0))
        self._models = models = Models(model)
        self._data = models.labelled(data)
        if models.name == YOURS and not convertible(models.models[YOURS].run()):
            raise ValueError("model must have a Linear or Conv layer before its head, got none")
        has_stored = models.name != YOURS and data is None and grid == Grid()

        def setting(name: str, start: float, about: str) -> Widget:
            nearest = min(grid.values(name), key=lambda value: abs(value - start))
            return controls.ladder(name, nearest, grid.values(name), about)

        panel = {
            "S_min": setting("S_min", 0.1, "The chosen point's share for a sample with no error"),
            "S_max": setting("S_max", 0.8, "The chosen point's share at the largest error"),
            "zeta": setting("zeta", 0.9, "The chosen point's factor for each later layer"),
            "map": controls.menu("map", next(iter(MAPS)), MAPS, "The map's two settings"),
            "model": controls.menu("model", models.name, models.models, "The network"),
            "seeds": controls.count("seeds", SEEDS if has_stored else 1, 1, SEEDS, "Runs of each"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
        }
        if has_stored:
            about = "Show the sweep that comes with the package, which is of one epoch"
            panel["stored"] = controls.tick("stored sweep", True, about)
        super().__init__(panel, SweepView, settings)

    @property
    def policy(self) -> Policy:
        """Returns the chosen point's policy."""
        return self.result.chosen.policy

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "S_min", "S_max", moved)
        epochs, tick = self.controls["epochs"], self.controls.get("stored")
        if tick is not None and tick.value and epochs.value > 1:
            if moved == "epochs":
                tick.value = False
            elif moved == "stored":
                epochs.value = 1

    def _run(self, settings: Settings) -> SweepResult:
        model = self._models.models[settings.model]
        runs = job(model, self._data, self._grid, settings.epochs, settings.seeds)
        return SweepResult(settings, self._grid, runs, self._found)

    def run(self) -> Self:
        """Presses the button. The picture turns from the stored sweep to yours."""
        if "stored" in self.controls:
            self.set(stored=False)
        return super().run()
