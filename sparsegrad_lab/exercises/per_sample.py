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
        "Entry `[b, i, j]` is `g[b, i] * x[b, j]`, once the mean's 1 / samples is undone.",
        "Broadcast (samples, out, 1) against (samples, 1, in), and multiply by `len(x)`.",
    ),
    mistakes={
        "The mean loss divided g by the number of samples. Multiply that back.": (
            lambda g, x: outer_products(g, x) / len(x)
        ),
        "The mean has already divided by the number of samples, so multiply.": (
            lambda g, x: outer_products(g, x) / len(x) ** 2
        ),
        "Each product is transposed. A weight is (out, in), so g runs down and x across.": (
            lambda g, x: outer_products(x, g)
        ),
        "g.T @ x is the sum over the samples. Leave the sum out.": lambda g, x: g.T @ x,
        "That is the sum over the samples. Leave the sum out.": lambda g, x: len(x) * g.T @ x,
    },
)


def sample_norms(g: Tensor, x: Tensor) -> Tensor:
    return (g.square().sum(1) * (x.square().sum(1) + 1)).sqrt()  # the 1 is the bias's part


def _without_outer_products(function: Function, *more: object, advice: str) -> None:
    """Counts all that the answer writes, since a loop builds the products too, one at a time."""
    step, entries = partial(function, numbers(64, 96), numbers(64, 80), *more), 64 * 96 * 80
    if watch(step).written >= entries or bytes_outside_torch(step) >= 4 * entries:
        raise Wrong(f"it builds the outer products, which are (out, in) for every sample. {advice}")


SAMPLE_NORMS = Exercise(
    solution=sample_norms,
    rule=partial(
        _without_outer_products, advice="The norm of an outer product is the product of two norms."
    ),
    cases=_pairs,
    hints=(
        "Norms do not add up over parameters, but their squares do.",
        "The weight gives ‖g‖² ‖x‖², and the bias gives ‖g‖². Take the root of their sum.",
    ),
    mistakes={
        "That is the weight alone. The bias's gradient, g itself, counts too.": (
            lambda g, x: g.norm(dim=1) * x.norm(dim=1)
        ),
        "Those are the squared norms.": lambda g, x: sample_norms(g, x).square(),
        "That adds the weight's norm to the bias's. Add their squares, then take the root.": (
            lambda g, x: g.norm(dim=1) * (x.norm(dim=1) + 1)
        ),
        "Those are the squared norms of the weight alone. Add the bias's, then take the root.": (
            lambda g, x: (g.norm(dim=1) * x.norm(dim=1)).square()
        ),
        "The bias's gradient is g itself, so it adds ‖g‖² under the root, and not 1.": (
            lambda g, x: ((g.norm(dim=1) * x.norm(dim=1)).square() + 1).sqrt()
        ),
        "Here g comes from a summed loss, so there is no mean to undo.": (
            lambda g, x: len(x) * sample_norms(g, x)
        ),
    },
)


def clipped_sum(g: Tensor, x: Tensor, norms: Tensor, max_norm: float) -> Tensor:
    scale = (max_norm / norms).clamp(max=1)
    return (scale[:, None] * g).T @ x


NO_GRADIENT = "A sample with no gradient has a norm of 0. Its factor is 1, so do not divide by it."


def _clipping_cases() -> list[tuple[Tensor, Tensor, Tensor, float]]:
    pairs = [(g, x, sample_norms(g, x)) for g, x in _pairs()]
    g, _, norms = pairs[-1]
    g[3] = norms[3] = 0  # a sample that has no gradient
    return [(g, x, norms, round(float(norms.mean()), 1)) for g, x, norms in pairs]


CLIPPED_SUM = Exercise(
    solution=clipped_sum,
    rule=lambda function: _without_outer_products(
        function, numbers(64).abs(), 0.8, advice="Scale the rows of g, and take one product with x."
    ),
    cases=_clipping_cases,
    hints=(
        "Each sample gets one factor: `max_norm / norm` if that is below 1, and otherwise 1.",
        "Scale the rows of `g` by those factors, and take the ordinary product with `x`.",
    ),
    mistakes={
        "That also scales small gradients up. Cap the factor at 1.": (
            lambda g, x, norms, max_norm: (max_norm / norms[:, None] * g).T @ x
        ),
        "Large gradients are dropped. Scale them down to max_norm instead.": (
            lambda g, x, norms, max_norm: ((norms <= max_norm)[:, None] * g).T @ x
        ),
        "Both g and x are scaled, so the factor applies twice.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, norms**2, max_norm**2)
        ),
        "The factor is capped from below. Use clamp(max=1), so that it never passes 1.": (
            lambda g, x, norms, max_norm: ((max_norm / norms).clamp(min=1)[:, None] * g).T @ x
        ),
        "The factor is upside down. It is max_norm / norm.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, 1 / norms, 1 / max_norm)
        ),
        "That clips by the weight's norm alone. The given norms include the bias.": (
            lambda g, x, _, max_norm: clipped_sum(g, x, g.norm(dim=1) * x.norm(dim=1), max_norm)
        ),
        "That is the mean over the samples. Return their sum.": (
            lambda g, x, norms, max_norm: clipped_sum(g, x, norms, max_norm) / len(g)
        ),
        "That is transposed. A weight's gradient is g.T @ x.": (
            lambda g, x, norms, max_norm: clipped_sum(x, g, norms, max_norm)
        ),
        "Nothing is clipped.": lambda g, x, norms, max_norm: g.T @ x,
        NO_GRADIENT: lambda g, x, norms, most: (norms.clamp(max=most) / norms * g.T) @ x,
    },
    errors={"ZeroDivisionError": NO_GRADIENT},
)
