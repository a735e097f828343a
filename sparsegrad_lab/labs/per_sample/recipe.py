"""The norm of each example's gradient in a classifier, and what clipping does to their sum."""

import copy
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import scores, take
from sparsegrad_lab.labs._shared.recipe import Batch, fashion, first, seed

SAMPLES, GALLERY = 1000, 20


def losses(output: object, labels: Tensor) -> Tensor:
    logits: Any = scores(output)
    return F.cross_entropy(logits, labels, reduction="none")


def clipped_sum(model: nn.Module, inputs: Batch, labels: Tensor | None, max_norm: float) -> Tensor:
    """Returns the sum of the samples' clipped gradients, as one vector."""
    sums = sg.clipped_grads(model, None if labels is None else losses, inputs, labels, max_norm)
    return torch.cat([gradient.flatten() for gradient in sums.values()])


class Ranked:
    """A model in evaluation mode, and its samples from the largest gradient to the smallest.

    `order` says where each sample was in the batch, whose first `planted` labels are wrong.
    `labels` is None if the model computes its own loss. `total` is the plain sum of the gradients.
    """

    def __init__(
        self, model: nn.Module, batch: Batch, planted: int = 0, own_loss: bool = False
    ) -> None:
        seed()
        self.model = copy.deepcopy(model).eval()  # in training, batch norm ties samples together
        loss_fn, batch = (None, (batch[0], None)) if own_loss else (losses, batch)
        norms = sg.per_sample_norms(self.model, loss_fn, *batch)
        self.norms, self.order = norms.sort(descending=True, stable=True)
        self.inputs, self.labels = first(take(batch, self.order))
        self.planted = self.order < planted
        self.total = clipped_sum(self.model, self.inputs, self.labels, math.inf)


def with_wrong_labels(planted: int) -> Ranked:
    """Ranks the samples of an MLP with some wrong labels. In float64, all processors agree."""
    images, labels = fashion(SAMPLES)
    seed()
    model, images = sg.models.mlp([48]).double(), images.double()
    labels[:planted] = (labels[:planted] + torch.randint(1, 10, (planted,))) % 10
    sg.fit(model, TensorDataset(images, labels), epochs=8, seed=0, progress=False)
    return Ranked(model, (images, labels), planted)


def clip(ranked: Ranked, share: float) -> tuple[float, float]:
    """Returns the max_norm that clips this share of samples, and the cosine to the plain sum."""
    max_norm = max(float(np.quantile(ranked.norms.cpu().numpy(), 1 - share)), 1e-12)
    clipped = clipped_sum(ranked.model, ranked.inputs, ranked.labels, max_norm)
    return max_norm, float(F.cosine_similarity(clipped, ranked.total, dim=0, eps=1e-30))


def describe(ranked: Ranked, clipping: tuple[float, float]) -> str:
    (max_norm, cosine), planted = clipping, ranked.planted
    found = planted[:GALLERY].sum()
    search = f"; {found} of the {GALLERY} largest are among the {planted.sum()} planted"
    return (
        f"{len(planted)} samples{search if planted.any() else ''}\n"
        f"  max_norm {max_norm:.2g} clips {(ranked.norms > max_norm).cpu().numpy().mean():.0%}, "
        f"cosine {cosine:.2f} to the plain sum"
    )


def suspects(ranked: Ranked) -> str:
    return f"The largest norms belong to samples {ranked.order[:GALLERY].tolist()}"
