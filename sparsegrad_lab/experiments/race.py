"""Training one model under several policies, with the backward work and the seconds counted.

The recipe is `fit`'s: batches of 32, and Adam with cosine decay. Each seed gives every policy
the same initial weights and the same order of batches.
"""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.sparse.convert import sparsify
from sparsegrad_lab.sparse.observers import record, tally
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import Fixed, Policy
from sparsegrad_lab.training import evaluate

BATCH_SIZE, LEARNING_RATE, READINGS = 32, 3e-3, 10
OUTLIER_AT = 0.3  # of the way through the run


@dataclass(frozen=True)
class Entrant:
    """Everything that decides one run."""

    model: str
    policy: Policy | None
    dense_head: bool
    outlier: bool  # one batch has a single sample, which a mean loss weighs 32 times as much
    epochs: int
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Run:
    """One entry per reading, the first before any training."""

    accuracy: np.ndarray
    flops: np.ndarray  # of the backward products that were kept, so far
    seconds: np.ndarray  # of whole steps so far
    kept: dict[str, np.ndarray]  # each sparse layer's share since the reading before
    updated: np.ndarray  # for each unit of the first layer, the share of steps that reached it


@dataclass(frozen=True, eq=False)
class RaceResult:
    entrants: dict[str, Entrant]  # by label, dense first
    seeds: int
    runs: dict[str, list[Run]]  # as far as they have got

    def finished(self, label: str) -> list[Run]:
        return [run for run in self.runs[label] if len(run.accuracy) > READINGS]

    def accuracy(self, label: str) -> float:
        """The final test accuracy, averaged over seeds."""
        return float(np.mean([run.accuracy[-1] for run in self.finished(label)]))

    def work(self, label: str) -> float:
        """Backward FLOPs, head included, as a share of dense."""
        ours, dense = (np.mean([r.flops[-1] for r in self.finished(k)]) for k in (label, "dense"))
        return float(ours / dense)

    def __str__(self) -> str:
        # No accuracies: training differs a little between processors. They are in the picture.
        first = self.entrants["dense"]
        done = sum(len(self.finished(label)) for label in self.runs)
        return (
            f"{first.model}, epochs {first.epochs}: {'; '.join(self.entrants)}\n"
            f"  {done} of {self.seeds * len(self.entrants)} runs done"
        )


class Race:
    def __init__(self, make: Callable[[str], nn.Module], train: Any, test: Any) -> None:
        self.make, self.train, self.test = make, train, test
        self._runs: dict[Entrant, Run] = {}

    def standings(self, entrants: dict[str, Entrant], seeds: int) -> RaceResult:
        keys = {k: [replace(e, seed=seed) for seed in range(seeds)] for k, e in entrants.items()}
        runs = {k: [self._runs[e] for e in keys[k] if e in self._runs] for k in entrants}
        return RaceResult(entrants, seeds, runs)

    def go(self, entrants: dict[str, Entrant], seeds: int) -> Iterator[tuple[float, RaceResult]]:
        """Yields the share done and the standings. Runs finished earlier are not repeated."""
        queue = [replace(e, seed=seed) for seed in range(seeds) for e in entrants.values()]
        for index, entrant in enumerate(queue):
            if entrant in self._runs and len(self._runs[entrant].accuracy) > READINGS:
                continue
            for run in self.training(entrant):
                self._runs[entrant] = run
                done = index + (len(run.accuracy) - 1) / READINGS
                yield done / len(queue), self.standings(entrants, seeds)

    def training(self, entrant: Entrant) -> Iterator[Run]:
        with private_rng(entrant.seed):
            model = self.make(entrant.model).train()
            orders = [torch.randperm(len(self.train)) for _ in range(entrant.epochs)]
        batches = [batch.tolist() for order in orders for batch in order.split(BATCH_SIZE)]
        if entrant.outlier:
            del batches[int(OUTLIER_AT * len(batches))][1:]
        example = self._batch(batches[0])[0]
        costs = layer_costs(model, example)
        if entrant.policy:
            sparsify(model, entrant.policy, dense_head=entrant.dense_head, example=example)
            with private_rng():  # a throwaway pass, so that no compiling is on the clock
                copy.deepcopy(model)(example).square().sum().backward()
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        first = max(model.get_submodule(next(iter(costs))).parameters(), key=torch.Tensor.dim)

        readings, shares = [(evaluate(model, self.test).accuracy, 0.0, 0.0)], []
        updates, steps, flops, seconds = torch.zeros(len(first)), 0, 0.0, 0.0
        for reading in range(1, READINGS + 1):
            stretch = batches[steps : len(batches) * reading // READINGS]
            with tally(model) as tallies, private_rng(1000 * entrant.seed + reading):
                for inputs, targets in map(self._batch, stretch):
                    start = time.perf_counter()
                    optimizer.zero_grad()
                    F.cross_entropy(model(inputs), targets).backward()
                    optimizer.step()
                    schedule.step()
                    seconds += time.perf_counter() - start
                    if first.grad is not None:
                        updates += first.grad.flatten(1).abs().amax(1).cpu() > 0
            steps += len(stretch)
            kept = {name: sums.K / sums.N if sums.N else 0.0 for name, sums in tallies.items()}
            flops += sum(map(len, stretch)) * sum(c * kept.get(n, 1) for n, c in costs.items())
            readings.append((evaluate(model, self.test).accuracy, flops, seconds))
            shares.append(kept)
            by_layer = {name: np.array([share[name] for share in shares]) for name in kept}
            accuracy, work, clock = np.transpose(readings)
            yield Run(accuracy, work, clock, by_layer, updates.numpy() / max(steps, 1))

    def _batch(self, indices: list[int]) -> Any:
        if isinstance(self.train, torch.utils.data.TensorDataset):
            return self.train[indices]
        return default_collate([self.train[index] for index in indices])


@private_rng()
def layer_costs(model: nn.Module, example: torch.Tensor) -> dict[str, float]:
    """Each layer's dense backward FLOPs for one sample, from the input to the output."""
    probe: Any = sparsify(copy.deepcopy(model), Fixed(1.0), dense_head=False, example=example)
    with record(probe) as records, force_path("masked"):
        probe(example).sum().backward()
    layers = {name: probe.get_submodule(name) for name, uses in records.items() if uses}
    costs: dict[str, float] = {}
    for name in sorted(layers, key=lambda name: -layers[name].depth):
        entries = sum(use.mask.numel() for use in records[name]) / len(example)
        products = 2 if costs else 1  # nobody wants the first layer's input gradient
        costs[name] = 2 * products * entries * layers[name].weight[0].numel()
    return costs
