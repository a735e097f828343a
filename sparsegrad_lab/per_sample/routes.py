"""Which route finds the gradients: the rules if they hold, or else vmap, or else a loop."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from sparsegrad_lab._graph import leaves_among, nodes_under
from sparsegrad_lab._state import untouched
from sparsegrad_lab._torch_private import hooks_registered, leave_mode
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.per_sample.axes import InputOverwritten
from sparsegrad_lab.per_sample.expanded import ExpandedWeight, Session, is_custom
from sparsegrad_lab.per_sample.fallback import by_loop, by_vmap, differentiate, is_whole
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.refusals import STRAY, Unsupported
from sparsegrad_lab.per_sample.terms import Dense, Term, combine, compact


class Gradients(dict[str, Tensor]):
    """{parameter name: tensor}, with the route that was taken."""

    route, reason = "rules", ""


def terms_of(problem: Problem, taken: Gradients, chunk: int) -> Iterator[dict[str, Term]]:
    """Each used parameter's term, for all samples at once or for one chunk after another."""
    terms, taken.reason = try_rules(problem)
    if terms is not None:
        yield terms
        return
    taken.route = "vmap"
    for first in range(0, problem.size, chunk):
        gradients = None
        if taken.route == "vmap":
            try:
                gradients = by_vmap(problem, first, chunk)
            except Exception:  # if the model itself is at fault, the loop will say so
                taken.route = "loop"
        gradients = gradients or by_loop(problem, first, chunk)
        yield {name: Dense(values) for name, values in gradients.items()}


def _by_rules(problem: Problem, inputs: tuple[Tensor, ...]) -> dict[str, Term]:
    uses: dict[Tensor, list[Term]] = defaultdict(list)
    size, targets = problem.size, problem.targets
    session = Session(
        problem.model, size, problem.batch_dim, lambda p, term, _: uses[p].append(compact(term))
    )
    session.tracker.read_only = [x.untyped_storage() for x in problem.inputs if not x.is_sparse]
    with Undo() as undo, undo:
        undo.enter(untouched(problem.model))
        session.begin(undo)
        hooks = hooks_registered()
        outputs = problem.model(*inputs)
        if targets is not None and size > 1 and targets.numel():
            targets = session.tracker.enter(targets, problem.target_dim)
        # The loss is held to the model's standards.
        session.depth, session.tracker.in_forward = 1, True
        losses = problem.losses(outputs, targets, size)
        session.tracker.in_forward = False
        if losses.requires_grad:
            session.axis(losses, "the loss")
            nodes = nodes_under([losses.grad_fn])
            user_code = hooks != hooks_registered() or any(map(is_custom, nodes))
            if not (user_code or session.tracker.may_replay):
                leave_mode(session.tracker)  # nothing is left to follow, and watching is slow
            leaves = leaves_among(nodes)
            if not is_whole(nodes):
                session.guard(undo)
                differentiate(losses.sum(), [])
            elif any(isinstance(t, ExpandedWeight) or t in session.wrappers for t in leaves):
                raise Unsupported(STRAY)
            else:
                torch.autograd.grad(losses.sum(), session.root, allow_unused=True)
    return {name: combine(uses[p]) for name, p in problem.parameters.items() if p in uses}


def try_rules(problem: Problem) -> tuple[dict[str, Term] | None, str]:
    """The terms, or else the reason why the rules do not hold."""
    try:
        # The fallback may need the inputs again, so a model that overwrites them is given copies.
        if problem.size > 1:
            with suppress(InputOverwritten):
                return _by_rules(problem, tuple(x.detach() for x in problem.inputs)), ""
        copies = tuple(x.clone() for x in problem.inputs)
        return _by_rules(problem, copies) if problem.size else {}, ""
    except RuntimeError as error:
        if (reason := _refusal(error)) is None:
            raise
        return None, reason


def _refusal(error: BaseException | None) -> str | None:
    """Only the words. An error kept by the frame that caught it would keep that run's tensors."""
    while error is not None and not isinstance(error, Unsupported):
        error = error.__cause__  # a checkpoint's replay wraps it
    return None if error is None else error.args[0]
