"""`verify=True`: the answer for a few samples, beside that of a loop.

It finds what following the batch cannot: a model that uses the batch's size, a sample's place in
it, or a Python number taken from the whole batch.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._layers import autocast_dtype
from sparsegrad_lab._ops import facts
from sparsegrad_lab._state import private_rng
from sparsegrad_lab._torch_private import OpWatcher, tree_map
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.per_sample.fallback import by_loop
from sparsegrad_lab.per_sample.norms import one_sample, scaled_norm, wide
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.routes import try_rules

# A batch and a loop draw different numbers, so both are given these. Dropout then keeps all.
CONSTANTS = {"bernoulli": 1, "uniform": 0.75, "rand": 0.75, "normal": 0.5, "randn": 0.5}


class _NoChance(OpWatcher):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = facts(op).name.removesuffix("_").removesuffix("_like")
        if name == "native_dropout":
            args = *args[:2], False
        result = op(*args, **(kwargs or {}))
        return result.fill_(CONSTANTS[name]) if name in CONSTANTS else result


def compare_with_loop(problem: Problem) -> None:
    samples = sorted({0, 1, problem.size // 2, problem.size - 1})
    with Undo() as undo, undo:
        undo.enter(private_rng())
        undo.push(_NoChance())
        terms = try_rules(problem)[0] if problem.size > 1 else None
        if terms is not None:  # the other routes do run the model on one sample at a time
            _compare(problem, terms, samples)


def _looped(problem: Problem, samples: list[int]) -> dict[str, Tensor]:
    each = [gradients for gradients, _ in by_loop(problem, samples)]
    return {
        name: torch.stack([g.get(name, torch.zeros_like(p)).flatten() for g in each]).to(
            wide(p.dtype)
        )
        for name, p in problem.parameters.items()
        if p.numel()
    }


def _compare(problem: Problem, found: dict[str, Any], samples: list[int]) -> None:
    exact, noise = _looped(problem, samples), None
    whole = scaled_norm(torch.stack([scaled_norm(g.T) for g in exact.values()]))
    for name, right in exact.items():
        ours = torch.stack([one_sample(found[name], b) for b in samples]) if name in found else 0
        errors, norms = scaled_norm((ours - right).T), scaled_norm(right.T)
        allowed = _epsilon(problem.parameters[name]) ** (1 / 3) * (norms + whole / 100)
        if (errors > allowed).any():
            noise = noise or _noise(problem, samples, exact)
            for i in (errors > allowed + noise[name]).nonzero()[:, 0].tolist():
                raise RuntimeError(
                    f"The gradient of {name!r} for sample {samples[i]} differs from that of the "
                    f"sample on its own, by {errors[i]:.3g} in a norm of {norms[i]:.3g}. Does the "
                    "model or loss_fn use the batch's size (`len(x)`), a sample's place in it, or "
                    "a Python number taken from all of it (`x.max().item()`)?"
                )


def _noise(problem: Problem, samples: list[int], exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """What rounding in the outputs can do. Where the model fits its targets, that is everything."""
    again = _looped(problem, samples)
    if not all(torch.allclose(g, exact[name], 1e-3) for name, g in again.items()):
        raise ValueError(
            "verify=True cannot hold the random numbers of this model or loss still; pass them as "
            "an input, or use verify=False"
        )

    def nudged(y: Any) -> Any:
        is_real = isinstance(y, Tensor) and y.is_floating_point()
        return y * (1 + 4 * _epsilon(y)) if is_real else y

    def loss_fn(outputs: Any, targets: Any) -> Tensor:
        return problem.loss(tree_map(nudged, outputs), targets, 1).reshape(1)

    moved = _looped(replace(problem, loss_fn=loss_fn), samples)
    return {name: 4 * scaled_norm((g - exact[name]).T) for name, g in moved.items()}


def _epsilon(like: Tensor) -> float:
    """Of the coarsest dtype in use."""
    cast = autocast_dtype(like.device.type) or like.dtype
    return float(max(torch.finfo(cast).eps, torch.finfo(like.dtype).eps))
