"""The controls of `RaceLab`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.batches import split
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call, Source
from sparsegrad_lab.labs._shared.running import Report, RunningLab
from sparsegrad_lab.labs._shared.workload import FASHION, Models
from sparsegrad_lab.labs.race import recipe
from sparsegrad_lab.labs.race.experiment import Entrant, Race, RaceResult
from sparsegrad_lab.labs.race.view import RaceView
from sparsegrad_lab.sparse.policies import PICKS, Fixed, Policy, TinyProp

S_MAX, ZETA = 0.8, 0.9
RIVALS = (  # in the order of PICKS
    "the largest entries of each sample",
    "entries picked at random",
    "entries drawn by their size, and rescaled",
    "the same units for the whole batch",
)


def _check(data: Any) -> None:
    wanted = "data must be a pair of data sets (train, test)"
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise TypeError(f"{wanted}, got {data!r:.80}")
    if isinstance(data[0], DataLoader):
        raise TypeError(f"{wanted}, got a DataLoader; pass its .dataset")
    with private_rng(0):
        inputs, labels = split(next(iter(DataLoader(data[0]))))
    if labels is None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor) or labels.dim() != 1:
            raise ValueError(
                "data must give (inputs, targets), or mappings with one of `labels` a sample, "
                f"since the race compares accuracies, got {inputs!r:.80}"
            )
    if labels.is_floating_point():
        raise ValueError(
            f"data must have integer labels, since the race compares accuracies, got {labels.dtype}"
        )


class RaceLab(RunningLab):
    """Trains a classifier densely and under the ticked policies, over several seeds.

    The four picks keep a fixed `share`, which is also TinyProp's S_min. `model` is the name of a
    built-in model or your own, and `data` is a (train, test) pair of data sets.
    """

    result: RaceResult

    def __init__(self, model: nn.Module | str = "MLP", data: Any = None, **settings: Any) -> None:
        self._models = models = Models(model)
        if data is not None:
            _check(data)
        self._data: Source = FASHION if data is None else models.yours("data", data)
        shares, decays = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], [0.9, 0.99, 1.0]
        widgets = {
            "model": controls.menu("model", models.name, list(models.models), "The network"),
            "epochs": controls.count("epochs", 1, 1, 3, "Passes over the training data"),
            "seeds": controls.count("seeds", 3, 1, 3, "Runs of each policy, from other weights"),
            "share": controls.ladder("share", 0.05, shares, "The share kept, and TinyProp's S_min"),
            "decay": controls.ladder("decay", 1.0, decays, "Multiplies TinyProp's Y_max each step"),
            "outlier": controls.tick(
                "one batch of one", False, "Cut a batch to its hardest sample"
            ),
            **{
                pick: controls.tick(pick, pick in ("top", "sampled"), f"Race {about}")
                for pick, about in zip(PICKS, RIVALS, strict=True)
            },
            "tinyprop": controls.tick("TinyProp", True, "Race a share that follows the error"),
            "dense_head": controls.tick("dense head", True, controls.DENSE_HEAD),
        }
        super().__init__(widgets, RaceView, **settings)

    def _entrants(self, values: SimpleNamespace) -> dict[str, Entrant]:
        policies: dict[str, Policy | None] = {"dense": None}
        for pick in PICKS:
            if getattr(values, pick):
                policies[f"{pick} {values.share:.0%}"] = Fixed(values.share, pick=pick)
        if values.tinyprop:
            decay = f", decay {values.decay}" if values.decay < 1 else ""
            label = f"TinyProp {values.share:.0%}–{S_MAX:.0%}{decay}"
            policies[label] = TinyProp(values.share, S_MAX, ZETA, decay=values.decay)
        return {
            label: Entrant(
                values.model, policy, values.dense_head or not policy, values.outlier, values.epochs
            )
            for label, policy in policies.items()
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
