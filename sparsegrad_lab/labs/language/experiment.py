"""Each remedy on the same step, and `fit_budget` beside them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegrad_lab.checkpointing.budget.fit import Search
from sparsegrad_lab.checkpointing.budget.fitted import fitted
from sparsegrad_lab.checkpointing.budget.rehearsal import rehearsing
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs.language import recipe
from sparsegrad_lab.labs.language.recipe import Cost

VOCABULARIES = 100, 1000, 4096, 8192
PERCENTS = range(5, 101, 5)
PARTS = "logits", "activations", "gradients"
FITTED = "fit_budget"
REMEDIES: dict[str, dict[str, Any]] = {
    "plain": {},
    "checkpoints": {"checkpoints": True},
    "tiled loss": {"tiles": True},
    "both": {"checkpoints": True, "tiles": True},
    "4 micro-batches": {"micro_batches": 4},
    "4 blocks frozen": {"frozen": 4},
}


@dataclass(frozen=True)
class LanguageResult:
    vocabulary: int
    percent: int
    chosen: str
    costs: dict[str, Cost]

    def budget_at(self, percent: int) -> int:
        return self.costs["plain"].peak_bytes * percent // 100

    @property
    def budget_bytes(self) -> int:
        return self.budget_at(self.percent)

    def work(self, name: str) -> float:
        return self.costs[name].flops / self.costs["plain"].flops

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "step", "peak_bytes", *(f"{part}_bytes" for part in PARTS), "flops"
        for name, cost in self.costs.items():
            yield name, cost.peak_bytes, *(cost.parts.get(part, 0) for part in PARTS), cost.flops

    def __str__(self) -> str:
        rows = (f"  {name:17}{cost}" for name, cost in self.costs.items())
        return "\n".join([f"vocabulary {self.vocabulary}, budget {self.percent}%", *rows])


def step(name: str, vocabulary: int, percent: int) -> Call[Cost]:
    if name != FITTED:
        return call(recipe.by_hand, vocabulary, **REMEDIES[name]).kept()
    plain = step("plain", vocabulary, percent).run().peak_bytes
    return call(recipe.within, vocabulary, budget_bytes=plain * percent // 100).kept()


def _search(vocabulary: int) -> Search:
    model, ids = recipe.decoder_and_text(vocabulary)
    with rehearsing(model, {"ids": ids, "labels": ids}, None) as rehearsal:
        return Search(rehearsal)


def run(vocabulary: int, percent: int, chosen: str) -> LanguageResult:
    def planner(model: Any, example: Any, budget: int) -> Any:
        """`fit_budget`, but with the trials of earlier budgets."""
        return fitted(model, call(_search, vocabulary).kept().run().plan(budget))

    costs = {name: step(name, vocabulary, percent).run() for name in REMEDIES}
    costs[FITTED] = step(FITTED, vocabulary, percent).run(planner=planner)
    return LanguageResult(vocabulary, percent, chosen, costs)
