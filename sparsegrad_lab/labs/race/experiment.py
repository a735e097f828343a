"""Several ways to train, over several seeds. A seed gives them the same weights and batches."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch.utils.data import DataLoader

from sparsegrad_lab.labs._shared.calls import Cache, Call, Each, Yours, call
from sparsegrad_lab.labs._shared.results import Progress, Settings, SlowResult, Table
from sparsegrad_lab.labs._shared.workload import TrainingWorkload, for_each_seed
from sparsegrad_lab.labs.race.recipe import READINGS, Run, Way, train_once
from sparsegrad_lab.sparse.policies import PICKS, Fixed, TinyProp

RIVALS = "dense", "frozen body", "bfloat16"  # the labels of the runs that are not sparse


def entrants(settings: Settings, own: Mapping[str, object]) -> dict[str, Call[Way]]:
    """Returns the ways to train by label: dense, then the ticked ones, and then the user's own."""
    policies: dict[str, object] = {}
    for pick in PICKS:
        if getattr(settings, pick):
            policies[f"{pick} {100 * settings.share:.3g}%"] = Fixed(settings.share, pick=pick)
    if settings.tinyprop:
        label = f"TinyProp {100 * settings.share:.3g}%–{100 * settings.S_max:.3g}%"
        label += f", zeta {settings.zeta}" * (settings.zeta != 0.9)
        label += f", decay {settings.decay}" * (settings.decay < 1)
        rule = TinyProp(settings.share, settings.S_max, settings.zeta, decay=settings.decay)
        policies[label] = rule
    ways = {"dense": call(Way)}
    if settings.frozen:
        ways["frozen body"] = call(Way, trained=settings.trained)
    if settings.bfloat16:
        ways["bfloat16"] = call(Way, bfloat16=True)
    return ways | {
        name: call(Way, p, settings.dense_head) for name, p in (policies | {**own}).items()
    }


class RaceResult(SlowResult):
    """The `runs` of each entrant, one for each seed, as far as they have got.

    `own` has the labels of the user's policies.
    """

    def __init__(
        self, work: TrainingWorkload, settings: Settings, own: Mapping[str, object], found: Cache
    ) -> None:
        self.settings, self.own, self.seeds = settings, [*own], settings.seeds
        self.length = (
            f"{settings.seconds} seconds each" if settings.seconds else f"epochs {settings.epochs}"
        )
        has_loader = isinstance(work.data, Yours) and isinstance(work.data.value[0], DataLoader)
        self.update = f"{settings.optimizer}, lr {settings.lr:g}"
        self.update += "" if has_loader else f", batch {settings.batch_size}"
        self.entrants = ways = entrants(settings, own)
        model, number = for_each_seed(work.models[settings.model], settings.seeds)
        job = call(train_once, model, work.data, number=number, way=Each("way", (*ways.values(),)))
        same = {
            name: getattr(settings, name)
            for name in ("outlier", "seconds", "batch_size", "lr", "optimizer")
        }
        self.job = job.having(
            epochs=1 if settings.seconds else settings.epochs, **same, **work.keywords
        )
        self.runs = {label: found.of(self.job.having(way=way)) for label, way in ways.items()}
        self.calls = [self.job]
        self.measured = next(
            (runs[0].tests[0].measure for runs in self.runs.values() if runs), "test accuracy"
        )
        self.complaint = next((run.tests[-1].complaint for run in self.finished("dense")), "")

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
        return float(ours / dense) if dense else 1.0

    def steps(self, label: str) -> float:
        return float(np.mean([run.steps[-1] for run in self.finished(label)]))

    def drawn(self, label: str) -> list[Run]:
        """Returns the finished runs, or else the first as far as it has got."""
        return self.finished(label) or self.runs[label][:1]

    def table(self) -> Table:
        readings = self.measured, "backward FLOPs", "seconds", "steps", "test loss"
        yield "policy", "seed", "share of training", *readings
        for label, runs in self.runs.items():
            for seed, run in enumerate(runs):
                losses = [test.loss for test in run.tests]
                columns = run.accuracy, run.flops, run.seconds, run.steps, losses
                for i, reading in enumerate(zip(*columns, strict=True)):
                    yield label, seed, i / READINGS, *reading

    def __str__(self) -> str:
        done = sum(len(self.finished(label)) for label in self.runs)
        lines = [
            f"{self.settings.model}, {self.length}, lr {self.settings.lr:g}: {'; '.join(self.runs)}"
        ]
        lines.append(f"{done} of {self.seeds * len(self.runs)} runs done")
        for label in filter(self.finished, self.runs if self.finished("dense") else ()):
            loss, seconds = np.mean(
                [(r.tests[-1].loss, r.seconds[-1]) for r in self.finished(label)], 0
            )
            lines.append(
                f"{label}: {self.measured} {self.accuracy(label):.1%}, loss {loss:.3g}, "
                f"{self.work(label):.1%} of the work, "
                f"{self.steps(label):,.0f} steps in {seconds:.2f} seconds"
            )
        return "\n  ".join(filter(None, [*lines, self.complaint]))
