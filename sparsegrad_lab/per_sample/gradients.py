"""Per-sample gradients, their norms and their clipped sum, for any model.

Each takes `inputs` (a tensor, a tuple of arguments or a mapping of keywords), `targets` (a tensor
or None) and `loss_fn(outputs, targets)`, which returns one loss per sample. With `loss_fn=None`, a
sample's loss is the model's own on that sample alone. None touches `.grad` or a buffer.
The result's `.route` is "rules", "vmap" or "loop", and `.reason` says why it was not "rules".
The first call on a model compares a few samples with a loop, and a difference means a fallback.
With `verify=True` every call does that, and a difference is an error.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.layers import autocast_to
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.per_sample.norms import Normed, rounded_inwards, wide
from sparsegrad_lab.per_sample.problem import Problem, pose
from sparsegrad_lab.per_sample.routes import Gradients, fallback_terms
from sparsegrad_lab.per_sample.terms import Term
from sparsegrad_lab.per_sample.verify import checked_rules, compare_with_loop


@torch.inference_mode(False)
def per_sample_grads(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Gradients:
    """{name: (B, *shape)} for every trainable parameter."""
    with _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify) as (problem, result):
        size, parameters, found = problem.size, problem.parameters, dict[str, Tensor]()
        # Any route needs the result's memory, and a fallback may take a third as much again.
        room = size * sum(p.nbytes for p in parameters.values()) // 3
        for rows, terms in _terms_of(problem, result, room):
            for name in [*terms]:
                count, p = len(range(size)[rows]), parameters[name]
                values = terms.pop(name).dense().reshape(count, *p.shape)
                if count == size:
                    found[name] = values
                    continue
                if name not in found:
                    found[name] = p.new_zeros(size, *p.shape)
                found[name][rows] = values
        for name, p in parameters.items():
            result[name] = found[name] if name in found else p.new_zeros(size, *p.shape)
    return result


@torch.inference_mode(False)
def per_sample_norms(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Tensor:
    """(B,): the norm of each sample's gradient, over all trainable parameters together.

    For a model in half precision it is float32, in which the norm of any finite gradient fits.
    """
    with _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify) as (problem, taken):
        like, parts = next(iter(problem.parameters.values())).real, []
        for rows, terms in _terms_of(problem, taken):
            count = len(range(problem.size)[rows])
            parts.append(
                Normed(terms).norms if terms else like.new_zeros(count, dtype=wide(like.dtype))
            )
            terms.clear()
        norms = torch.cat(parts)
        vars(norms).update(route=taken.route, reason=taken.reason)
    return norms


@torch.inference_mode(False)
def clipped_grads(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    max_norm: float,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Gradients:
    """{name: the sum of the samples' gradients, each scaled down to a norm of at most `max_norm`}.

    Clipping alone is not differential privacy: that also needs noise, and an accountant.
    """
    if isinstance(max_norm, bool) or not hasattr(max_norm, "__float__") or not max_norm > 0:
        raise ValueError(f"max_norm must be a number above 0, got {max_norm!r}")
    with _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify) as (problem, result):
        parameters, sums = problem.parameters, dict[str, Tensor]()
        for _, terms in _terms_of(problem, result):
            if not terms:
                continue
            normed = Normed(terms)
            scale = (max_norm / normed.norms).clamp_(max=1)
            while terms:  # the last layer first, releasing its factors on the way
                name, part = normed.take_sum(scale)
                sums[name] = sums[name].add_(part) if name in sums else part
        for name, p in parameters.items():
            result[name] = (
                rounded_inwards(sums[name], p.dtype).view(p.shape)
                if name in sums
                else torch.zeros_like(p)
            )
    return result


@contextmanager
def _posed(*arguments: Any, verify: bool) -> Iterator[tuple[Problem, Gradients]]:
    """Yields the checked arguments and an empty result. Autocast is off inside."""
    problem = pose(*arguments)
    with ExitStack() as stack:
        for device in problem.casts:
            stack.enter_context(autocast_to(device, None))
        if verify:
            compare_with_loop(problem)
        yield problem, Gradients()


def _terms_of(
    problem: Problem, taken: Gradients, room: int = 0
) -> Iterator[tuple[slice, dict[str, Term]]]:
    """Yields some samples with each used parameter's term. The rules give all samples at once."""
    terms, taken.reason = checked_rules(problem)
    if terms is None:
        yield from fallback_terms(problem, taken, room)
    else:
        yield slice(0, problem.size), terms
