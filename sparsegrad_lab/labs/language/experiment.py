"""Each remedy on the same step, and `fit_budget` beside them."""

from torch import nn

from sparsegrad_lab.checkpointing.budget.example_step import example_step
from sparsegrad_lab.checkpointing.budget.fit import Search
from sparsegrad_lab.checkpointing.budget.fitted import fitted
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs.language import recipe

PERCENTS = range(5, 101, 5)
PARTS = "logits", "activations", "gradients"
FITTED = "fit_budget"
REMEDIES: dict[str, dict[str, int]] = {  # the keywords for `recipe.by_hand`
    "plain": {},
    "checkpoints": {"checkpoints": True},
    "tiled loss": {"tiles": True},
    "both": {"checkpoints": True, "tiles": True},
    "4 micro-batches": {"micro_batches": 4},
    "4 blocks frozen": {"frozen": 4},
}


def _search(vocabulary: int) -> Search:
    """Returns `fit_budget`'s search for plans, which remembers what it has measured."""
    model, ids = recipe.decoder_and_text(vocabulary)
    with example_step(model, {"ids": ids, "labels": ids}, None) as step:
        return Search(step)


class LanguageResult(Result):
    """The cost of one training step under each remedy. `chosen` names the one to follow."""

    def __init__(self, settings: Settings) -> None:
        self.vocabulary, self.percent = settings.vocabulary, settings.budget
        self.chosen = settings.step
        by_hand = call(recipe.by_hand, self.vocabulary).kept()
        steps = {name: by_hand.having(**keywords) for name, keywords in REMEDIES.items()}
        self.costs = {name: step.run() for name, step in steps.items()}
        self.budget_bytes = self.budget_at(self.percent)
        steps[FITTED] = call(recipe.within, self.vocabulary, budget_bytes=self.budget_bytes).kept()
        self.costs[FITTED] = steps[FITTED].run(planner=self._fit_budget)
        self.calls = [steps[self.chosen]]

    def _fit_budget(self, model: nn.Module, example: object, budget: int) -> nn.Module:
        """Returns what `fit_budget` would, but reuses the measurements of earlier budgets."""
        return fitted(model, call(_search, self.vocabulary).kept().run().plan(budget))

    def budget_at(self, percent: int) -> int:
        return self.costs["plain"].peak_bytes * percent // 100

    def work(self, name: str) -> float:
        """Returns a remedy's FLOPs, as a multiple of the plain step's."""
        return self.costs[name].flops / self.costs["plain"].flops

    def table(self) -> Table:
        yield "step", "peak_bytes", *(f"{part}_bytes" for part in PARTS), "flops"
        for name, cost in self.costs.items():
            yield name, cost.peak_bytes, *(cost.parts.get(part, 0) for part in PARTS), cost.flops

    def __str__(self) -> str:
        rows = (f"  {name:17}{cost}" for name, cost in self.costs.items())
        return "\n".join([f"vocabulary {self.vocabulary}, budget {self.percent}%", *rows])
