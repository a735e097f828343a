"""One sample's outer product in the last layer, among everybody's norms."""

from contextlib import ExitStack
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import count, forward, labels_of, take, tensors
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import fashion, models_own_loss
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.per_sample import recipe

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot"


class PerSampleResult(Result):
    """All samples by the norm of their gradient, and the chosen one's two factors.

    `norms`, `images`, `labels`, `planted` and `order` (the place in the batch) have an entry for
    each sample, the largest norm first. `activation` is the chosen sample's input to the last
    linear layer, and `gradient` is that layer's output gradient. A sequence has `terms` such
    pairs, of which this is the largest. `cosine` compares the clipped sum with the plain one.
    """

    def __init__(self, work: Workload, settings: Settings) -> None:
        is_ours = hasattr(settings, "planted")  # wrong labels are planted in our data only
        ranking = (
            call(recipe.with_wrong_labels, planted=settings.planted) if is_ours else _rank(work)
        )
        ranking = ranking.named("ranked").kept()
        ranked = ranking.run()
        self.norms, self.order = ranked.norms.cpu().numpy(), ranked.order.cpu().numpy()
        if spoilt := sorted(self.order[~np.isfinite(self.norms)].tolist()):
            raise ValueError(
                f"batch must give finite gradients, got NaN or infinity for samples {spoilt[:10]}; "
                "leave those out, or correct their inputs"
            )
        self.images = call(_images, ranking).kept(4).run()
        self.planted = ranked.planted.cpu().numpy()
        self.classes = CLASSES.split() if is_ours else []
        self.labels = _labels(ranked, self.classes)
        self._true = call(fashion, recipe.SAMPLES).kept(8).run()[1].tolist() if is_ours else []
        self.found = int(self.planted[: recipe.GALLERY].sum())

        self.rank, self.reduction = settings.rank, settings.reduction
        self.activation, gradient, self.terms = call(_factors, ranking, self.rank - 1).kept(8).run()
        self.gradient = gradient / len(self.norms) if self.reduction == "mean" else gradient

        clipping = call(recipe.clip, ranking, share=settings.clip).kept(128)
        self.max_norm, self.cosine = clipping.run()
        figures = call(recipe.describe, ranking, clipping)
        self.calls, self.figures = [figures, call(recipe.suspects, ranking)], figures.run()

    def truth(self, index: int) -> str:
        """Returns what the image of this rank really shows, if its label was planted."""
        return self.classes[self._true[self.order[index]]] if self.planted[index] else ""

    def table(self) -> Table:
        yield "rank", "sample", "label", "planted", "norm", "clipped"
        columns = self.order, self.labels, self.planted, self.norms, self.norms > self.max_norm
        yield from ((rank, *row) for rank, row in enumerate(zip(*columns, strict=True), 1))


def _rank(work: Workload) -> Call[recipe.Ranked]:
    """Returns the call that ranks the user's samples, and refuses a model that does not suit."""
    model, batch, loss_fn = work[work.name]
    layers, labels = _linears(model.run()), batch.run()[1]
    if not layers or not (loss_fn is models_own_loss or _are_classes(labels)):
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors(labels)) or None
        raise ValueError(
            "model and batch must be a classifier with an nn.Linear and one integer label a "
            f"sample, or compute their own loss, got {len(layers)} such layers and targets of "
            f"shape {shapes}"
        )
    ranking = call(recipe.Ranked, model, batch)
    return ranking.having(own_loss=True) if loss_fn is models_own_loss else ranking


def _are_classes(labels: object) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.dim() == 1 and not labels.is_floating_point()


def _labels(ranked: recipe.Ranked, names: list[str]) -> list[str]:
    """Returns each sample's label as text. If it has no one label, its place stands in."""
    labels = labels_of(ranked.inputs, ranked.labels)
    if not _are_classes(labels):
        return [f"#{place}" for place in ranked.order.tolist()]
    return [names[label] if names else str(label) for label in labels.tolist()]


def _linears(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def _factors(ranked: recipe.Ranked, index: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns a sample's input and output gradient at the last linear layer, and its `terms`."""
    calls = list[tuple[nn.Module, Tensor, Tensor]]()

    def note(layer: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        probe = torch.zeros_like(y, requires_grad=True)  # its gradient is y's, whatever edits y
        calls.append((layer, args[0].detach().clone(), probe))
        return y + probe

    # Copies of the sample fill the batch, whose size a model may count on. One gets a gradient.
    # A model's own loss would be that of all the copies, so it gets the sample alone.
    size = 1 if ranked.labels is None else len(ranked.norms)
    batch, labels = take((ranked.inputs, ranked.labels), [index] * size)
    with ExitStack() as hooks:
        for layer in _linears(ranked.model):
            hooks.enter_context(layer.register_forward_hook(note))
        output = forward(ranked.model, batch)
    loss = models_own_loss(output, None) if labels is None else recipe.losses(output, labels)[0]
    if not calls:
        raise ValueError("model must call an nn.Linear in its forward pass, got no such call")
    last = calls[-1][0]
    inputs, probes = zip(*((x, probe) for layer, x, probe in calls if layer is last), strict=True)
    gradients = torch.autograd.grad(loss, probes, materialize_grads=True)
    x, g = (torch.cat([t.flatten(0, -2) for t in ts]).cpu().float() for ts in (inputs, gradients))
    row = (x.norm(dim=1) * g.norm(dim=1)).argmax()
    return x[row].numpy(), g[row].numpy(), max(len(x) // size, 1)


def _images(ranked: recipe.Ranked) -> np.ndarray:
    """Returns each sample's input as one grey image, whatever its shape."""
    inputs = next(x for x in tensors(ranked.inputs) if count(x) == len(ranked.norms))
    inputs = inputs if inputs.dim() > 2 else inputs.view(len(inputs), 1, -1)
    return inputs.float().unsqueeze(1).flatten(1, -3).mean(1).cpu().numpy()
