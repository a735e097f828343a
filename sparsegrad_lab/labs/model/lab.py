"""The controls of `ModelLab`."""

import textwrap

import ipywidgets as widgets
from torch import nn
from torch.utils.data import DataLoader, Dataset

import sparsegrad_lab as sg
from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.limits import BUTTON
from sparsegrad_lab.labs._shared.recipe import OPTIMIZERS, Batch, Data, built_in
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.style import verbatim
from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, Workload, fashion
from sparsegrad_lab.labs.model.experiment import SurveyResult, batch_sizes
from sparsegrad_lab.labs.model.techniques import TECHNIQUES
from sparsegrad_lab.labs.model.view import SurveyView
from sparsegrad_lab.sparse.policies import PICKS

MODELS = {
    "transformer": call(built_in, sg.models.transformer),
    "RNN": call(built_in, sg.models.rnn),
    **CLASSIFIERS,
}


class ModelLab(RunningLab[SurveyResult]):
    """Measures the plain step and every technique that applies, and gives the chosen one's code.

    `model` is the name of a built-in model, or your own. Give a `batch`, or `data`: a loader, or a
    data set from which `batch_size` samples are drawn. A larger batch than that repeats its
    samples. `budget` is in percent of the plain peak.
    """

    def __init__(
        self,
        model: nn.Module | str | None = None,
        batch: Batch = None,
        loss_fn: LossFn | None = None,
        *,
        data: Data = None,
        **settings: object,
    ) -> None:
        if batch is not None and data is not None:
            raise ValueError("pass batch or data, not both")
        if isinstance(batch, Dataset | DataLoader):
            batch, data = None, batch
        asked = checks.integer("batch_size", settings.get("batch_size", 32), 1)
        images = fashion(max(asked, 128))
        self._workload = work = Workload(
            model, batch, loss_fn, images, built_in=MODELS, limits=BUTTON, data=data, samples=asked
        )
        whole = "batch_size" not in settings and work.own_batch
        sizes = batch_sizes(work.models[work.name].run(), work.batch.run())
        settings["batch_size"] = start = work.samples if whole else min(asked, sizes[-1])
        self._code = widgets.HTML()
        shares, optimizers = [0.02, 0.05, 0.1, 0.2, 0.5], ["none", *OPTIMIZERS]
        about_batch = f"{controls.BATCH}. Beyond those given, they repeat"
        about_optimizer = "Its state and its update count too"
        about_budget = "For fit_budget, in percent of the plain peak"
        about_technique = "Whose code stands under the picture"
        panel = {
            "model": controls.menu("model", work.name, work.models, "The network"),
            "batch_size": controls.ladder("batch", start, sorted({start, *sizes}), about_batch),
            "optimizer": controls.menu("optimizer", "Adam", optimizers, about_optimizer),
            "budget": controls.count("budget, %", 60, 10, 90, about_budget, 10),
            "share": controls.ladder("share kept", 0.1, shares, "Of gradients, and of blocks"),
            "pick": controls.menu("pick", "top", PICKS, controls.PICK),
            "technique": controls.menu("code for", "checkpoint", TECHNIQUES, about_technique),
        }
        super().__init__(panel, SurveyView, settings)
        self.widget.children = (*self.widget.children, self._code)

    def _run(self, settings: Settings) -> SurveyResult:
        return SurveyResult(self._workload, settings, self._found)

    def _noted(self, code: str) -> str:
        """Returns the code, with the chosen row's note above it as a comment."""
        note = self.result.rows[self.result.chosen].note
        return f"{textwrap.fill(note, 96, initial_indent='# ', subsequent_indent='# ')}\n{code}"

    def _draw(self, result: SurveyResult, draft: bool = False) -> None:
        """Also shows the lines that make the changed model, or the step if that is what changes."""
        super()._draw(result, draft)
        lines = script(result.recipe.step if result.recipe.how else result.recipe.changed)
        # A reversed column starts scrolled to its end, where the technique and its call are.
        style = "display: flex; flex-direction: column-reverse; max-height: 26em; overflow: auto"
        self._code.value = verbatim(self._noted(lines), f"{style}; line-height: 1.35")

    def code(self) -> str:
        return self._noted(super().code())
