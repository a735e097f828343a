"""One sample's outer product in the last layer, among everybody's norms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.per_sample import recipe

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot"


@dataclass(frozen=True, eq=False)
class PerSampleResult:
    rank: int  # of the chosen sample: 1 has the largest norm
    reduction: str
    activation: np.ndarray  # the last linear layer's input for that sample
    gradient: np.ndarray  # and its output gradient, under that reduction
    norms: np.ndarray  # of every sample, largest first, as are the next four
    order: np.ndarray  # where each was in the batch
    images: np.ndarray
    labels: list[str]
    planted: np.ndarray
    max_norm: float
    cosine: float  # between the clipped sum and the plain one
    figures: str

    @property
    def found(self) -> int:
        return int(self.planted[: recipe.GALLERY].sum())

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "rank", "sample", "label", "planted", "norm", "clipped"
        columns = self.order, self.labels, self.planted, self.norms, self.norms > self.max_norm
        yield from ((rank, *row) for rank, row in enumerate(zip(*columns, strict=True), 1))

    def __str__(self) -> str:
        return self.figures


def ranked(work: Workload, planted: int | None) -> Call[recipe.Ranked]:
    """Wrong labels are planted in our data only."""
    if planted is not None:
        return call(recipe.with_wrong_labels, planted=planted).named("ranked").kept()
    model, batch, _ = work[work.name]
    layers, labels = _linears(model.run()), batch.run()[1]
    if not layers or labels.dim() != 1 or labels.is_floating_point():
        raise ValueError(
            "model and batch must be a classifier with an nn.Linear and one integer label a "
            f"sample, got {len(layers)} such layers and targets of shape {tuple(labels.shape)}"
        )
    return call(recipe.rank, model, batch).named("ranked").kept()


def figures(samples: Call[recipe.Ranked], share: float) -> Call[str]:
    return call(recipe.describe, samples, call(recipe.clip, samples, share=share).kept(128))


def _linears(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def _factors(samples: recipe.Ranked, reduction: str) -> list[np.ndarray]:
    """The last linear layer's input and output gradient, at each sample's last position."""
    inputs, seen = samples.inputs, list[Tensor]()
    with _linears(samples.model)[-1].register_forward_hook(lambda _, x, y: seen.extend([x[0], y])):
        outputs = samples.model(inputs.clone().requires_grad_(inputs.is_floating_point()) * 1)
    loss = F.cross_entropy(outputs, samples.labels, reduction=reduction)
    factors = seen[-2].detach(), torch.autograd.grad(loss, seen[-1])[0]
    return [t.reshape(len(t), -1, t.shape[-1])[:, -1].cpu().numpy() for t in factors]


def _images(samples: recipe.Ranked) -> np.ndarray:
    inputs = samples.inputs
    inputs = inputs if inputs.dim() > 2 else inputs.view(len(inputs), 1, -1)
    return inputs.float().unsqueeze(1).flatten(1, -3).mean(1).cpu().numpy()


def run(samples: Call[recipe.Ranked], rank: int, share: float, reduction: str) -> PerSampleResult:
    found, summary = samples.run(), figures(samples, share)
    x, g = call(_factors, samples, reduction).kept(8).run()
    names = CLASSES.split() if samples.function is recipe.with_wrong_labels else None
    max_norm, cosine = summary.args[1].run()
    return PerSampleResult(
        rank,
        reduction,
        x[rank - 1],
        g[rank - 1],
        found.norms.cpu().numpy(),
        found.order.cpu().numpy(),
        call(_images, samples).kept(4).run(),
        [names[label] if names else str(label) for label in found.labels.tolist()],
        found.planted.cpu().numpy(),
        max_norm,
        cosine,
        summary.run(),
    )
