"""Per-sample gradients, their norms and their clipped sum, for any model.

Each function takes `inputs` (a tensor, a tuple of arguments or a mapping of keywords), `targets` (a
tensor or None) and `loss_fn(outputs, targets)`, which returns one loss per sample. With
`loss_fn=None`, a sample's loss is the model's own on that sample alone. No `.grad` or buffer
changes.

The result's `.route` is "rules", "vmap" or "loop", and `.reason` says why it was not "rules". The
first call on a model compares a few samples with a loop, and takes a fallback if they differ. With
`verify=True` every call does that, and a difference is an error.
"""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.per_sample.fallback import by_fallback
from sparsegrad_lab.per_sample.grad_sample import GradSamples, Norms, round_towards_zero, wide
from sparsegrad_lab.per_sample.objective import Objective, make_objective
from sparsegrad_lab.per_sample.refusals import Unsupported
from sparsegrad_lab.per_sample.verify import by_checked_rules, compare_with_loop


class Gradients(dict[str, Tensor]):
    """Maps the names of parameters to tensors, and says by which route they were found.

    From `clipped_grads` it also has each sample's loss, and its gradient's norm before clipping.
    """

    route, reason = "rules", ""
    losses: Tensor
    norms: Tensor

    def __reduce__(self) -> tuple[object, ...]:
        """It is saved as an OrderedDict, which `torch.load` accepts with its defaults."""
        attributes = {"route": self.route, "reason": self.reason} | vars(self)
        return OrderedDict, (), attributes, None, iter(self.items())


@torch.inference_mode(False)
def per_sample_grads(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: object,
    targets: Tensor | None,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Gradients:
    """Returns {name: each sample's gradient, as (B, *shape)} for every trainable parameter."""
    objective = make_objective(model, loss_fn, inputs, targets, batch_dim)
    B, parameters = objective.batch_size, objective.parameters
    result, found = Gradients(), dict[str, Tensor]()
    # Every route needs the result's memory, and vmap may take a third as much again.
    spare_bytes = B * sum(p.nbytes for p in parameters.values()) // 3
    with objective.autocast(enabled=False):
        for samples, grads, _ in _grad_samples(objective, result, verify, spare_bytes):
            for name in [*grads]:
                values = grads.pop(name).dense().reshape(len(samples), *parameters[name].shape)
                if len(samples) == B:
                    found[name] = values
                    continue
                if name not in found:
                    found[name] = values.new_zeros(B, *values.shape[1:])
                found[name][samples.start : samples.stop] = values
    for name, p in parameters.items():
        result[name] = found[name] if name in found else p.new_zeros(B, *p.shape)
    return result


@torch.inference_mode(False)
def per_sample_norms(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: object,
    targets: Tensor | None,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Tensor:
    """Returns the norm of each sample's gradient over all trainable parameters, as (B,).

    For a model in half precision it is float32, in which the norm of any finite gradient fits.
    """
    objective = make_objective(model, loss_fn, inputs, targets, batch_dim)
    result, parts = Gradients(), []
    with objective.autocast(enabled=False):
        for samples, grads, _ in _grad_samples(objective, result, verify):
            parts.append(Norms(grads).values if grads else _zeros(objective, samples))
            grads.clear()
        norms = torch.cat(parts)
    vars(norms).update(route=result.route, reason=result.reason)
    return norms


@torch.inference_mode(False)
def clipped_grads(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: object,
    targets: Tensor | None,
    max_norm: float,
    *,
    batch_dim: int = 0,
    verify: bool = False,
) -> Gradients:
    """Returns {name: the sum of the samples' gradients, each scaled down to at most `max_norm`}.

    The result's `.losses` and `.norms` have each sample's loss, and its norm before clipping.
    Clipping alone is not differential privacy: that also needs noise, and an accountant.
    """
    if isinstance(max_norm, bool) or not hasattr(max_norm, "__float__") or not max_norm > 0:
        raise ValueError(f"max_norm must be a number above 0, got {max_norm!r}")
    objective = make_objective(model, loss_fn, inputs, targets, batch_dim)
    result, sums, parts = Gradients(), dict[str, Tensor](), []
    with objective.autocast(enabled=False):
        for samples, grads, losses in _grad_samples(objective, result, verify):
            norms = Norms(grads) if grads else None
            parts.append((losses, norms.values if norms else _zeros(objective, samples)))
            scale = (max_norm / parts[-1][1]).clamp_(max=1)
            while norms and grads:  # each call takes one out, and so frees its factors
                name, part = norms.pop_weighted_sum(scale)
                sums[name] = sums[name].add_(part) if name in sums else part
        result.losses, result.norms = map(torch.cat, zip(*parts, strict=True))
    for name, p in objective.parameters.items():
        total = sums[name] if name in sums else torch.zeros_like(p)
        result[name] = round_towards_zero(total, p.dtype).view(p.shape)
    return result


def _zeros(objective: Objective, samples: range) -> Tensor:
    """Returns the norms of samples whose losses depend on no parameter."""
    like = next(iter(objective.parameters.values())).real
    return like.new_zeros(len(samples), dtype=wide(like.dtype))


def _grad_samples(
    objective: Objective, result: Gradients, verify: bool, spare_bytes: int = 0
) -> Iterator[tuple[range, GradSamples, Tensor]]:
    """Yields runs of samples with their gradients and losses, and notes the route in `result`.

    The rules give all samples at once, and a fallback a few at a time. The caller empties each
    dict as it goes, so that a gradient is freed as soon as it has been used.
    """
    if verify:
        compare_with_loop(objective)
    try:
        grads, losses = by_checked_rules(objective)
    except Unsupported as refusal:
        result.reason = refusal.reason
    else:
        yield range(objective.batch_size), grads, losses
        return
    # The fallback starts after the `except` block, whose error holds the failed attempt's tensors.
    for route, samples, grads, losses in by_fallback(objective, spare_bytes):
        result.route = route
        yield samples, grads, losses
