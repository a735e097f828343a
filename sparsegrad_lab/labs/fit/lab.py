"""The controls of `FitLab`."""

import ipywidgets as widgets
from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.batches import LossFn, split
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Cache, Yours, call
from sparsegrad_lab.labs._shared.recipe import Batch, first, with_no_targets
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.running import RunningLab
from sparsegrad_lab.labs._shared.workload import count_samples
from sparsegrad_lab.labs.fit.experiment import OPTIONS, SIZES, TICKS, FitResult
from sparsegrad_lab.labs.fit.recipe import CONTEXT, on_meta
from sparsegrad_lab.labs.fit.view import FitView

RAMS = 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
ABOUT = {
    "precision": "Autocast multiplies with 2-byte numbers, and bfloat16 weights take 2 bytes too",
    "optimizer": "For each weight AdamW keeps two numbers, Adafactor almost none, and SGD none",
    "trained": "What is trained. LoRA trains only thin matrices that it adds to each block",
    "checkpoints": "Each block stores only its input, and is run again in backward",
    "tiles": "Compute the scores of only 128 tokens at a time",
    "in_backward": "Update each weight as soon as its gradient is complete",
}


class FitLab(RunningLab[FitResult]):
    """Estimates the memory of a training step, and finds the single change that saves most.

    The model is a decoder like GPT-2, and Run measures its smallest size for real. Or give your own
    `model` and `batch`, which Run then estimates. They may be on the meta device. `ram` is in GiB.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        batch: Batch = None,
        loss_fn: LossFn | None = None,
        **settings: object,
    ) -> None:
        self._yours: tuple[object, ...] = ()
        samples = 2
        if model is None and not (batch is None and loss_fn is None):
            raise ValueError("batch and loss_fn are for a model of your own, got model=None")
        if model is not None:
            checks.module("model", model)
            checks.optional_function("loss_fn", loss_fn)
            samples, cache = count_samples(*split(batch)), Cache()
            given: object = Yours("batch", first(batch), cache)
            pair = call(with_no_targets, given) if split(batch)[0] is batch else given
            loss = loss_fn and Yours("loss_fn", loss_fn, cache)
            self._yours = Yours("model", on_meta(model), cache), pair, loss
        most = max(32, 4 * samples)
        panel = {
            "size": controls.ladder("parameters", "125M", SIZES, "M is a million, and B a billion"),
            "batch_size": controls.count("batch", samples, 1, most, controls.BATCH),
            "length": controls.count("length", 256, 256, CONTEXT, "Tokens in each sample", 256),
            "ram": controls.ladder("your RAM, GiB", 8, RAMS, "Python itself needs some of it too"),
            **{
                k: controls.menu(k, options[0], options, ABOUT[k]) for k, options in OPTIONS.items()
            },
            **{k: controls.tick(label, False, ABOUT[k]) for k, label in TICKS.items()},
        }
        for name in ("size", "length", "trained", "tiles") if self._yours else ():
            del panel[name]
        super().__init__(panel, FitView, settings)
        if not self._yours:
            limit = widgets.Label("Run measures a real step of the 125M model.")
            self._bar.children = *self._bar.children, limit

    def _run(self, settings: Settings) -> FitResult:
        quick = FitResult(settings, self._yours, self._found, quick=True)
        if self._yours or quick.after.keys() == quick.steps.keys():
            return quick
        self._draw(quick)  # The step itself need not wait for all the changes.
        return FitResult(settings, self._yours, self._found)
