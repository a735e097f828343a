"""Per-sample gradients, their norms and their clipped sum, for any model.

Each takes `inputs` (a tensor, or a tuple of tensors), `targets` (a tensor or None) and
`loss_fn(outputs, targets)`, which returns one loss per sample. None touches `.grad` or a buffer.
The result's `.route` is "rules", "vmap" or "loop", and `.reason` says why it was not "rules".
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._state import scratch_buffers
from sparsegrad_lab.per_sample.axes import InputOverwritten
from sparsegrad_lab.per_sample.expanded import ExpandedWeight, Session
from sparsegrad_lab.per_sample.fallback import by_loop, by_vmap, differentiate, leaves_of
from sparsegrad_lab.per_sample.problem import LossFn, Problem, pose
from sparsegrad_lab.per_sample.refusals import STRAY, Unsupported
from sparsegrad_lab.per_sample.terms import Dense, Term, combine, compact

CHUNK_FLOATS = 2**25  # of per-sample gradients that the fallback holds at once, for norms


class Gradients(dict[str, Tensor]):
    """{parameter name: tensor}, with the route that was taken."""

    route, reason = "rules", ""


def per_sample_grads(
    model: nn.Module, loss_fn: LossFn, inputs: Any, targets: Any, *, batch_dim: int = 0
) -> Gradients:
    """{name: (B, *shape)} for every trainable parameter."""
    problem, result = pose(model, loss_fn, inputs, targets, batch_dim), Gradients()
    (terms,) = _terms(problem, result, chunk=problem.size)
    for name, parameter in problem.parameters.items():
        shape = problem.size, *parameter.shape
        result[name] = (
            terms.pop(name).dense().reshape(shape) if name in terms else parameter.new_zeros(shape)
        )
    return result


def per_sample_norms(
    model: nn.Module, loss_fn: LossFn, inputs: Any, targets: Any, *, batch_dim: int = 0
) -> Tensor:
    """(B,): the norm of each sample's gradient, over all trainable parameters together."""
    problem, taken = pose(model, loss_fn, inputs, targets, batch_dim), Gradients()
    norms = torch.cat([_norms(terms, problem) for terms in _terms(problem, taken)])
    vars(norms).update(route=taken.route, reason=taken.reason)
    return norms


def clipped_grads(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Any,
    targets: Any,
    max_norm: float,
    *,
    batch_dim: int = 0,
) -> Gradients:
    """{name: the sum of the samples' gradients, each scaled down to a norm of at most `max_norm`}.

    Clipping alone is not differential privacy: that also needs noise, and an accountant.
    """
    if isinstance(max_norm, bool) or not hasattr(max_norm, "__float__") or not max_norm > 0:
        raise ValueError(f"max_norm must be a number above 0, got {max_norm!r}")
    problem, result = pose(model, loss_fn, inputs, targets, batch_dim), Gradients()
    parameters, sums = problem.parameters, dict[str, Tensor]()
    for terms in _terms(problem, result):
        scale = (max_norm / _norms(terms, problem)).clamp_(max=1)
        while terms:  # the last layer first, releasing its factors on the way
            name, term = terms.popitem()
            part = term.weighted_sum(scale.to(parameters[name].dtype)).reshape(
                parameters[name].shape
            )
            sums[name] = sums[name] + part if name in sums else part
    result.update({n: sums[n] if n in sums else torch.zeros_like(p) for n, p in parameters.items()})
    return result


def _norms(terms: dict[str, Term], problem: Problem) -> Tensor:
    if not terms:
        return next(iter(problem.parameters.values())).new_zeros(problem.size)
    return torch.stack([term.squared_norms() for term in terms.values()]).sum(0).sqrt()


def _terms(
    problem: Problem, taken: Gradients, chunk: int | None = None
) -> Iterator[dict[str, Term]]:
    """Each used parameter's term, for all samples at once or for one chunk after another."""
    try:
        terms = _try_rules(problem)
    except Unsupported as error:
        taken.route, taken.reason = "vmap", error.args[0]
    else:
        yield terms
        return
    chunk = chunk or math.ceil(CHUNK_FLOATS / sum(p.numel() for p in problem.parameters.values()))
    for first in range(0, problem.size, chunk):
        gradients = None
        if taken.route == "vmap":
            try:
                gradients = by_vmap(problem, first, chunk)
            except Exception:  # if the model itself is at fault, the loop will say so
                taken.route = "loop"
        with torch.enable_grad():
            gradients = gradients or by_loop(problem, first, chunk)
        yield {name: Dense(values) for name, values in gradients.items()}


def _by_rules(problem: Problem, inputs: tuple[Tensor, ...]) -> dict[str, Term]:
    uses: dict[Tensor, list[Term]] = defaultdict(list)
    size, targets = problem.size, problem.targets
    session = Session(
        problem.model, size, problem.batch_dim, lambda p, term, _: uses[p].append(compact(term))
    )
    session.tracker.read_only = [x.untyped_storage() for x in problem.inputs if not x.is_sparse]
    with scratch_buffers(problem.model), session.active(), torch.enable_grad():
        outputs = problem.model(*inputs)
        if targets is not None and size > 1 and targets.numel():
            targets = session.tracker.enter(targets, problem.target_dim)
        session.depth += 1  # the loss is held to the model's standards
        losses = problem.losses(outputs, targets, size)
        if losses.requires_grad:
            session.axis(losses, "the loss")
            if not session.tracker.may_replay:
                session.tracking.close()  # nothing is left to follow, and watching is slow
            if (leaves := leaves_of(losses)) is None:
                with session.guarded():
                    differentiate(losses.sum(), [])
            elif any(isinstance(t, ExpandedWeight) or t in session.wrappers for t in leaves):
                raise Unsupported(STRAY)
            else:
                torch.autograd.grad(losses.sum(), session.anchor, allow_unused=True)
    return {name: combine(uses[p]) for name, p in problem.parameters.items() if p in uses}


def _try_rules(problem: Problem) -> dict[str, Term]:
    """The fallback may need the inputs again, so a model that overwrites them is given copies."""
    if problem.size > 1:
        with suppress(InputOverwritten):
            return _by_rules(problem, tuple(x.detach() for x in problem.inputs))
    return _by_rules(problem, tuple(x.clone() for x in problem.inputs)) if problem.size else {}
