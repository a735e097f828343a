"""`verify=True`: the answer for a few samples, beside that of a loop.

It finds what following the batch cannot: a model that uses the batch's size, a sample's place in
it, or a Python number taken from the whole batch.
"""

import torch
from torch import Tensor

from sparsegrad_lab._state import mode, private_rng, random_state
from sparsegrad_lab.per_sample.fallback import by_loop
from sparsegrad_lab.per_sample.norms import Normed, scaled_norm, wide
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.routes import Gradients, terms_of


def compare_with_loop(problem: Problem) -> None:
    """Two runs draw different random numbers, so a model that draws any is put in eval mode."""
    with private_rng(), torch.enable_grad():
        if problem.size == 0 or _agrees(problem):
            return
        with mode(problem.model, training=False):
            if _agrees(problem):
                return
    raise ValueError(
        "verify=True needs a model and a loss that draw no random numbers in evaluation mode; "
        "pass the noise as an input, or use verify=False"
    )


def _agrees(problem: Problem) -> bool:
    """False if random numbers leave that open. A difference is an error."""
    samples, before = sorted({0, problem.size // 2, problem.size - 1}), random_state()
    exact = by_loop(problem.only(samples), 0, len(samples))
    if random_state() != before:
        return False
    taken = Gradients()
    found = {name: Normed(t) for name, t in next(terms_of(problem, taken, len(samples))).items()}
    if taken.route != "rules":  # the others do run the model on one sample at a time
        return True
    for i, b in enumerate(samples):
        right = {name: each[i].flatten().to(wide(each.dtype)) for name, each in exact.items()}
        whole = scaled_norm(torch.cat([*right.values()]))
        for name, values in right.items():
            error = (found[name].sample(b) if name in found else 0) - values
            if error.numel() and scaled_norm(error) > _tolerance(exact[name]) * (
                scaled_norm(values) + whole / 100
            ):
                raise RuntimeError(
                    f"The gradient of {name!r} for sample {b} differs from that of the sample on "
                    f"its own, by {scaled_norm(error):.3g} in a norm of {scaled_norm(values):.3g}. "
                    "Does the model or loss_fn use the batch's size (`len(x)`), a sample's place "
                    "in it, or a Python number taken from all of it (`x.max().item()`)?"
                )
    return True


def _tolerance(like: Tensor) -> float:
    """A third of the digits of the coarsest dtype in use."""
    device = like.device.type
    cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype
    return float(max(torch.finfo(cast).eps, torch.finfo(like.dtype).eps) ** (1 / 3))
