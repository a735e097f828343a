"""Lesson 07 asks for the samples' outer products, their norms, and their clipped sum."""

from functools import partial

from torch import Tensor

from sparsegrad_lab.exercises.exercise import Exercise, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import bytes_outside_torch, watch

SIZES = [(2, 2, 3), (4, 4, 4), (1, 3, 5), (16, 10, 7)]  # samples, out, in


def _pairs() -> list[tuple[Tensor, Tensor]]:
    return [(numbers(samples, out), numbers(samples, width)) for samples, out, width in SIZES]


def outer_products(g: Tensor, x: Tensor) -> Tensor:
    return len(x) * g[:, :, None] * x[:, None, :]  # len(x) undoes the mean


OUTER_PRODUCTS = Exercise(
    solution=outer_products,
    cases=_pairs,
    hints=(
        "Entry `[b, i, j]` is `g[b, i] * x[b, j]` times the number of samples, because the mean "
        "loss divided g by that number.",
        "Give g the shape (samples, out, 1), and x the shape (samples, 1, in). Multiply them with "
        "`*`, and multiply the result by `len(x)`.",
    ),
    mistakes={
        "Your result is too small, because the mean loss divided g by the number of samples. "
        "Multiply by that number.": lambda g, x: outer_products(g, x) / len(x),
        "You divide by the number of samples, but the mean loss has already done that. Multiply by "
        "it instead.": lambda g, x: outer_products(g, x) / len(x) ** 2,
        "Each outer product is transposed. It needs a row for each entry of g, and a column for "
        "each entry of x.": lambda g, x: outer_products(x, g),
        "g.T @ x adds up the samples' outer products. Return one matrix for each sample instead.": (
            lambda g, x: g.T @ x
        ),
        "That is the sum over the samples. Return one matrix for each sample instead.": (
            lambda g, x: len(x) * g.T @ x
        ),
    },
)


def sample_norms(g: Tensor, x: Tensor) -> Tensor:
    return (g.square().sum(1) * (x.square().sum(1) + 1)).sqrt()  # the 1 is the bias's part


def _without_outer_products(function: Function, *more: object, advice: str) -> None:
    """Counts all that the answer writes, since a loop builds the products too, one at a time."""
    step, entries = partial(function, numbers(64, 96), numbers(64, 80), *more), 64 * 96 * 80
    if watch(step).written >= entries or bytes_outside_torch(step) >= 4 * entries:
        raise Wrong(f"it builds the outer products, one whole matrix for each sample. {advice}")


SAMPLE_NORMS = Exercise(
    solution=sample_norms,
    rule=partial(
        _without_outer_products,
        advice="The norm of an outer product is the product of its two vectors' norms.",
    ),
    cases=_pairs,
    hints=(
        "A sample's squared norm is the squared norm of its weight gradient plus that of its bias "
        "gradient.",
        "For one sample, the weight gives ‖g‖² ‖x‖² and the bias gives ‖g‖², where ‖g‖ is the norm "
        "of that sample's row of g. Take the square root of their sum.",
    ),
    mistakes={
        "That is the norm for the weight alone. Include the gradient of the bias, which is g "
        "itself.": lambda g, x: g.norm(dim=1) * x.norm(dim=1),
        "Those are the squared norms. Take their square roots.": (
            lambda g, x: sample_norms(g, x).square()
        ),
        "You add the norms for the weight and for the bias. Add their squares instead, and then "
        "take the square root.": lambda g, x: g.norm(dim=1) * (x.norm(dim=1) + 1),
        "Those are the squared norms for the weight alone. Add the squared norm for the bias, and "
        "then take the square root.": lambda g, x: (g.norm(dim=1) * x.norm(dim=1)).square(),
        "The gradient of the bias is g itself. Under the square root, add the squared norm of g, "
        "and not 1.": lambda g, x: ((g.norm(dim=1) * x.norm(dim=1)).square() + 1).sqrt(),
        "Do not multiply by the number of samples. Here g comes from a summed loss, and not a "
        "mean.": lambda g, x: len(x) * sample_norms(g, x),
    },
)


def clipped_sum(g: Tensor, x: Tensor, norms: Tensor, max_norm: float) -> Tensor:
    scale = (max_norm / norms).clamp(max=1)
    return (scale[:, None] * g).T @ x


NO_GRADIENT = (
    "A sample whose gradient is zero has a norm of 0, and your code fails when it divides by that "
    "norm. Give such a sample c = 1."
)


def _clipping_cases() -> list[tuple[Tensor, Tensor, Tensor, float]]:
    pairs = [(g, x, sample_norms(g, x)) for g, x in _pairs()]
    g, _, norms = pairs[-1]
    g[3] = norms[3] = 0  # a sample that has no gradient
    return [(g, x, norms, round(float(norms.mean()), 1)) for g, x, norms in pairs]


CLIPPED_SUM = Exercise(
    solution=clipped_sum,
    rule=lambda function: _without_outer_products(
        function,
        numbers(64).abs(),
        0.8,
        advice="Scale the rows of g, and then compute g.T @ x.",
    ),
    cases=_clipping_cases,
    hints=(
        "Each sample gets one number c: `max_norm / norm` if that is below 1, and otherwise 1.",
        "Multiply each row of `g` by its c. Then compute `g.T @ x` with that new `g`.",
    ),
    mistakes={
        "You also make small gradients larger. Limit c to at most 1, with clamp(max=1).": (
            lambda g, x, norms, max_norm: (max_norm / norms[:, None] * g).T @ x
        ),
        "You leave out the large gradients. Scale them down to a norm of max_norm instead.": (
            lambda g, x, norms, max_norm: ((norms <= max_norm)[:, None] * g).T @ x
        ),
        "Both g and x are scaled, so c is applied twice. Scale only g.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, norms**2, max_norm**2)
        ),
        "Your c is at least 1, but it should be at most 1. Use clamp(max=1).": (
            lambda g, x, norms, max_norm: ((max_norm / norms).clamp(min=1)[:, None] * g).T @ x
        ),
        "Your c is norm / max_norm, but it should be max_norm / norm.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, 1 / norms, 1 / max_norm)
        ),
        "You use the norm for the weight alone. Use the given `norms`, which include the bias.": (
            lambda g, x, _, max_norm: clipped_sum(g, x, g.norm(dim=1) * x.norm(dim=1), max_norm)
        ),
        "That is the mean over the samples. Return their sum.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, norms, max_norm) / len(g)
        ),
        "Your result is transposed. The gradient of the weight is g.T @ x.": (
            lambda g, x, norms, max_norm: clipped_sum(x, g, norms, max_norm)
        ),
        "Nothing is clipped. Multiply each row of g by max_norm / norm, if that is below 1.": (
            lambda g, x, norms, max_norm: g.T @ x
        ),
        NO_GRADIENT: lambda g, x, norms, most: (norms.clamp(max=most) / norms * g.T) @ x,
    },
    errors={"ZeroDivisionError": NO_GRADIENT},
)
