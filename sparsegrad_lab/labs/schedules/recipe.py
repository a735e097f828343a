"""A chain of layers, planned for a budget and then really run."""

import copy
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn, tensors
from sparsegrad_lab.labs._shared.recipe import Batch, first, seed
from sparsegrad_lab.meters.memory import trace_memory


def chain(widths: tuple[int, ...]) -> nn.Sequential:
    seed()
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in pairwise(widths)))


def noise(samples: int, features: int) -> tuple[Tensor, Tensor]:
    seed()
    return torch.randn(samples, features), torch.full((samples,), 1 / samples)


def mean(outputs: Tensor, weights: Tensor) -> Tensor:
    """Returns a weighted mean. Like a real loss, it has a gradient as large as the outputs."""
    return (weights @ outputs).mean()


def prepared(model: nn.Module, batch: Batch, loss_fn: LossFn) -> tuple[Any, Tensor, Any]:
    """Returns copies of the model and its input, and the loss as a function of the output."""
    inputs, targets = first(batch)
    (x,) = tensors(inputs)
    return copy.deepcopy(model).train(), x, lambda outputs: loss_fn(outputs, targets)


class Fitted(NamedTuple):
    schedule: Any
    predicted_bytes: int
    measured_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.schedule.forward_calls} forward calls, peak {self.predicted_bytes / 2**20:.2f} "
            f"MiB planned and {self.measured_bytes / 2**20:.2f} MiB measured"
        )


def fit_and_measure(
    model: nn.Module, batch: Batch, loss_fn: LossFn, budget_bytes: int, planner: Any = sg.fit_budget
) -> Fitted:
    """Returns the schedule for this budget, with its planned and its measured peak."""
    model, inputs, loss_of = prepared(model, batch, loss_fn)
    fitted = planner(model, inputs, budget_bytes, loss_fn=loss_of)

    def step() -> None:
        outputs = fitted(inputs)
        loss_of(outputs).backward()
        fitted.zero_grad()

    return Fitted(fitted.schedule, fitted.predicted_peak_bytes, trace_memory(step).peak_bytes)
