"""The time and memory of each way to per-sample gradients."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import first
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.meters.timing import side_by_side

METHODS = ("plain step", "loop", "vmap", "per_sample_grads", "clipped_grads")
losses = partial(F.cross_entropy, reduction="none")


def methods(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Callable[[], object]]:
    """Returns a function for each of METHODS, which runs it on this batch."""
    parameters = dict(model.named_parameters())

    def gradient(rows: slice) -> tuple[Tensor, ...]:
        return torch.autograd.grad(losses(model(x[rows]), y[rows]).sum(), list(parameters.values()))

    def loop() -> object:
        each = [gradient(slice(i, i + 1)) for i in range(len(x))]
        return [torch.stack(grads) for grads in zip(*each, strict=True)]

    def loss_of_one(values: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return losses(torch.func.functional_call(model, values, image[None]), label[None]).sum()

    detached = {name: parameter.detach() for name, parameter in parameters.items()}
    works = (
        lambda: gradient(slice(None)),
        loop,
        lambda: torch.func.vmap(torch.func.grad(loss_of_one), (None, 0, 0))(detached, x, y),
        lambda: sg.per_sample_grads(model, losses, x, y),
        lambda: sg.clipped_grads(model, losses, x, y, 1.0),
    )
    return dict(zip(METHODS, works, strict=True))


class Costs(NamedTuple):
    samples: int
    seconds: dict[str, float]  # the best time of each method
    peak_bytes: dict[str, int]

    def __str__(self) -> str:
        rows = (
            f"  {name:17}{1e3 * self.seconds[name]:8.2f} ms {peak / 2**20:7.2f} MiB"
            for name, peak in self.peak_bytes.items()
        )
        return "\n".join([f"batch {self.samples}", *rows])


def measure_costs(model: nn.Module, batch: tuple[Tensor, Tensor], samples: int) -> Costs:
    works = methods(model, *first(batch, samples))
    seconds = side_by_side(works, 3, min)
    peaks = {name: trace_memory(work).peak_bytes for name, work in works.items()}
    return Costs(samples, seconds, peaks)
