"""The norm of each example's gradient in a classifier, and what clipping does to their sum."""

import copy
import math
from typing import Any, NamedTuple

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


class Ranked(NamedTuple):
    """A model in evaluation mode, and its samples from the largest gradient to the smallest."""

    model: nn.Module
    inputs: Batch
    labels: Tensor | None  # None if the model computes its own loss
    norms: Tensor
    order: Tensor  # where each sample was in the batch
    planted: Tensor  # True where the label was made wrong
    total: Tensor  # the plain sum of the gradients


def clipped_sum(model: nn.Module, inputs: Batch, labels: Tensor | None, max_norm: float) -> Tensor:
    """Returns the sum of the samples' clipped gradients, as one vector."""
    sums = sg.clipped_grads(model, None if labels is None else losses, inputs, labels, max_norm)
    return torch.cat([gradient.flatten() for gradient in sums.values()])


def rank(model: nn.Module, batch: Batch, planted: int = 0, own_loss: bool = False) -> Ranked:
    """Returns the samples by the norm of their gradient. The first `planted` have wrong labels."""
    seed()
    model = copy.deepcopy(model).eval()  # in training, batch norm would tie the samples together
    loss_fn, batch = (None, (batch[0], None)) if own_loss else (losses, batch)
    norms, order = sg.per_sample_norms(model, loss_fn, *batch).sort(descending=True, stable=True)
    inputs, labels = first(take(batch, order))
    total = clipped_sum(model, inputs, labels, math.inf)
    return Ranked(model, inputs, labels, norms, order, order < planted, total)


def with_wrong_labels(planted: int) -> Ranked:
    """Ranks the samples of an MLP trained on spoilt labels. In float64, all processors agree."""
    images, labels = fashion(SAMPLES)
    seed()
    model, images = sg.models.mlp([48]).double(), images.double()
    labels[:planted] = (labels[:planted] + torch.randint(1, 10, (planted,))) % 10
    sg.fit(model, TensorDataset(images, labels), epochs=8, seed=0, progress=False)
    return rank(model, (images, labels), planted)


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
