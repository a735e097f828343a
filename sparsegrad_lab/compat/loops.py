"""TinyProp's published training and evaluation functions."""

import itertools

import torch
from torch import nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab.averaging import LossAverage
from sparsegrad_lab.compat.layers import TinyPropLayer
from sparsegrad_lab.sparse.observers import tally
from sparsegrad_lab.training import Batches, LossFn, run_epoch


def trainOneEpoch(
    device: str | torch.device,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_function: LossFn,
    train_loader: Batches,
    epoch: int,
    print_interval: int = 10,
) -> tuple[float, float]:
    """Trains for one epoch and returns (mean loss, accuracy in percent).

    Appends the epoch's mean share and K to every TinyProp layer, however deeply nested.
    """
    checks.integer("print_interval", print_interval, 1)
    counter = itertools.count()

    def report(samples: int, loss: float, seconds: float) -> None:
        if (batch := next(counter)) % print_interval == 0:
            print(f"Epoch {epoch}, batch {batch + 1}: loss {loss:.4f}", end="\r", flush=True)

    with tally(model) as tallies:
        model.train()
        average = LossAverage(model, loss_function)
        loss, accuracy = run_epoch(average, train_loader, device, optimizer, report)
    for name, sums in tallies.items():
        if isinstance(layer := model.get_submodule(name), TinyPropLayer):
            layer.epochBpr.append(sums.mean(sums.ratio))
            layer.epochK.append(sums.mean(sums.K))
            layer.miniBatchBpr = layer.miniBatchK = 0.0
    print(f"Epoch {epoch}: mean loss {loss:.4f}, accuracy {accuracy:.2%}")
    return loss, 100 * accuracy


def evaluate(
    device: str | torch.device, model: nn.Module, loss_function: LossFn, test_loader: Batches
) -> tuple[float, float]:
    """Returns (mean loss, accuracy in percent). As published, the model stays in eval mode."""
    model.eval()
    loss, accuracy = run_epoch(LossAverage(model, loss_function), test_loader, device)
    print(f"Test: mean loss {loss:.4f}, accuracy {accuracy:.2%}")
    return loss, 100 * accuracy
