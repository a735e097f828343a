"""Several policies over several seeds. A seed gives them the same weights and batches."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn

from sparsegrad_lab.labs._shared.calls import Cache, Each, Source, call
from sparsegrad_lab.labs._shared.recipe import Data
from sparsegrad_lab.labs._shared.results import Progress, Settings, SlowResult, Table
from sparsegrad_lab.labs._shared.workload import for_each_seed
from sparsegrad_lab.labs.race.recipe import READINGS, Run, train_once
from sparsegrad_lab.sparse.policies import PICKS, Fixed, TinyProp

ZETA = 0.9


class Entrant(NamedTuple):
    """Everything that decides a run, but for its seed."""

    model: str
    policy: object  # None for dense, and a `Source` if a script cannot write it out
    dense_head: bool
    outlier: bool
    epochs: int
    seconds: int  # in place of the epochs, unless it is 0
    is_yours: bool

    @property
    def length(self) -> str:
        return f"{self.seconds} seconds each" if self.seconds else f"epochs {self.epochs}"


def entrants(settings: Settings, own: Mapping[str, object]) -> dict[str, Entrant]:
    """Returns the entrants by label: dense, then the ticked policies, and then the user's own."""
    policies: dict[str, object] = {"dense": None}
    for pick in PICKS:
        if getattr(settings, pick):
            policies[f"{pick} {settings.share:.0%}"] = Fixed(settings.share, pick=pick)
    if settings.tinyprop:
        decay = f", decay {settings.decay}" if settings.decay < 1 else ""
        label = f"TinyProp {settings.share:.0%}–{settings.S_max:.0%}{decay}"
        policies[label] = TinyProp(settings.share, settings.S_max, ZETA, decay=settings.decay)
    course = settings.outlier, 1 if settings.seconds else settings.epochs, settings.seconds
    return {
        name: Entrant(
            settings.model, policy, settings.dense_head or not policy, *course, name in own
        )
        for name, policy in {**policies, **own}.items()
    }


class RaceResult(SlowResult):
    """The `runs` of each entrant, one for each seed, as far as they have got."""

    def __init__(
        self,
        model: Source[nn.Module],
        data: Source[Data],
        entrants: dict[str, Entrant],
        seeds: int,
        found: Cache,
    ) -> None:
        self.entrants, self.seeds, dense = entrants, seeds, entrants["dense"]
        model, number = for_each_seed(model, seeds)
        ways = {
            label: each.policy and call(dict, policy=each.policy, dense_head=each.dense_head)
            for label, each in entrants.items()
        }
        job = call(train_once, model, data, number=number, sparse=Each("sparse", (*ways.values(),)))
        job = job.having(epochs=dense.epochs, outlier=dense.outlier)
        self.job = job = job.having(seconds=dense.seconds) if dense.seconds else job
        self.runs = {label: found.of(job.having(sparse=way)) for label, way in ways.items()}
        self.calls = [job]

    def measure(self, found: Cache, progress: Progress) -> None:
        """Trains the runs that are not finished, and stores each of them at every reading."""
        turns = list(self.job.turns())

        def watch(index: int, run: Run) -> None:
            found.put(turns[index], run)
            progress((index + (len(run.accuracy) - 1) / READINGS) / len(turns))

        for index, turn in enumerate(turns):
            if not ((run := found.get(turn)) and run.is_finished):
                turn.run(watch=partial(watch, index))

    def finished(self, label: str) -> list[Run]:
        return [run for run in self.runs[label] if run.is_finished]

    def accuracy(self, label: str) -> float:
        """Returns the final test accuracy, averaged over seeds."""
        return float(np.mean([run.accuracy[-1] for run in self.finished(label)]))

    def work(self, label: str) -> float:
        """Returns the backward FLOPs, head included, as a share of dense."""
        ours, dense = (np.mean([r.flops[-1] for r in self.finished(k)]) for k in (label, "dense"))
        return float(ours / dense)

    def steps(self, label: str) -> float:
        return float(np.mean([run.steps[-1] for run in self.finished(label)]))

    def drawn(self, label: str) -> list[Run]:
        """Returns the finished runs, or else the first as far as it has got."""
        return self.finished(label) or self.runs[label][:1]

    def table(self) -> Table:
        readings = "test accuracy", "backward FLOPs", "seconds", "steps"
        yield "policy", "seed", "share of training", *readings
        for label, runs in self.runs.items():
            for seed, run in enumerate(runs):
                columns = run.accuracy, run.flops, run.seconds, run.steps
                for i, reading in enumerate(zip(*columns, strict=True)):
                    yield label, seed, i / READINGS, *reading

    def __str__(self) -> str:
        # It gives no accuracies, since training differs a little between processors.
        dense, done = self.entrants["dense"], sum(len(self.finished(label)) for label in self.runs)
        title = f"{dense.model}, {dense.length}: {'; '.join(self.entrants)}"
        return f"{title}\n  {done} of {self.seeds * len(self.entrants)} runs done"
