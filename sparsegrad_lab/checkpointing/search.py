"""Planning for any module: which cut to use, and whether to tile the head and to keep a cache."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sparsegrad_lab.batches import arguments
from sparsegrad_lab.checkpointing.assumptions import Assumptions, by_name, in_training
from sparsegrad_lab.checkpointing.blocks import cuts, natural
from sparsegrad_lab.checkpointing.choices import Chooser
from sparsegrad_lab.checkpointing.floor import BudgetTooSmall, explain
from sparsegrad_lab.checkpointing.plans import STORE, BlockPlan
from sparsegrad_lab.checkpointing.recording import Recording
from sparsegrad_lab.checkpointing.rehearsal import Rehearsal
from sparsegrad_lab.checkpointing.trial import Trial

ROUGHLY = 1.15  # a cut's estimate may be this much above its real peak


class Search:
    """It remembers its trials, so a second budget takes less time than the first."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal, self.recording = rehearsal, Recording(rehearsal)
        # From the plainest to the leanest, each with the least budget at which it is worth a try.
        self.choosers: dict[Chooser, float] = {}
        recordings = [self.recording, *self._without_a_cache()]
        for recording in recordings:
            peaks = {cut: cut.estimate() for cut in cuts(recording)}
            lowest = min(peaks, key=peaks.__getitem__)
            for cut in dict.fromkeys([natural([*peaks]), lowest]):
                is_last = recording is recordings[-1] and peaks[cut] <= ROUGHLY * peaks[lowest]
                least = 0 if is_last else peaks[cut] / ROUGHLY
                self.choosers[Chooser(rehearsal, cut, rehearsal.head)] = least
        self.untiled = Chooser(rehearsal, next(iter(self.choosers)).cut, None)

    def _without_a_cache(self) -> Iterator[Recording]:
        """A KV cache in the output lasts through backward, and training has no use for it."""
        rehearsal, first = self.rehearsal, self.recording
        inputs = by_name(rehearsal.model.forward, *arguments(rehearsal.example))
        if first.has_a_cache and inputs.get("use_cache") is None:
            try:
                second = Recording(rehearsal, use_cache=False)
            except TypeError:
                return
            if not second.has_a_cache and math.isclose(first.loss, second.loss, rel_tol=1e-6):
                yield second

    def _trials(self, budget: int) -> Iterator[Trial]:
        if self.rehearsal.head and self.recording.untiled_peak(self.rehearsal.head) <= budget:
            yield self.untiled.all(STORE)
        choosers = [chooser for chooser, least in self.choosers.items() if least <= budget]
        for chooser in choosers:
            yield chooser.best(budget)
        yield from choosers[-1].cheap_throughout()

    def plan(self, budget: int) -> BlockPlan:
        model, example, misses = self.rehearsal.model, self.rehearsal.example, []
        for trial in self._trials(budget):
            if trial.peak <= budget:
                room = trial.room_for_the_loss(budget)
                assumed = Assumptions.of(model, example, room, in_training(model))
                return replace(trial.plan, predicted_peak_bytes=trial.peak, assumed=assumed)
            misses.append(trial)
        leanest = min(misses, key=lambda trial: trial.peak)
        raise BudgetTooSmall(budget, leanest.peak, explain(*leanest.floor()))
