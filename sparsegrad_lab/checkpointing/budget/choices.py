"""Choosing what each block does, for the least work within a budget.

Backward passes the blocks in the reverse of their order in forward. So while a block runs, in
either direction, memory holds what all the earlier blocks have kept, and the later ones count for
nothing. That makes it a knapsack problem with a limit at every block.

One measured step, with every block replayed, gives the memory at each block. The `Recording` tells
how much more each other choice would keep.
"""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sparsegrad_lab.checkpointing.budget import blocks, example_step, measuring, recording
from sparsegrad_lab.checkpointing.budget.measuring import AFTER, AT_THE_END, BACKWARD, FORWARD
from sparsegrad_lab.checkpointing.budget.plans import CHEAP, REPLAY, STORE, Block, Plan

MOST_STATES = 2000


class Option(NamedTuple):
    action: str
    kept: int  # It holds this from its forward to its backward, beyond what a replay holds.
    peak: int  # This is the most in use until the next block, less what earlier ones have kept.
    work: float


def cheapest(options: list[list[Option]], limit: int) -> list[Option]:
    """Returns an option for each block, with the least work within `limit`. One way must fit.

    We go through the blocks, and follow each way so far that no other beats on memory and work.
    """
    kept, work, trail = np.zeros(1), np.zeros(1), []
    for choices in options:
        more, peak, cost = np.array([choice[1:] for choice in choices]).T[..., None]
        fits = np.flatnonzero(kept + peak <= limit)
        count, kept, work = len(kept), (kept + more).ravel(), (work + cost).ravel()
        ways = fits[np.lexsort((work[fits], kept[fits]))]
        ways = ways[work[ways] < np.minimum.accumulate(np.append(np.inf, work[ways]))[:-1]]
        ways = ways[np.linspace(0, len(ways) - 1, min(len(ways), MOST_STATES)).round().astype(int)]
        kept, work = kept[ways], work[ways]
        trail.append(np.divmod(ways, count))
    way, chosen = len(kept) - 1, []
    for choices, (picks, earlier) in zip(options[::-1], trail[::-1], strict=True):
        chosen.append(choices[picks[way]])
        way = earlier[way]
    return chosen[::-1]


def uniform(step: example_step.ExampleStep, cut: blocks.Cut, action: str) -> Plan:
    """Returns the plan in which all the blocks of a cut do the same."""
    found = tuple(Block(call.name, call.number, call.part, action) for call in cut.blocks)
    # A block's siblings of the same class are listed too, since layer drop may have skipped them.
    kinds = {name: (name.rpartition(".")[0], type(m)) for name, m in step.model.named_modules()}
    wanted = {kinds[block.name] for block in found}
    calls = {name: cut.recording.calls[name] for name, kind in kinds.items() if kind in wanted}
    return Plan(blocks=found, calls=calls, head=step.head, keywords=cut.recording.keywords)


class Chooser:
    """Measures one cut of the model, and then finds its plans. `Measured` explains `limit`."""

    def __init__(self, step: example_step.ExampleStep, cut: blocks.Cut, limit: float) -> None:
        self.cut, self.measured = cut, measuring.Measured(step, uniform(step, cut, REPLAY), limit)
        self.options = [*map(self._options, cut.blocks, self.measured.plan.blocks)]

    def _options(self, call: recording.Call, block: Block) -> list[Option]:
        cut, measured, peaks = self.cut, self.measured, self.measured.peaks
        spans = (AFTER, block), *(AT_THE_END if call is cut.blocks[-1] else ())
        forward, after = peaks[FORWARD, block], max(peaks[span] for span in spans)
        # A forward pass that keeps its tensors rises no higher than its replay did.
        kept_all = measured.bases[FORWARD, block] + measured.rises[BACKWARD, block]

        def option(action: str, pieces: set[recording.Piece], work: float) -> Option:
            kept = cut.kept(call, pieces)
            own = min(forward + kept, max(forward, kept_all + measured.step.uncounted))
            return Option(action, kept, max(own, after + kept, peaks[BACKWARD, block]), work)

        (stored, replayed), store = cut.recording.cheap(call), option(STORE, call.saves, 0)
        cheap = option(CHEAP, stored, recording.FLOPS_PER_BYTE * recording.size_of(replayed))
        pays = cheap.kept < store.kept and not recording.overwritten(stored, call.end)
        # A replay is also checked. Reading a tensor for that is quicker than making it.
        check = recording.FLOPS_PER_BYTE * call.inner / 4
        return [store, *[cheap] * pays, option(REPLAY, set(), call.work + check)]

    def best(self, budget: int) -> measuring.Candidate:
        """Returns the cheapest plan within the budget, or else the leanest."""
        leanest, cache = self.measured.candidate(), self.measured.step.cache
        if (plan := leanest.plan).least > budget:
            return leanest
        # The KV cache stays if it can. A replay makes one block's part of it a second time.
        cache += cache // max(len(plan.blocks), 1)
        cache, keywords = (cache, {}) if plan.least + cache <= budget else (0, plan.keywords)
        chosen = cheapest(self.options, budget - cache)
        before = accumulate((option.kept for option in chosen), initial=0)
        peak = max([plan.least, *(o.peak + kept for o, kept in zip(chosen, before, strict=False))])
        found = (b._replace(action=o.action) for b, o in zip(plan.blocks, chosen, strict=True))
        plan = replace(plan, blocks=tuple(found), keywords=keywords, least=plan.least + cache)
        return leanest._replace(plan=replace(plan, predicted_peak_bytes=peak + cache))
