"""The "rules" route: every sample's gradient from one forward and one backward pass.

We run the model with its weights expanded (see `session`), and call backward on the sum of the
samples' losses. Each use of a weight then hands us its per-sample gradients, which we add up.

A model may return its own loss, as one scalar tensor for the batch. That is not the mean of the
samples' own losses if, say, padding gives them unequal counts of tokens. So the `Tracker`, which
sees every op, notes those that made it: the ones that reduce the batch to a scalar, and the
arithmetic on such scalars. We run them again, with every reduction kept within its sample.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from sparsegrad_lab import batches
from sparsegrad_lab._internal import state
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import ELEMENTWISE, facts, leaves_among, nodes_under
from sparsegrad_lab._internal.torch_private import tensors_in, version
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.axes import InputOverwritten, Tracker
from sparsegrad_lab.per_sample.expanded import ExpandedWeight
from sparsegrad_lab.per_sample.fallback import differentiate, has_reentrant_checkpoint
from sparsegrad_lab.per_sample.grad_sample import Dense, GradSample, GradSamples, combine, compact
from sparsegrad_lab.per_sample.objective import Objective
from sparsegrad_lab.per_sample.refusals import Unsupported
from sparsegrad_lab.per_sample.session import Session

Found = tuple[GradSamples, Tensor, list[str]]
NONE, MEAN, SUM = range(3)  # the `reduction` of torch's primitive losses
_refused: state.WeakIdDict[bool] = state.WeakIdDict()  # the models whose last call was refused


def by_rules(objective: Objective, *, guard_numbers: bool = False) -> Found:
    """Returns the per-sample gradients and losses, and the names of the ops that ran.

    It raises `Unsupported` if the rules do not hold. With `guard_numbers` it also refuses Python
    numbers that are taken from the batch, as by `item()`, which is too slow to do in every call.
    """
    B, rng = objective.batch_size, state.random_state()
    try:
        if _refused.pop(objective.model) and B > 2:
            _refuse_early(objective, guard_numbers)
        # A fallback may need the inputs again, so they must not be overwritten. We first try
        # without copying them. If the model is about to write to one, we start again on copies.
        # One sample is not tracked, and so is always copied.
        if B > 1:
            with suppress(InputOverwritten):
                return _run(objective, guard_numbers, read_only=batches.tensors(objective.inputs))
        return _run(objective.take(0, B), guard_numbers) if B else ({}, torch.zeros(0), [])
    except RuntimeError as error:
        if (reason := _reason_for_refusal(error)) is None:
            raise
    _refused[objective.model] = True
    state.set_random_state(rng)  # the fallback draws the same numbers, however far this came
    raise Unsupported(reason)


def _reason_for_refusal(error: BaseException | None) -> str | None:
    """Returns the reason if the error is a refusal, even one that a checkpoint has wrapped."""
    while error is not None and not isinstance(error, Unsupported):
        error = error.__cause__
    return None if error is None else error.reason


def _refuse_early(objective: Objective, guard_numbers: bool) -> None:
    """Looks for a refusal in a forward pass on two samples, which saves nothing for backward.

    A refusal that comes late has cost the memory of the whole batch, where a loop needs that of
    one sample. So a model that was refused once is first tried in this cheap way.
    """
    unpack = refusals.refusing_hook(refusals.INNER_BACKWARD)
    try:
        with state.private_rng(), saved_tensors_hooks(lambda _: None, unpack):
            _run(objective.take(0, 2), guard_numbers, backward=False)
    except Exception as error:  # any other error may only mean that it needs the whole batch
        if _reason_for_refusal(error) is not None:
            raise


def _run(
    objective: Objective,
    guard_numbers: bool,
    read_only: Iterable[Tensor] = (),
    backward: bool = True,
) -> Found:
    """Runs the forward and the backward pass, and returns what `by_rules` does."""
    uses, ops = defaultdict[Tensor, list[GradSample]](list), list[str]()

    def collect(parameter: Tensor, grad: GradSample, _: int) -> None:
        grads = uses[parameter]
        grads.append(compact(grad))
        if isinstance(grads[0], Dense) or isinstance(grads[-1], Dense):
            grads[:] = [combine(grads)]  # at once, since a weight may have many uses

    session = Session(objective.model, objective.batch_size, objective.batch_dim, collect)
    tracker = session.tracker
    tracker.ops = ops
    tracker.read_only = [x.untyped_storage() for x in read_only if not x.is_sparse]
    guard = refusals.NumberGuard(tracker) if guard_numbers else nullcontext()
    with state.untouched(objective.model), session.expanded(), guard:
        hooks_before = private.hooks_registered()
        losses = _forward(objective, session)
        if losses.requires_grad:
            nodes = _checked_graph(session, losses)
            if backward:
                _backward(session, losses, nodes, private.hooks_registered() != hooks_before)
    used = [(name, p) for name, p in objective.parameters.items() if p in uses]
    return {name: combine(uses.pop(p)) for name, p in used}, losses.detach().reshape(-1), ops


def _forward(objective: Objective, session: Session) -> Tensor:
    """Returns each sample's loss. `loss_fn` counts as a part of the model, and is tracked too."""
    tracker, B, targets = session.tracker, objective.batch_size, objective.targets
    inputs = batches.each_tensor(lambda x: session.as_batch(x.detach()), objective.inputs)
    if targets is not None and B > 1 and targets.numel():
        targets = tracker.enter(targets, objective.target_dim)
    session.depth, tracker.in_forward = 1, True
    tracker.notes_scalars = isinstance(objective.loss_fn, batches.DefaultLoss)
    with session.tracking():
        losses = replace(objective, inputs=inputs, targets=targets).losses()
        tracker.notes_scalars = False
        if not losses.dim() and B > 1:
            losses, _ = _split_by_sample(tracker, losses)
    tracker.in_forward = False
    tracker.scalars.clear()  # which frees the model's outputs
    return losses


def _checked_graph(session: Session, losses: Tensor) -> set[Node]:
    """Returns the nodes under the losses. It refuses mixed samples, and weights no rule saw."""
    session.batch_axis(losses, "the loss")
    nodes = nodes_under([losses.grad_fn])
    for leaf in (losses, *leaves_among(nodes)):
        if isinstance(leaf, ExpandedWeight) or leaf in session.weights:
            raise Unsupported(refusals.OUTSIDE_ANY_RULE)
    return nodes


def _backward(session: Session, losses: Tensor, nodes: set[Node], has_hooks: bool) -> None:
    """Runs the backward pass, in which each use of a weight calls the session's `collect`."""
    # Tracking is slow, and backward needs it only if it may run the user's Python code.
    custom = {*filter(session.is_custom_function, nodes)}
    with session.tracking() if custom or has_hooks or session.tracker.may_replay else nullcontext():
        with state.replaced(vars(session.tracker), "ops", None):  # It is no op of the model.
            total = losses.sum()
        if has_reentrant_checkpoint(custom):
            with session.guarded():  # since `_checked_graph` could not look inside the checkpoint
                differentiate(total, [], nodes, retain=False)
        else:  # the result is of no use: we only want every `_Capture.backward` to run
            torch.autograd.grad(total, session.dummy_leaf, allow_unused=True)


def _split_by_sample(tracker: Tracker, scalar: Tensor) -> tuple[Tensor, bool]:
    """Returns what a scalar would be for each sample alone, and whether it is a sum over them."""
    op, args, kwargs, versions = tracker.scalars.get(scalar) or (None, (), {}, [])
    was_changed = version(scalar) or versions != [*map(version, tensors_in(args))]
    is_custom = isinstance(scalar.grad_fn, BackwardCFunction)
    if op is None or was_changed or is_custom or private.gradient_hooks(scalar)[0]:
        raise Unsupported("the model's own loss cannot be split by sample")
    name, names = facts(op).name, private.argument_names(op)
    if name in ("sum", "mean") and not args[0].dim():
        return _split_by_sample(tracker, args[0])
    if name in ("sum", "mean"):
        return _reduce_each(tracker, args[0].to(scalar.dtype), mean=name == "mean"), name == "sum"

    if "reduction" in names and args[0].dim():  # one of torch's losses
        given = dict(zip(names[1:], args[1:], strict=False)) | kwargs
        is_mean = given.get("reduction", MEAN) == MEAN
        unreduced = tensors_in([op(args[0], **given | {"reduction": NONE})])[0]
        if not (is_mean and name.startswith("nll_loss")):
            return _reduce_each(tracker, unreduced, mean=is_mean), not is_mean
        # Cross-entropy divides by the weight of the targets that it does not ignore.
        counts = given["target"] != given["ignore_index"]
        if given["weight"] is not None:
            counts = counts * given["weight"][given["target"] * counts]
        total = _reduce_each(tracker, counts + torch.zeros_like(unreduced), mean=False)
        return _reduce_each(tracker, unreduced, mean=False) / total.where(total != 0, 1), False

    if facts(op).mixing != ELEMENTWISE:
        raise Unsupported(f"the model's own loss comes after {name}, which may mix samples")
    operands, are_sums = [*args], []
    for i, x in enumerate(args):
        if isinstance(x, Tensor) and tracker.locate(x):
            operands[i], is_sum = _split_by_sample(tracker, x)
            are_sums.append(is_sum)
    if name in ("mul", "div") and are_sums == [True]:
        raise Unsupported("the model's own loss scales a sum by what may be the batch's size")
    return op(*operands, **kwargs), any(are_sums) and not (name == "div" and all(are_sums))


def _reduce_each(tracker: Tracker, x: Tensor, *, mean: bool) -> Tensor:
    """Returns the mean or the sum of each sample's part of x."""
    dim, inner = refusals.require_axis(tracker.locate(x), "the model's own loss")
    parts = x.unflatten(dim, (-1, tracker.B, inner))
    others = [d for d in range(parts.dim()) if d != dim + 1]
    return parts.mean(others) if mean else parts.sum(others)
