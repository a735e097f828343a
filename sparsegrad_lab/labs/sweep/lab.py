"""The controls of `SweepLab`."""

from collections.abc import Sequence
from typing import Self

from ipywidgets import Widget
from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.recipe import Data
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.workload import RATES, YOURS, TrainingWorkload
from sparsegrad_lab.labs.sweep.experiment import MAPS, SEEDS, SHARES, ZETAS, Grid, SweepResult, job
from sparsegrad_lab.labs.sweep.view import SweepView
from sparsegrad_lab.sparse.convert import convertible
from sparsegrad_lab.sparse.policies import PICKS, Policy

MOST_VALUES = 7
STORED = {"epochs": 1, "lr": 3e-3}  # the settings of the stored sweep


def _ladder(name: str, values: Sequence[float], *always: object) -> tuple[float, ...]:
    """Returns the user's values for a slider, checked and sorted, with `always` among them."""
    if isinstance(values, str) or not hasattr(values, "__iter__") or not (values := list(values)):
        raise TypeError(f"{name} must be a list of numbers such as [0.1, 0.5], got {values!r:.80}")
    numbers = {checks.fraction(f"each of {name}", v, allow_zero=False) for v in values}
    checks.at_most(f"the values in {name}", len(numbers), MOST_VALUES, "sweep in two labs")
    chosen = (checks.fraction(f"a setting for {name}", v, allow_zero=False) for v in always)
    return tuple(sorted({*numbers, *chosen}))


class SweepLab(RunningLab[SweepResult]):
    """Shows accuracy and backward work over a grid of TinyProp's settings, and of fixed shares.

    S_min and S_max take each value in `shares`, and zeta each in `zetas` and 1. `model` is the
    name of a built-in model or your own, and `data` is a (train, test) pair of data sets or
    loaders. All policies have the same `pick` and `decay`. Given nothing of yours, it opens on a
    stored sweep.
    """

    def __init__(
        self,
        model: nn.Module | str = "MLP",
        data: Data = None,
        loss_fn: LossFn | None = None,
        *,
        shares: Sequence[float] = SHARES,
        zetas: Sequence[float] | None = None,
        pick: str = "top",
        decay: float = 1.0,
        **settings: object,
    ) -> None:
        self._work = work = TrainingWorkload(model, data, loss_fn)
        if zetas is None:
            zetas = ZETAS if work.zeta == 0.9 else (round(work.zeta**2, 3), work.zeta)
        checks.one_of("pick", pick, PICKS)
        shares = _ladder(
            "shares", shares, *(settings[n] for n in ("S_min", "S_max") if n in settings)
        )
        zetas = _ladder("zetas", zetas, 1.0, settings.get("zeta", 1.0))
        self._grid = grid = Grid(shares, zetas, pick, decay)
        if work.name == YOURS and not convertible(work.models[YOURS].run()):
            raise ValueError("model must have a Linear or Conv layer before its head, got none")
        has_stored = work.name != YOURS and data is None and loss_fn is None and grid == Grid()

        def setting(name: str, start: float, about: str) -> Widget:
            nearest = min(grid.values(name), key=lambda value: abs(value - start))
            return controls.ladder(name, nearest, grid.values(name), about)

        panel = {
            "S_min": setting("S_min", 0.1, "The chosen point's share for a sample with no error"),
            "S_max": setting("S_max", 0.8, "The chosen point's share at the largest error"),
            "zeta": setting("zeta", work.zeta, "The chosen point's factor for each later layer"),
            "map": controls.menu(
                "table", next(iter(MAPS)), MAPS, "The two settings that the coloured table compares"
            ),
            "model": controls.menu("model", work.name, work.models, "The network"),
            "seeds": controls.count(
                "seeds",
                SEEDS if has_stored else 1,
                1,
                SEEDS,
                "How often each run is repeated, with other random numbers",
            ),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
            "lr": controls.open_ladder("lr", work.rate, RATES, controls.RATE, settings),
        }
        if has_stored:
            about = "Show the sweep that comes with the package: one epoch at a rate of 0.003"
            panel["stored"] = controls.tick("stored sweep", True, about)
            if isinstance(shown := settings.get("show"), list | str):  # it undoes what Run does
                names = [shown] if isinstance(shown, str) else shown
                settings["show"] = names if "stored" in names else [*names, "stored"]
        super().__init__(panel, SweepView, settings)

    @property
    def policy(self) -> Policy:
        """Returns the chosen point's policy."""
        return self.result.policy

    def _carry(self, moved: str) -> None:
        controls.keep_in_order(self.controls, "S_min", "S_max", moved)
        tick = self.controls.get("stored")
        for name, value in STORED.items() if tick is not None and tick.value else ():
            if moved == "stored":
                self.controls[name].value = value
            elif moved == name and self.controls[name].value != value:
                self.controls["stored"].value = False

    def _run(self, settings: Settings) -> SweepResult:
        model, data = self._work.models[settings.model], self._work.data
        options = {"lr": settings.lr, **self._work.keywords}
        runs = job(model, data, self._grid, settings.epochs, settings.seeds, **options)
        return SweepResult(settings, self._grid, runs, self._found)

    def run(self) -> Self:
        """Presses the button. The picture turns from the stored sweep to yours."""
        if "stored" in self.controls:
            self.set(stored=False)
        return super().run()
