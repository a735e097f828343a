"""The controls of `ScheduleLab`."""

from functools import cached_property

from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import LossFn, tensors
from sparsegrad_lab.checkpointing.budget.chains import MOST_STAGES
from sparsegrad_lab.checkpointing.budget.executor import is_chain
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.recipe import Batch
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.pebbles.lab import PebbleLab
from sparsegrad_lab.labs.schedules import experiment, recipe
from sparsegrad_lab.labs.schedules.experiment import PERCENT_STEP, STRATEGIES, ScheduleResult
from sparsegrad_lab.labs.schedules.view import ScheduleView

UNEVEN = (64, 256, 256, 32, 32, 32, 192, 32, 32, 64, 64, 16, 128, 32, 32, 32, 16)
CHAINS = {"equal": call(recipe.chain, (64,) * 17), "uneven": call(recipe.chain, UNEVEN)}
NOISE = call(recipe.noise, 1024, 64).named("batch").kept()


class ScheduleLab(Lab[ScheduleResult]):
    """Plans a built-in chain or your `nn.Sequential`. `budget` is in percent of the plain peak."""

    def __init__(
        self,
        model: nn.Sequential | None = None,
        batch: Batch = None,
        loss_fn: LossFn | None = None,
        **settings: object,
    ) -> None:
        if model is not None:
            checks.module("model", model, nn.Sequential)
            if not is_chain(model) or not 0 < len(model) <= MOST_STAGES:
                raise ValueError(
                    f"model must run 1 to {MOST_STAGES} modules in order, with no forward of its "
                    f"own, got a {type(model).__name__} of {len(model)}; group them into blocks"
                )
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
        work, percent = self._workload, "The memory allowed, in percent of the plain step's peak"
        panel = {
            "chain": controls.menu("chain", work.name, work.models, "The model to plan for"),
            "budget": controls.count("budget, %", 40, 0, 100, percent, PERCENT_STEP),
            "strategy": controls.menu("draw", STRATEGIES[0], STRATEGIES, "The schedule to draw"),
        }
        super().__init__(panel, ScheduleView, settings)

    @cached_property
    def game(self) -> PebbleLab:
        """Returns the pebble game, in which you make a schedule's moves yourself."""
        return PebbleLab()

    def _carry(self, moved: str) -> None:
        budgets = experiment.frontiers(self._workload, self._values.chain).budgets
        self.controls["budget"].min = min(budgets)

    def _run(self, settings: Settings) -> ScheduleResult:
        return ScheduleResult(self._workload, settings)
