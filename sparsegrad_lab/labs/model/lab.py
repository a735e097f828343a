"""The controls of `ModelLab`."""

import textwrap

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
        shares, optimizers = [0.02, 0.05, 0.1, 0.2, 0.5], ["none", *OPTIMIZERS]
        about_batch = f"{controls.BATCH}. If you gave fewer, they are repeated"
        about_optimizer = "The optimizer. Its state counts as memory, and its update as time"
        about_budget = "The memory that fit_budget may use, in percent of the plain step's peak"
        about_share = (
            "The share of gradients that sparsify keeps, and of blocks in BlockSparseLinear"
        )
        about_technique = "The row whose training step is shown under the picture"
        panel = {
            "model": controls.menu("model", work.name, work.models, "The network"),
            "batch_size": controls.ladder("batch", start, sorted({start, *sizes}), about_batch),
            "optimizer": controls.menu("optimizer", "Adam", optimizers, about_optimizer),
            "budget": controls.count("budget, %", 60, 10, 90, about_budget, 10),
            "share": controls.ladder("share kept", 0.1, shares, about_share),
            "pick": controls.menu("pick", "top", PICKS, controls.PICK),
            "technique": controls.menu("code for", "checkpoint", TECHNIQUES, about_technique),
        }
        super().__init__(panel, SurveyView, settings)

    def _run(self, settings: Settings) -> SurveyResult:
        return SurveyResult(self._workload, settings, self._found)

    def training_step(self) -> str:
        """Returns the code under the picture: the chosen row as a short, complete training step."""
        return self.result.training_step()

    def code(self) -> str:
        note = self.result.rows[self.result.chosen].note
        comment = textwrap.fill(note, 96, initial_indent="# ", subsequent_indent="# ")
        return f"{comment}\n{super().code()}"
