"""Comparing the rules with a loop, on a few samples.

This finds what following the batch cannot: a model that uses the batch's size, or a sample's place
in it. It is done once for each model and loss, and again when they run ops that they have not run
before, as after a warm-up or in another branch. With `verify=True` it is done in every call.

Whole gradients would take too much memory, so we compare *sketches*. A sketch is a gradient's norm
followed by a few hundred of its entries.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sparsegrad_lab._internal.ops import Args, Kwargs, facts
from sparsegrad_lab._internal.state import WeakIdDict, private_rng, random_state, set_random_state
from sparsegrad_lab._internal.torch_private import DispatchMode, OpOverload, tree_map
from sparsegrad_lab.per_sample.fallback import by_loop
from sparsegrad_lab.per_sample.grad_sample import GradSamples, one_sample, safe_norm, wide
from sparsegrad_lab.per_sample.objective import Objective
from sparsegrad_lab.per_sample.one_pass import by_rules
from sparsegrad_lab.per_sample.refusals import Unsupported

SKETCH_SIZE = 256
# A batch and a loop would draw different numbers, so both are given these. Dropout then keeps all.
CONSTANTS = {"bernoulli": 1, "uniform": 0.75, "rand": 0.75, "normal": 0.5, "randn": 0.5}
RANDOM = "the random numbers of this model or loss cannot be fixed for a check against a loop"

Sketches = dict[str, Tensor]  # for each parameter, one row for each sample that is compared
OpTriples = set[tuple[str, ...]]  # each op's name, with those of the two ops before it


class Verdict(NamedTuple):
    """What the comparisons with a loop have shown so far. At first, both fields are empty."""

    checked: frozenset[tuple[str, ...]] = frozenset()  # the op triples that agreed with the loop
    difference: str = ""  # how the rules differed from it


_verdicts: WeakIdDict[dict[tuple[object, ...], Verdict]] = WeakIdDict()  # by model, and `_usage`


def by_checked_rules(objective: Objective) -> tuple[GradSamples, Tensor]:
    """Returns the rules' gradients and losses, compared with a loop unless that was done before.

    It raises `Unsupported` if the rules do not hold, or if they differ from the loop.
    """
    if objective.batch_size < 2:
        return by_rules(objective)[:2]
    verdicts, usage = _verdicts.get(objective.model) or {}, _usage(objective)
    checked, difference = verdicts.get(usage, Verdict())
    if difference:
        raise Unsupported(difference)
    if checked:
        state = random_state()
        grads, losses, ops = by_rules(objective)
        if _triples(ops) <= checked:
            return grads, losses
        del grads  # the comparison needs their memory
        set_random_state(state)

    as_run, sketches = _sketch_rules(objective, guard_numbers=True)
    # If the loop fails, as for a model that needs the whole batch, the rules count as checked.
    with suppress(Exception):
        difference = _difference_from_loop(as_run, sketches)
    if difference:
        _verdicts[objective.model] = verdicts | {usage: Verdict(difference=difference)}
        raise Unsupported(difference)
    grads, losses, ops = by_rules(objective)
    if any(sketch.any() for sketch in sketches.values()):  # gradients of zero prove nothing
        _verdicts[objective.model] = verdicts | {usage: Verdict(checked | _triples(ops))}
    return grads, losses


def compare_with_loop(objective: Objective) -> None:
    """Raises an error if the rules hold, but differ from a loop. This is `verify=True`."""
    if objective.batch_size < 2:
        return
    try:
        as_run, sketches = _sketch_rules(objective, guard_numbers=False)
    except Unsupported:
        return  # the fallback does run one sample at a time
    difference = _difference_from_loop(as_run, sketches)
    if difference == RANDOM:
        raise ValueError(
            "verify=True needs the same random numbers in every run, but cannot fix those that "
            "this model or loss draws; pass them as an input, or use verify=False"
        )
    if difference:
        raise RuntimeError(difference)


def _usage(objective: Objective) -> tuple[object, ...]:
    """Returns the key of a verdict. Functions with the same code count as one loss."""
    function = getattr(objective.loss_fn, "func", objective.loss_fn)
    loss = getattr(function, "__code__", type(function))
    return loss, objective.batch_dim, objective.model.training, *objective.parameters


def _triples(ops: list[str]) -> OpTriples:
    """Returns each op with the two before it. A longer loop adds none, but new code does."""
    return {*zip(["", "", *ops], ["", *ops], [*ops, ""], strict=False)}


class _ConstantNoise(DispatchMode):
    """Puts `CONSTANTS` in the place of random numbers."""

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = facts(op).name.removesuffix("_").removesuffix("_like")
        if name == "native_dropout":
            args = *args[:2], False
        result = op(*args, **(kwargs or {}))
        return result.fill_(CONSTANTS[name]) if name in CONSTANTS else result


def _compared_samples(objective: Objective) -> Sequence[int]:
    return sorted({0, 1, objective.batch_size // 2, objective.batch_size - 1})


def _sketch(objective: Objective, grads: GradSamples, rows: Sequence[int]) -> Sketches:
    """Returns the sketches of these rows of the gradients, and empties `grads` on the way."""

    def of_vector(values: Tensor) -> Tensor:
        step = len(values) // SKETCH_SIZE | 1
        return torch.cat([vector_norm(values).nan_to_num(posinf=0)[None], values[::step]])

    sketches = {}
    for name, p in reversed(objective.parameters.items()):
        grad, zeros = grads.pop(name, None), p.new_zeros((), dtype=wide(p.dtype)).expand(p.numel())
        vectors = (zeros if grad is None else one_sample(grad, row) for row in rows)
        sketches[name] = torch.stack([*map(of_vector, vectors)])
    return sketches


def _sketch_rules(objective: Objective, *, guard_numbers: bool) -> tuple[Objective, Sketches]:
    """Returns the objective as it was run, and the sketches of what the rules find for it."""
    if objective.casts:
        try:  # without autocast's rounding, smaller differences show
            return _sketch_rules(replace(objective, casts={}), guard_numbers=guard_numbers)
        except RuntimeError as error:  # the model may only run under autocast
            if isinstance(error, Unsupported):
                raise
    with private_rng(), _ConstantNoise():
        grads, *_ = by_rules(objective, guard_numbers=guard_numbers)
    return objective, _sketch(objective, grads, _compared_samples(objective))


def _sketch_loop(objective: Objective, seed: int = 0) -> Sketches:
    """Returns the sketches of what a loop over the compared samples finds."""
    with private_rng(seed), _ConstantNoise():
        loop = by_loop(objective, _compared_samples(objective))
        each = [_sketch(objective, grads, [0]) for grads, *_ in loop]
    return {name: torch.cat([one[name] for one in each]) for name in objective.parameters}


def _difference_from_loop(objective: Objective, sketches: Sketches) -> str:
    """Describes the first gradient that differs from the loop's. Returns "" if none does."""
    loop, nudged = _sketch_loop(objective), None
    total_norms = safe_norm(torch.stack([safe_norm(rows.T) for rows in loop.values()]))
    for name, expected in loop.items():
        errors, norms = safe_norm((sketches[name] - expected).T), safe_norm(expected.T)
        tolerance = _epsilon(objective, objective.parameters[name]) ** (1 / 3)
        allowed = tolerance * (norms + total_norms / 100)
        if not (errors > allowed).any():
            continue
        # Before we blame the rules, we see what chance and rounding do to the loop itself.
        if nudged is None:
            again = _sketch_loop(objective, seed=1)
            if not all(torch.allclose(again[key], loop[key], 1e-3) for key in loop):
                return RANDOM
            nudged = _sketch_loop(_with_rounding_errors(objective))
        excess = errors - 4 * safe_norm((nudged[name] - expected).T)
        # Rounding can tip one sample's ReLU or maximum over, so one alone must differ by more.
        allowed_alone = (10 * allowed).minimum(norms / 4 + allowed)
        if (excess > allowed).sum() > 1 or (excess > allowed_alone).any():
            i = int((excess - allowed).argmax())
            return (
                f"The gradient of {name!r} for sample {_compared_samples(objective)[i]} differs "
                f"from that of the sample on its own, by {errors[i]:.3g} where the norm is "
                f"{norms[i]:.3g}. Does the model or loss_fn use the batch's size (`len(x)`), a "
                "sample's place in it, or a Python number taken from all of it (`x.max().item()`)?"
            )
    return ""


def _with_rounding_errors(objective: Objective) -> Objective:
    """Returns the objective with its outputs nudged, which matters if they are near the targets."""

    def nudge(y: object) -> object:
        if isinstance(y, Tensor) and y.is_floating_point():
            return y * (1 + 4 * _epsilon(objective, y))
        return y

    def loss_fn(outputs: object, targets: Tensor | None) -> Tensor:
        return objective.loss_fn(tree_map(nudge, outputs), targets).reshape(1)

    return replace(objective, loss_fn=loss_fn)


def _epsilon(objective: Objective, like: Tensor) -> float:
    """Returns the relative rounding error of the coarsest dtype in use."""
    return float(max(torch.finfo(dtype).eps for dtype in (like.dtype, *objective.casts.values())))
