"""Several policies over several seeds. A seed gives them the same weights and batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparsegrad_lab.labs._shared.calls import Cache, Call, Each, Source, call
from sparsegrad_lab.labs.race import recipe
from sparsegrad_lab.labs.race.recipe import READINGS, Run


@dataclass(frozen=True)
class Entrant:
    """Everything that decides a run, but for its seed."""

    model: str
    policy: Any  # None for dense, and a `Source` if a script cannot write it out
    dense_head: bool
    outlier: bool
    epochs: int
    seconds: int  # in place of the epochs, unless it is 0
    is_yours: bool

    @property
    def length(self) -> str:
        return f"{self.seconds} seconds each" if self.seconds else f"epochs {self.epochs}"


@dataclass(frozen=True, eq=False)
class RaceResult:
    entrants: dict[str, Entrant]  # by label, dense first
    seeds: int
    runs: dict[str, list[Run]]  # as far as they have got

    def finished(self, label: str) -> list[Run]:
        return [run for run in self.runs[label] if run.is_finished]

    def accuracy(self, label: str) -> float:
        """The final test accuracy, averaged over seeds."""
        return float(np.mean([run.accuracy[-1] for run in self.finished(label)]))

    def work(self, label: str) -> float:
        """Backward FLOPs, head included, as a share of dense."""
        ours, dense = (np.mean([r.flops[-1] for r in self.finished(k)]) for k in (label, "dense"))
        return float(ours / dense)

    def steps(self, label: str) -> float:
        return float(np.mean([run.steps[-1] for run in self.finished(label)]))

    def drawn(self, label: str) -> list[Run]:
        """The finished runs, or else the first as far as it has got."""
        return self.finished(label) or self.runs[label][:1]

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield (
            "policy",
            "seed",
            "share of training",
            "test accuracy",
            "backward FLOPs",
            "seconds",
            "steps",
        )
        for label, runs in self.runs.items():
            for seed, run in enumerate(runs):
                readings = zip(run.accuracy, run.flops, run.seconds, run.steps, strict=True)
                for i, reading in enumerate(readings):
                    yield label, seed, i / READINGS, *reading

    def __str__(self) -> str:
        # No accuracies: training differs a little between processors. They are in the picture.
        first = self.entrants["dense"]
        done = sum(len(self.finished(label)) for label in self.runs)
        return (
            f"{first.model}, {first.length}: {'; '.join(self.entrants)}\n"
            f"  {done} of {self.seeds * len(self.entrants)} runs done"
        )


class Race:
    def __init__(
        self, model: Source, data: Source, entrants: dict[str, Entrant], seeds: int
    ) -> None:
        self.entrants, self.seeds, dense = entrants, seeds, entrants["dense"]
        number = Each("number", tuple(range(seeds)))
        if isinstance(model, Call):  # a built-in one starts from other weights with each seed
            model = model.having(number=number).named("")
        ways: list[Any] = [
            entrant.policy and call(dict, policy=entrant.policy, dense_head=entrant.dense_head)
            for entrant in entrants.values()
        ]
        self.job = call(recipe.train_once, model, data, number=number).having(
            sparse=Each("sparse", tuple(ways)), epochs=dense.epochs, outlier=dense.outlier
        )
        if dense.seconds:
            self.job = self.job.having(seconds=dense.seconds)

    def standings(self, found: Cache) -> RaceResult:
        ways = dict(self.job.keywords)["sparse"].values
        runs = [found.of(self.job.having(sparse=way)) for way in ways]
        return RaceResult(self.entrants, self.seeds, dict(zip(self.entrants, runs, strict=True)))

    def go(self, found: Cache, report: Callable[[float], None]) -> None:
        """Runs that were finished earlier are not repeated."""
        turns = list(self.job.turns())

        def watch(index: int, run: Run) -> None:
            found.put(turns[index], run)
            report((index + (len(run.accuracy) - 1) / READINGS) / len(turns))

        for index, turn in enumerate(turns):
            if turn not in found or not found[turn].is_finished:
                turn.run(watch=partial(watch, index))
