"""One real backward pass under a policy, after some steps of dense training.

The training is dense so that it does not depend on the policy. It supplies the weights and each
layer's Y_max, and every backward pass starts from a copy of them: trying a policy leaves no trace.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn, count, forward, take
from sparsegrad_lab.labs._shared.recipe import Batch, first, seed

DENSE = sg.Fixed(1.0)  # a sparse layer that keeps everything still tracks Y_max


class Trained(NamedTuple):
    """A point in the dense training run."""

    untrained: nn.Module  # converted, and never run with gradients, so it can always be copied
    state: dict[str, Any]
    optimizer_state: dict[str, Any]
    steps: int


def train_densely(
    model: nn.Module,
    data: Batch,
    loss_fn: LossFn,
    batch_size: int,
    steps: int,
    rate: float = 3e-3,
    in_float64: bool = False,  # runs in float32 drift apart between processors
    resume: Trained | None = None,  # an earlier point of the same run
) -> Trained:
    """Returns the state after this many steps of Adam, on one batch of `data` after another."""
    seed()
    if resume:
        untrained = resume.untrained
    else:
        example = first(data[0], batch_size)
        untrained = sg.sparsify(copy.deepcopy(model), DENSE, dense_head=False, example=example)
    if not (steps or in_float64):  # a large model is worth not copying
        return Trained(untrained, untrained.state_dict(), {}, 0)
    model = copy.deepcopy(untrained).double() if in_float64 else copy.deepcopy(untrained)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    if resume and resume.steps:
        model.load_state_dict(resume.state)
        optimizer.load_state_dict(copy.deepcopy(resume.optimizer_state))
    for step in range(resume.steps if resume else 0, steps):
        seed(step)
        start = step * batch_size % count(data)
        inputs, targets = first(take(data, slice(start, start + batch_size)))
        optimizer.zero_grad()
        loss_fn(forward(model, inputs.double() if in_float64 else inputs), targets).backward()
        optimizer.step()
    return Trained(untrained, model.state_dict(), optimizer.state_dict(), steps)


def with_pick(policy: sg.Policy, pick: object) -> sg.Policy:
    """Returns a copy with this pick. A rule that keeps count of its calls thus starts afresh."""
    policy = copy.deepcopy(policy)
    object.__setattr__(policy, "pick", pick)  # it may be frozen
    return policy


class Backward(NamedTuple):
    """What one layer did, the first time that backward reached it."""

    seen: Any  # as sg.record gives it
    policy: Any
    depth: int
    weight_grad: Tensor


def backward_under(
    policy: sg.Policy, trained: Trained, batch: Batch, loss_fn: LossFn, dense_head: bool = False
) -> dict[str, Backward]:
    """Returns what each layer did under the policy, from the input to the output."""
    model, (inputs, targets) = copy.deepcopy(trained.untrained), first(batch)
    model.load_state_dict(trained.state)
    with sg.record(model) as records:
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in records}
        for layer in layers.values():
            layer.policy = DENSE if dense_head and layer.depth == 0 else policy
        seed()
        loss = loss_fn(forward(model, inputs), targets)
        seed()
        loss.backward()
    found = {}
    for name, layer in sorted(layers.items(), key=lambda item: -item[1].depth):
        if records[name]:
            grad = max(layer.parameters(), key=Tensor.dim).grad
            grad = torch.zeros(1) if grad is None else grad.flatten().float()
            found[name] = Backward(records[name][0], layer.policy, layer.depth, grad)
    return found


def cosine(ours: Backward, dense: Backward) -> float:
    """Returns the cosine between two weight gradients."""

    def dot(a: Tensor, b: Tensor) -> Tensor:  # in pieces, since longer sums lose digits
        return sum(map(torch.dot, a.split(2**20), b.split(2**20)), torch.tensor(0.0))

    a, b = ours.weight_grad, dense.weight_grad
    return float(dot(a, b) / (dot(a, a).sqrt() * dot(b, b).sqrt()))


def describe(records: dict[str, Backward], dense: dict[str, Backward]) -> str:
    return "\n".join(
        f"{name}: {ours.seen.K.sum().item() / ours.seen.mask.numel():.0%} kept, "
        f"cosine {cosine(ours, dense[name]):.2f} to the dense gradient"
        for name, ours in records.items()
    )
