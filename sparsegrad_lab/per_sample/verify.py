"""The answer of the rules for a few samples, beside that of a loop.

This finds what following the batch cannot: a model that uses the batch's size, or a sample's place
in it. It is done once for each model and loss, and again when they run ops that they have not run
before, as after a warm-up or in another branch. With `verify=True` it is done in every call.
"""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sparsegrad_lab._internal.ops import facts
from sparsegrad_lab._internal.state import (
    WeakIdDict,
    private_rng,
    random_state,
    set_random_state,
)
from sparsegrad_lab._internal.torch_private import DispatchMode, tree_map
from sparsegrad_lab.per_sample.fallback import by_loop
from sparsegrad_lab.per_sample.norms import one_sample, scaled_norm, wide
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.routes import try_rules
from sparsegrad_lab.per_sample.terms import Term

# A batch and a loop draw different numbers, so both are given these. Dropout then keeps all.
CONSTANTS = {"bernoulli": 1, "uniform": 0.75, "rand": 0.75, "normal": 0.5, "randn": 0.5}
SKETCH = 256  # entries of each gradient that are compared, beside its norm
RANDOM = "the random numbers of this model or loss cannot be held still for a check against a loop"

Sketches = dict[str, Tensor]  # for each parameter, a row for each of the samples that are compared
# For each model and way of using it: the path that has been checked, or why the rules are wrong.
_verdicts: WeakIdDict[dict[Any, set[Any] | str]] = WeakIdDict()


class _NoChance(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = facts(op).name.removesuffix("_").removesuffix("_like")
        if name == "native_dropout":
            args = *args[:2], False
        result = op(*args, **(kwargs or {}))
        return result.fill_(CONSTANTS[name]) if name in CONSTANTS else result


def checked_rules(problem: Problem) -> tuple[dict[str, Term] | None, str]:
    """Returns the rules' terms, or None and the reason why a fallback is needed."""
    if problem.size < 2:
        return try_rules(problem)
    verdicts, usage = _verdicts.get(problem.model) or {}, _usage(problem)
    if isinstance(known := verdicts.get(usage, set()), str):
        return None, known
    if known:
        state = random_state()
        terms, reason = try_rules(problem)
        if terms is None or _path(problem) <= known:
            return terms, reason
        del terms  # the check needs their memory
        set_random_state(state)
    checked, found, reason = _by_rules(replace(problem, is_new=True))
    if found is None:
        return None, reason
    with suppress(Exception):  # what needs the whole batch has no loop to differ from
        reason = _difference(checked, found)
    terms, refusal = (None, reason) if reason else try_rules(problem)
    if reason or any(sketch.any() for sketch in found.values()):  # zeros prove nothing
        _verdicts[problem.model] = verdicts | {usage: reason or known | _path(problem)}
    return terms, refusal


def compare_with_loop(problem: Problem) -> None:
    """Raise if the rules and the loop differ. The other routes do run one sample at a time."""
    if problem.size < 2:
        return
    problem, found, _ = _by_rules(problem)
    difference = "" if found is None else _difference(problem, found)
    if difference == RANDOM:
        raise ValueError(
            "verify=True cannot hold the random numbers of this model or loss still; pass them as "
            "an input, or use verify=False"
        )
    if difference:
        raise RuntimeError(difference)


def _path(problem: Problem) -> set[tuple[str, ...]]:
    """Returns each op with the two before it. A longer loop adds nothing, but new code does."""
    return {*zip(["", "", *problem.ops], ["", *problem.ops], [*problem.ops, ""], strict=False)}


def _usage(problem: Problem) -> tuple[Any, ...]:
    """Returns the key of a cached verdict. Functions with the same code count as one loss."""
    function = getattr(problem.loss_fn, "func", problem.loss_fn)
    loss = getattr(function, "__code__", type(function))
    return loss, problem.batch_dim, problem.model.training, *problem.parameters


def _samples(problem: Problem) -> list[int]:
    return sorted({0, 1, problem.size // 2, problem.size - 1})


def _sketch(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    """Returns the norm and some entries, since whole gradients would take too much memory."""
    step, dtype = parameter.numel() // SKETCH | 1, wide(parameter.dtype)
    if gradient is None:
        return parameter.new_zeros(1 + len(range(0, parameter.numel(), step)), dtype=dtype)
    norm = vector_norm(gradient, dtype=dtype).nan_to_num(posinf=0)
    return torch.cat([norm[None], gradient.flatten()[::step]])


def _by_rules(problem: Problem) -> tuple[Problem, Sketches | None, str]:
    """Returns the problem as it was run, and its sketches or else the reason for a fallback."""
    if problem.casts:
        with suppress(RuntimeError):  # without autocast's rounding, smaller differences show
            return _by_rules(replace(problem, casts={}))
    with ExitStack() as stack:
        stack.enter_context(private_rng())
        stack.enter_context(_NoChance())
        terms, refusal = try_rules(replace(problem, ops=[]))
    if terms is None:
        return problem, None, refusal
    found = {}
    for name, p in reversed(problem.parameters.items()):
        term = terms.pop(name, None)
        found[name] = torch.stack(
            [_sketch(term and one_sample(term, b), p) for b in _samples(problem)]
        )
    return problem, found, ""


def _by_loop(problem: Problem, seed: int = 0) -> Sketches:
    with ExitStack() as stack:
        stack.enter_context(private_rng(seed))
        stack.enter_context(_NoChance())
        each = [
            [_sketch(gradients.pop(name, None), p) for name, p in problem.parameters.items()]
            for gradients, _ in by_loop(problem, _samples(problem))
        ]
    return dict(zip(problem.parameters, map(torch.stack, zip(*each, strict=True)), strict=True))


def _difference(problem: Problem, found: Sketches) -> str:
    """Describes the first gradient that differs from the loop's. Returns "" if none does."""
    exact, noise = _by_loop(problem), None
    whole = scaled_norm(torch.stack([scaled_norm(g.T) for g in exact.values()]))
    for name, right in exact.items():
        errors, norms = scaled_norm((found[name] - right).T), scaled_norm(right.T)
        allowed = _epsilon(problem, problem.parameters[name]) ** (1 / 3) * (norms + whole / 100)
        if not (errors > allowed).any():
            continue
        if noise is None:
            again = _by_loop(problem, seed=1)
            if not all(torch.allclose(g, exact[n], 1e-3) for n, g in again.items()):
                return RANDOM
            noise = _by_loop(_nudged(problem))
        excess = errors - scaled_norm((noise[name] - right).T) * 4
        # Rounding can tip one sample's ReLU or maximum over, so one alone must differ by more.
        if (excess > allowed).sum() > 1 or (
            excess > (10 * allowed).minimum(norms / 4 + allowed)
        ).any():
            i = int((excess - allowed).argmax())
            return (
                f"The gradient of {name!r} for sample {_samples(problem)[i]} differs from that of "
                f"the sample on its own, by {errors[i]:.3g} in a norm of {norms[i]:.3g}. Does the "
                "model or loss_fn use the batch's size (`len(x)`), a sample's place in it, or a "
                "Python number taken from all of it (`x.max().item()`)?"
            )
    return ""


def _nudged(problem: Problem) -> Problem:
    """Adds rounding errors to the outputs. They matter where outputs are close to targets."""

    def nudged(y: Any) -> Any:
        is_real = isinstance(y, Tensor) and y.is_floating_point()
        return y * (1 + 4 * _epsilon(problem, y)) if is_real else y

    def loss_fn(outputs: Any, targets: Any) -> Tensor:
        return problem.loss_fn(tree_map(nudged, outputs), targets).reshape(1)

    return replace(problem, loss_fn=loss_fn)


def _epsilon(problem: Problem, like: Tensor) -> float:
    """The relative rounding error of the coarsest dtype in use."""
    return float(max(torch.finfo(dtype).eps for dtype in (like.dtype, *problem.casts.values())))
