"""Lesson 13 asks for a frozen body, TinyProp's mean share, and an update of the kept rows."""

import torch
from torch import Tensor, nn

from sparsegrad_lab.exercises.exercise import Case, Exercise, Observed, between, numbers
from sparsegrad_lab.exercises.verdict import Function


def freeze_body(model: nn.Sequential, count: int) -> nn.Module:
    layers = [module for module in model if isinstance(module, torch.nn.Linear)]
    for layer in layers[:-count]:
        layer.requires_grad_(False)
    return model


def _network(layers: int, count: int) -> Case:
    pairs = ((nn.Linear(3, 3), nn.ReLU()) for _ in range(layers))
    return nn.Sequential(*(module for pair in pairs for module in pair))[:-1], count


def _trained_parameters(function: Function, model: nn.Module, count: int) -> Observed:
    result = function(model, count)
    parameters = (result if isinstance(result, nn.Module) else model).parameters()
    return {"requires_grad": [p.requires_grad for p in parameters]}


FREEZE_BODY = Exercise(
    solution=freeze_body,
    cases=lambda: [_network(3, 1), _network(5, 2), _network(2, 2), _network(between(6, 9), 4)],
    observe=_trained_parameters,
    hints=(
        "List the `nn.Linear` modules first. A ReLU has no parameters, and does not count.",
        "`layer.requires_grad_(False)` freezes a layer's weight and its bias.",
    ),
    mistakes={
        "Nothing is frozen. Call `layer.requires_grad_(False)`, with the final underscore. "
        "Setting `layer.requires_grad` has no effect on its parameters.": lambda model, _: model,
        "The ReLUs were counted as layers.": lambda m, n: [m[:-n].requires_grad_(False)],
        "`count` is the number of layers that should learn, at the end. Freeze the others.": [
            lambda m, n: [m[1 - 2 * n :].requires_grad_(False)],
            lambda m, n: [m[: 2 * n].requires_grad_(False)],
        ],
        "The biases still learn, so backward still has to go through every layer.": (
            lambda m, n: [layer.weight.requires_grad_(False) for layer in m[: 1 - 2 * n : 2]]
        ),
        "That counts parameters. Each layer has two: its weight and its bias.": (
            lambda m, n: [p.requires_grad_(False) for p in [*m.parameters()][:-n]]
        ),
    },
)


def mean_share(Y: Tensor, S_min: float, S_max: float) -> Tensor:
    Y_max = Y.cummax(dim=0).values
    return (S_min + (S_max - S_min) * Y / Y_max).mean()


def _errors(samples: int) -> Case:
    Y = numbers(samples).abs()
    Y[samples // 2] += 3  # The largest error comes neither first nor last.
    return Y, between(1, 9) / 50, between(4, 9) / 10


MEAN_SHARE = Exercise(
    solution=mean_share,
    cases=lambda: [*map(_errors, (4, 7, 30))],
    hints=(
        "Go through the samples in order, and keep the largest error so far, this one included.",
        "`Y.cummax(dim=0).values` gives that largest error for every sample at once.",
    ),
    mistakes={
        "A layer cannot know the errors that come later. Y_max is the largest so far.": (
            lambda Y, low, high: (low + (high - low) * Y / Y.max()).mean()
        ),
        "The share rises by S_max - S_min, so that the largest error gets exactly S_max.": (
            lambda Y, low, high: mean_share(Y, low, low + high)
        ),
        "A sample with no error still gets S_min.": [
            lambda Y, low, high: mean_share(Y, 0, high),
            lambda Y, low, high: mean_share(Y, 0, high - low),
        ],
        "That is the sum of the shares. Divide by the number of samples.": (
            lambda Y, low, high: mean_share(Y, low, high) * len(Y)
        ),
    },
    errors={"cummax": "`Y.cummax(dim=0)` gives a pair. Take its `.values`."},
)


def update_rows(layer: nn.Linear, x: Tensor, g: Tensor, K: int, lr: float) -> Tensor:
    W, kept = layer.weight.detach(), g.abs().topk(K).indices
    grad_x = g[kept] @ W[kept]
    W[kept] -= lr * torch.outer(g[kept], x)
    return grad_x


def _layer(outputs: int, inputs: int, K: int) -> Case:
    layer, g = nn.Linear(inputs, outputs, bias=False), numbers(outputs)
    layer.weight.data, g[:2] = numbers(outputs, inputs), torch.tensor([-5, 4])
    return layer, numbers(inputs), g, K, between(1, 9) / 10


def _gradient_and_weight(function: Function, layer: nn.Linear, *rest: object) -> Observed:
    return {"the input's gradient": function(layer, *rest), "the weight": layer.weight}


def _after_the_update(layer: nn.Linear, x: Tensor, g: Tensor, K: int, lr: float) -> Tensor:
    update_rows(layer, x, g, K, lr)
    return update_rows(layer, x, g, K, 0)


UPDATE_ROWS = Exercise(
    solution=update_rows,
    cases=lambda: [_layer(4, 3, 2), _layer(5, 5, 1), _layer(30, 12, 6)],
    observe=_gradient_and_weight,
    hints=(
        "`g.abs().topk(K).indices` gives the kept units. Each of them is a row of the weight W.",
        "Work out `g[kept] @ W[kept]` first. Then subtract `lr * g[j] * x` from each kept row j.",
    ),
    mistakes={
        "The input's gradient needs the old weights. Work it out first.": _after_the_update,
        "That climbs the loss. Subtract the gradient.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g, K, -lr)
        ),
        "The weight has not changed. `W[kept]` is a copy, so assign to it: `W[kept] -= ...`.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g, K, 0)
        ),
        "The kept values have lost their signs. Rank by g.abs(), but multiply by g.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g.abs(), K, lr)
        ),
        "A large negative entry matters as much as a positive one. Rank by g.abs().": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g * (g >= g.topk(K)[0][-1]), K, lr)
        ),
    },
    errors={"in-place operation": "Update W = layer.weight.detach(), and not layer.weight."},
)
