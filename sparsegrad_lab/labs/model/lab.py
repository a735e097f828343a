"""The controls of `ModelLab`."""

import textwrap
from types import SimpleNamespace
from typing import Any

import ipywidgets as widgets
from torch import nn
from torch.utils.data import DataLoader, Dataset

import sparsegrad_lab as sg
from sparsegrad_lab._internal import checks
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.limits import BUTTON
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, built_in
from sparsegrad_lab.labs._shared.running import Report, RunningLab
from sparsegrad_lab.labs._shared.style import verbatim
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, Workload, fashion
from sparsegrad_lab.labs.model.experiment import Survey, SurveyResult, batch_sizes
from sparsegrad_lab.labs.model.techniques import TECHNIQUES, Recipe
from sparsegrad_lab.labs.model.view import SurveyView
from sparsegrad_lab.sparse.policies import PICKS
from sparsegrad_lab.training import LossFn

MODELS = {
    "transformer": call(built_in, sg.models.transformer),
    "RNN": call(built_in, sg.models.rnn),
    **CLASSIFIERS,
}


class ModelLab(RunningLab):
    """Measures the plain step and every technique that applies, and gives the chosen one's code.

    `model` is the name of a built-in model, or your own. Give a `batch`, or `data`: a loader, or a
    data set from which `batch_size` samples are drawn. A larger batch than that repeats its
    samples. `budget` is in percent of the plain peak.
    """

    result: SurveyResult

    def __init__(
        self,
        model: nn.Module | str | None = None,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        *,
        data: Any = None,
        **settings: Any,
    ) -> None:
        if batch is not None and data is not None:
            raise ValueError("pass batch or data, not both")
        if isinstance(batch, Dataset | DataLoader):
            batch, data = None, batch
        asked = checks.integer("batch_size", settings.get("batch_size", 32), 1)
        self._workload = work = Workload(
            model,
            batch,
            loss_fn,
            fashion(max(asked, 128)),
            built_in=MODELS,
            limits=BUTTON,
            data=data,
            samples=asked,
        )
        whole = "batch_size" not in settings and work.own_batch
        sizes = batch_sizes(*(source.run() for source in work[work.name][:2]))
        settings["batch_size"] = start = work.samples if whole else min(asked, sizes[-1])
        sizes = sorted({start, *sizes})
        self._code = widgets.HTML()
        shares = [0.02, 0.05, 0.1, 0.2, 0.5]
        percent = "For fit_budget, in percent of the plain peak"
        panel = {
            "model": controls.menu("model", work.name, list(work.models), "The network"),
            "batch_size": controls.ladder(
                "batch", start, sizes, f"{controls.BATCH}. Beyond those given, they repeat"
            ),
            "optimizer": controls.menu(
                "optimizer", "Adam", ["none", *OPTIMIZERS], "Its state and its update count too"
            ),
            "budget": controls.count("budget, %", 60, 10, 90, percent, 10),
            "share": controls.ladder("share kept", 0.1, shares, "Of gradients, and of blocks"),
            "pick": controls.menu("pick", "top", PICKS, controls.PICK),
            "technique": controls.menu(
                "code for", "checkpoint", list(TECHNIQUES), "Whose code stands under the picture"
            ),
        }
        super().__init__(panel, SurveyView, **settings)
        self.widget.children = (*self.widget.children, self._code)

    def _survey(self, values: SimpleNamespace) -> Survey:
        options = {name: getattr(values, name) for name in ("optimizer", "share", "pick", "budget")}
        return Survey(self._workload, values.model, values.batch_size, **options)

    @property
    def _chosen(self) -> Recipe:
        """The plain step stands in for a technique that does not apply."""
        rows: Any = self.result.rows
        return rows[self.result.chosen].recipe or rows["plain"].recipe

    def _job(self, values: SimpleNamespace) -> Call[str]:
        return self._survey(values).figures(self._chosen)

    def _run(self, values: SimpleNamespace) -> SurveyResult:
        return self._survey(values).standing(self._found, values.technique)

    def _work(self, values: SimpleNamespace, report: Report) -> None:
        self._survey(values).measure(self._found, report)

    def _noted(self, code: str) -> str:
        note = self.result.rows[self.result.chosen].note
        return f"{textwrap.fill(note, 96, initial_indent='# ', subsequent_indent='# ')}\n{code}"

    def _draw(self, result: SurveyResult, draft: bool = False) -> None:
        super()._draw(result, draft)
        # A reversed column starts scrolled to its end, where the technique and its call are.
        style = "display: flex; flex-direction: column-reverse; max-height: 26em; overflow: auto"
        self._code.value = verbatim(self._noted(self._chosen.code), f"{style}; line-height: 1.35")

    def code(self) -> str:
        return self._noted(super().code())
