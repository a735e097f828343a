"""One sample's outer product in the last layer, among everybody's norms."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import count, forward, labels_of, loss_of, take, tensors
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import models_own_loss
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.per_sample import recipe

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot"


@dataclass(frozen=True, eq=False)
class PerSampleResult:
    rank: int  # of the chosen sample: 1 has the largest norm
    reduction: str
    activation: np.ndarray  # the last linear layer's input for that sample
    gradient: np.ndarray  # and its output gradient, under that reduction
    terms: int  # such pairs in its weight gradient, as in a sequence; these are the largest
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
    own_loss = work.loss_fn is models_own_loss
    if not layers or not (own_loss or _are_classes(labels)):
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors(labels)) or None
        raise ValueError(
            "model and batch must be a classifier with an nn.Linear and one integer label a "
            f"sample, or compute their own loss, got {len(layers)} such layers and targets of "
            f"shape {shapes}"
        )
    samples = call(recipe.rank, model, batch).named("ranked").kept()
    samples = samples.having(own_loss=True) if own_loss else samples
    found = samples.run()
    if spoilt := sorted(found.order[~found.norms.isfinite()].tolist()):
        raise ValueError(
            f"batch must give finite gradients, got NaN or infinity for samples {spoilt[:10]}; "
            "leave those out, or mend their inputs"
        )
    return samples


def figures(samples: Call[recipe.Ranked], share: float) -> Call[str]:
    return call(recipe.describe, samples, call(recipe.clip, samples, share=share).kept(128))


def _are_classes(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.dim() == 1 and not labels.is_floating_point()


def _labels(samples: recipe.Ranked, names: list[str] | None) -> list[str]:
    """Where a sample has no one label, its place in the batch stands in."""
    labels = labels_of(samples.inputs, samples.labels)
    if not _are_classes(labels):
        return [f"#{place}" for place in samples.order.tolist()]
    return [names[label] if names else str(label) for label in labels.tolist()]


def _linears(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def _factors(samples: recipe.Ranked, index: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Of the last linear layer to be called: a sample's input, output gradient, and `terms`."""
    calls = list[tuple[nn.Module, Tensor, Tensor]]()

    def tap(layer: nn.Module, x: Any, y: Tensor) -> Tensor:
        probe = torch.zeros_like(y, requires_grad=True)  # its gradient is y's, whatever edits y
        calls.append((layer, x[0].detach().clone(), probe))
        return y + probe

    # Copies of the sample fill the batch, whose size a model may count on. One gets a gradient.
    # A model's own loss would be that of all the copies, so it gets the sample alone.
    model, size = samples.model, 1 if samples.labels is None else len(samples.norms)
    batch, labels = take((samples.inputs, samples.labels), [index] * size)
    with ExitStack() as stack:
        for layer in _linears(model):
            stack.callback(layer.register_forward_hook(tap).remove)
        output = forward(model, batch)
        loss = loss_of(output, None, None) if labels is None else recipe.losses(output, labels)[0]
    if not calls:
        raise ValueError("model must call an nn.Linear in its forward pass, got no such call")
    inputs, probes = zip(*(each[1:] for each in calls if each[0] is calls[-1][0]), strict=True)
    gradients = torch.autograd.grad(loss, probes, materialize_grads=True)
    x, g = (torch.cat([t.flatten(0, -2) for t in ts]).cpu().float() for ts in (inputs, gradients))
    row = (x.norm(dim=1) * g.norm(dim=1)).argmax()
    return x[row].numpy(), g[row].numpy(), max(len(x) // size, 1)


def _images(samples: recipe.Ranked) -> np.ndarray:
    inputs = next(x for x in tensors(samples.inputs) if count(x) == len(samples.norms))
    inputs = inputs if inputs.dim() > 2 else inputs.view(len(inputs), 1, -1)
    return inputs.float().unsqueeze(1).flatten(1, -3).mean(1).cpu().numpy()


def run(samples: Call[recipe.Ranked], rank: int, share: float, reduction: str) -> PerSampleResult:
    found, summary = samples.run(), figures(samples, share)
    x, g, terms = call(_factors, samples, rank - 1).kept(8).run()
    names = CLASSES.split() if samples.function is recipe.with_wrong_labels else None
    max_norm, cosine = summary.args[1].run()
    return PerSampleResult(
        rank,
        reduction,
        x,
        g / len(found.norms) if reduction == "mean" else g,
        terms,
        found.norms.cpu().numpy(),
        found.order.cpu().numpy(),
        call(_images, samples).kept(4).run(),
        _labels(found, names),
        found.planted.cpu().numpy(),
        max_norm,
        cosine,
        summary.run(),
    )
