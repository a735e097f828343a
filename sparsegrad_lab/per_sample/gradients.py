"""Per-sample gradients, their norms and their clipped sum, for any model.

Each takes `inputs` (a tensor, or a tuple of tensors), `targets` (a tensor or None) and
`loss_fn(outputs, targets)`, which returns one loss per sample. None touches `.grad` or a buffer.
The result's `.route` is "rules", "vmap" or "loop", and `.reason` says why it was not "rules".
With `verify=True` a few samples are first compared with a loop, and a difference is an error.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab.per_sample.norms import Normed, rounded_inwards, wide
from sparsegrad_lab.per_sample.problem import LossFn, Problem, pose
from sparsegrad_lab.per_sample.routes import Gradients, terms_of
from sparsegrad_lab.per_sample.verify import compare_with_loop

CHUNK_FLOATS = 2**25  # of per-sample gradients that the fallback holds at once, for norms


@torch.inference_mode(False)
def per_sample_grads(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Any,
    targets: Any,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Gradients:
    """{name: (B, *shape)} for every trainable parameter."""
    problem, result = _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify), Gradients()
    (terms,) = terms_of(problem, result, chunk=problem.size)
    for name, parameter in problem.parameters.items():
        shape = problem.size, *parameter.shape
        result[name] = (
            terms.pop(name).dense().reshape(shape) if name in terms else parameter.new_zeros(shape)
        )
    return result


@torch.inference_mode(False)
def per_sample_norms(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Any,
    targets: Any,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Tensor:
    """(B,): the norm of each sample's gradient, over all trainable parameters together.

    For a model in half precision it is float32, in which the norm of any finite gradient fits.
    """
    problem, taken = _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify), Gradients()
    norms = torch.cat(
        [_norms(terms, problem) for terms in terms_of(problem, taken, _chunk(problem))]
    )
    vars(norms).update(route=taken.route, reason=taken.reason)
    return norms


@torch.inference_mode(False)
def clipped_grads(
    model: nn.Module,
    loss_fn: LossFn,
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
    problem, result = _posed(model, loss_fn, inputs, targets, batch_dim, verify=verify), Gradients()
    parameters, sums = problem.parameters, dict[str, Tensor]()
    for terms in terms_of(problem, result, _chunk(problem)):
        if not terms:
            continue
        normed = Normed(terms)
        scale = (max_norm / normed.norms).clamp_(max=1)
        while terms:  # the last layer first, releasing its factors on the way
            name, part = normed.take_sum(scale)
            sums[name] = sums[name] + part if name in sums else part
    for name, p in parameters.items():
        result[name] = (
            rounded_inwards(sums[name], p.dtype).view(p.shape)
            if name in sums
            else torch.zeros_like(p)
        )
    return result


def _posed(*arguments: Any, verify: bool) -> Problem:
    problem = pose(*arguments)
    if verify:
        compare_with_loop(problem)
    return problem


def _chunk(problem: Problem) -> int:
    return math.ceil(CHUNK_FLOATS / (sum(p.numel() for p in problem.parameters.values()) or 1))


def _norms(terms: dict[str, Any], problem: Problem) -> Tensor:
    like = next(iter(problem.parameters.values())).real
    return Normed(terms).norms if terms else like.new_zeros(problem.size, dtype=wide(like.dtype))
