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
    return {"requires_grad of each parameter": [p.requires_grad for p in parameters]}


FREEZE_BODY = Exercise(
    solution=freeze_body,
    cases=lambda: [_network(3, 1), _network(5, 2), _network(2, 2), _network(between(6, 9), 4)],
    observe=_trained_parameters,
    hints=(
        "First make a list of the `nn.Linear` modules. A ReLU does not count as a layer here.",
        "`layer.requires_grad_(False)` freezes a layer's weight and its bias.",
    ),
    mistakes={
        "Nothing is frozen. Call `layer.requires_grad_(False)`, with the final underscore. "
        "Assigning to `layer.requires_grad` does not change the layer's parameters.": (
            lambda model, _: model
        ),
        "The ReLUs were counted as layers. Count only the nn.Linear modules.": (
            lambda m, n: [m[:-n].requires_grad_(False)]
        ),
        "The wrong layers are frozen. The last `count` layers should learn. Freeze the rest.": [
            lambda m, n: [m[1 - 2 * n :].requires_grad_(False)],
            lambda m, n: [m[: 2 * n].requires_grad_(False)],
        ],
        "The biases still learn, so the backward pass still goes through every layer. Freeze each "
        "layer's bias as well as its weight.": (
            lambda m, n: [layer.weight.requires_grad_(False) for layer in m[: 1 - 2 * n : 2]]
        ),
        "You count parameters, but each layer has two, a weight and a bias. Count the layers.": (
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
        "Go through the samples in order. For each one, Y_max is the largest error so far, "
        "including its own.",
        "`Y.cummax(dim=0).values` gives that largest error for every sample at once.",
    ),
    mistakes={
        "Your Y_max is the largest of all the errors, but a layer cannot know the errors that come "
        "later. Use the largest so far.": (
            lambda Y, low, high: (low + (high - low) * Y / Y.max()).mean()
        ),
        "Your shares are too large. Multiply Y / Y_max by S_max - S_min, so that the largest error "
        "gets exactly S_max.": lambda Y, low, high: mean_share(Y, low, low + high),
        "S_min is missing. A sample with no error still gets S_min, so the share is "
        "S_min + (S_max - S_min) * Y / Y_max.": [
            lambda Y, low, high: mean_share(Y, 0, high),
            lambda Y, low, high: mean_share(Y, 0, high - low),
        ],
        "That is the sum of the shares. Divide by the number of samples.": (
            lambda Y, low, high: mean_share(Y, low, high) * len(Y)
        ),
    },
    errors={"cummax": "`Y.cummax(dim=0)` returns both values and indices. Use its `.values`."},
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
    return {"the gradient of x": function(layer, *rest), "the updated weight": layer.weight}


def _after_the_update(layer: nn.Linear, x: Tensor, g: Tensor, K: int, lr: float) -> Tensor:
    update_rows(layer, x, g, K, lr)
    return update_rows(layer, x, g, K, 0)


UPDATE_ROWS = Exercise(
    solution=update_rows,
    cases=lambda: [_layer(4, 3, 2), _layer(5, 5, 1), _layer(30, 12, 6)],
    observe=_gradient_and_weight,
    hints=(
        "`kept = g.abs().topk(K).indices` lists the kept units. Each unit has one row of W.",
        "Compute `g[kept] @ W[kept]` first. Then subtract `lr * g[j] * x` from each kept row j.",
    ),
    mistakes={
        "The gradient of x needs the old weights. Compute it before you update W.": (
            _after_the_update
        ),
        "Your update increases the loss. Subtract lr times the gradient, and do not add it.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g, K, -lr)
        ),
        "The weight has not changed. `W[kept]` on its own is a copy of the rows. To change W "
        "itself, write `W[kept] -= ...`.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g, K, 0)
        ),
        "The kept entries have lost their signs. Use g.abs() only to choose them.": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g.abs(), K, lr)
        ),
        "You keep the largest values, so large negative entries are lost. Choose by g.abs().": (
            lambda layer, x, g, K, lr: update_rows(layer, x, g * (g >= g.topk(K)[0][-1]), K, lr)
        ),
    },
    errors={
        "in-place operation": "Autograd does not allow this in-place change. Update W = "
        "layer.weight.detach() instead."
    },
)
