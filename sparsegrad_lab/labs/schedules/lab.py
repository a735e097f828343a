"""The controls of `ScheduleLab`."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import nn

from sparsegrad_lab.batches import LossFn, tensors
from sparsegrad_lab.checkpointing.budget.chains import check_chain
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.pebbles.lab import PebbleLab
from sparsegrad_lab.labs.schedules import experiment, recipe
from sparsegrad_lab.labs.schedules.experiment import (
    CHAINS,
    NOISE,
    PERCENT_STEP,
    STRATEGIES,
    ScheduleResult,
)
from sparsegrad_lab.labs.schedules.view import ScheduleView


class ScheduleLab(Lab):
    """Schedules for a built-in chain or your `nn.Sequential`. `budget` is in percent of plain."""

    result: ScheduleResult

    def __init__(
        self,
        model: nn.Sequential | None = None,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        **settings: Any,
    ) -> None:
        if model is not None:
            check_chain("model", model)
            self._workload = Workload(model, batch, loss_fn, fashion(256))
            if (found := len(tensors(self._workload.batch.run()[0]))) != 1:
                raise ValueError(
                    f"batch must give a chain one input tensor, got {found}; ModelLab takes more"
                )
        elif batch is None and loss_fn is None:
            self._workload = Workload(None, None, recipe.mean, NOISE, built_in=CHAINS)
        else:
            raise ValueError(
                "batch and loss_fn need a model= to run on; the built-in chains make their own"
            )
        work, percent = self._workload, "Memory to spend, in percent of the plain step's peak"
        widgets = {
            "chain": controls.menu("chain", work.name, list(work.models), "The stages to reverse"),
            "budget": controls.count("budget, %", 40, 0, 100, percent, PERCENT_STEP),
            "strategy": controls.menu("draw", STRATEGIES[0], STRATEGIES, "Whose schedule to show"),
        }
        super().__init__(widgets, ScheduleView, **settings)

    @cached_property
    def game(self) -> PebbleLab:
        """The pebble game: make a schedule's moves yourself."""
        return PebbleLab()

    def _carry(self, moved: str) -> None:
        percents = experiment.frontiers(self._workload, self._values.chain).percents
        self.controls["budget"].min = percents[0]

    def _run(self, values: SimpleNamespace) -> ScheduleResult:
        return experiment.run(self._workload, values.chain, values.strategy, values.budget)

    def code(self) -> str:
        return script(
            experiment.optimal(self._workload, self._values.chain, self.result.budget_bytes)
        )
