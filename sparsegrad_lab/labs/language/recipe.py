"""One training step of a small language model, with each remedy, under the meter."""

from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import seed
from sparsegrad_lab.reference.tiled_loss import TiledLoss


def decoder_and_text(vocabulary: int) -> tuple[Any, Tensor]:
    """Returns a model and random words. Memory and work depend on their number alone."""
    seed()
    return sg.models.decoder(vocabulary), torch.randint(vocabulary, (8, 128))


def tiled(model: Any, ids: Tensor) -> Tensor:
    """Returns the model's loss, from the logits of 128 tokens at a time."""
    targets = F.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    return TiledLoss.apply(model.hidden(ids).flatten(0, 1), model.head.weight, targets, 128)


class Cost:
    """Measures a forward and a backward pass.

    `parts` are those of the peak, and `timeline` has the bytes in use after each allocation and
    release. `plan` is None unless `fit_budget` made the model.
    """

    def __init__(
        self, model: Any, ids: Tensor, tiles: bool = False, micro_batches: int = 1
    ) -> None:
        def step() -> None:
            model.zero_grad()
            for part in ids.chunk(micro_batches):
                loss = tiled(model, part) if tiles else model(part, labels=part)["loss"]
                (loss / micro_batches).backward()

        report, self.parts = sg.measure(step, repeats=1), Counter[str]()
        for tensor in report.live():
            if tensor.op:  # the others were there before the step
                is_logits = (tensor.shape or (0,))[-1] == model.head.out_features
                is_gradient = tensor.kind == "gradients" or tensor.shape == model.head.weight.shape
                kind = "gradients" if is_gradient else "activations"
                self.parts["logits" if is_logits else kind] += tensor.bytes
        floor = sum(event.bytes for event in report.timeline if event.phase == "before")
        self.timeline = [e.live_bytes - floor for e in report.timeline if e.phase != "before"]
        self.peak_bytes, self.flops = report.peak_bytes, report.flops
        self.plan: Any = getattr(model, "plan", None)

    def __str__(self) -> str:
        return f"peak {self.peak_bytes / 2**20:.0f} MiB, {self.flops / 1e9:.1f} GFLOP"


def by_hand(
    vocabulary: int,
    checkpoints: bool = False,
    tiles: bool = False,
    micro_batches: int = 1,
    frozen: int = 0,
) -> Cost:
    """Returns a step's cost. The first `frozen` blocks are frozen, with the embeddings."""
    model, ids = decoder_and_text(vocabulary)
    for block in model.blocks if checkpoints else ():
        block.forward = partial(sg.checkpoint, block.forward)
    for module in (model.words, model.places, *model.blocks[:frozen]) if frozen else ():
        module.requires_grad_(False)
    return Cost(model, ids, tiles, micro_batches)


def within(vocabulary: int, budget_bytes: int, planner: Any = sg.fit_budget) -> Cost:
    """Returns the cost of the step that `fit_budget` plans for this budget."""
    model, ids = decoder_and_text(vocabulary)
    fit = partial(planner, model, {"ids": ids, "labels": ids})
    try:
        fitted = fit(budget_bytes)
    except ValueError as error:
        fitted = fit(vars(error)["smallest"])  # as near as can be
    return Cost(fitted, ids)
