"""Which route finds the gradients: the rules if they hold, or else vmap, or else a loop."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab import batches
from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.state import (
    WeakIdDict,
    private_rng,
    random_state,
    set_random_state,
    untouched,
)
from sparsegrad_lab._internal.torch_private import hooks_registered
from sparsegrad_lab.per_sample.axes import InputOverwritten
from sparsegrad_lab.per_sample.escapes import EscapeWatcher
from sparsegrad_lab.per_sample.expanded import Session
from sparsegrad_lab.per_sample.fallback import by_loop, by_vmap, differentiate, is_whole
from sparsegrad_lab.per_sample.own_loss import split_by_sample
from sparsegrad_lab.per_sample.problem import Problem
from sparsegrad_lab.per_sample.refusals import STRAY, Unsupported
from sparsegrad_lab.per_sample.taps import is_custom
from sparsegrad_lab.per_sample.terms import Dense, Term, combine, compact
from sparsegrad_lab.per_sample.weights import ExpandedWeight

SPARE_BYTES = 2**18  # that vmap may always use, however little a loop would need
_refused: WeakIdDict[bool] = WeakIdDict()  # the models whose last call fell back


class Gradients(dict[str, Tensor]):
    """{parameter name: tensor}, with the route that was taken."""

    route, reason = "rules", ""

    def __reduce__(self) -> Any:
        """It is saved as an OrderedDict, which `torch.load` accepts with its defaults."""
        attributes = {"route": self.route, "reason": self.reason}
        return OrderedDict, (), attributes, None, iter(self.items())


def fallback_terms(
    problem: Problem, taken: Gradients, room: int
) -> Iterator[tuple[slice, dict[str, Term]]]:
    """Yields a few samples at a time, with each used parameter's term for them.

    vmap takes as many samples as fit in `room` bytes. For very few, a loop is quicker.
    """
    problem, taken.route, done = problem.with_shared_inputs(), "loop", 1
    gradients, activations = next(by_loop(problem, [0]))
    each = activations + sum(p.nbytes for p in problem.parameters.values())
    chunk = max(room, SPARE_BYTES) // each
    yield slice(0, 1), _moved_to_terms(gradients)
    while chunk > 3 and done < problem.size:
        try:
            gradients = by_vmap(problem, done, chunk)
        except Exception:  # if the model itself is at fault, the loop will say so
            taken.route = "loop"
            break
        yield slice(done, done + chunk), _moved_to_terms(gradients)
        taken.route, done = "vmap", done + chunk
    for b, (gradients, _) in enumerate(by_loop(problem, range(done, problem.size)), done):
        yield slice(b, b + 1), _moved_to_terms(gradients)


def _moved_to_terms(gradients: dict[str, Tensor]) -> dict[str, Term]:
    """So that a gradient is freed as soon as the caller has used it."""
    return {name: Dense(gradients.pop(name)) for name in [*gradients]}


def _by_rules(problem: Problem, *, copy: bool, backward: bool = True) -> dict[str, Term]:
    uses: dict[Tensor, list[Term]] = defaultdict(list)

    def collect(parameter: Tensor, term: Term, _: int) -> None:
        earlier, term = uses[parameter], compact(term)
        if earlier and isinstance(earlier[0], Dense):  # as they come, for a weight with many uses
            term = combine([earlier.pop(0), term])
        earlier.insert(0 if isinstance(term, Dense) else len(earlier), term)

    session = Session(problem.model, problem.size, problem.batch_dim, collect)
    session.tracker.ops = problem.ops
    inputs = batches.each_tensor(Tensor.clone if copy else Tensor.detach, problem.inputs)
    if not copy:
        dense = (x for x in batches.tensors(inputs) if not x.is_sparse)
        session.tracker.read_only = [x.untyped_storage() for x in dense]
    with ExitStack() as stack:
        stack.enter_context(untouched(problem.model))
        session.begin(stack)
        if problem.is_new:
            stack.enter_context(EscapeWatcher(session.tracker))
        hooks = hooks_registered()
        losses = _losses(problem, session, inputs)
        if losses.requires_grad:
            session.axis(losses, "the loss")
            nodes = nodes_under([losses.grad_fn])
            custom = {*filter(is_custom, nodes)}
            if not (custom or hooks != hooks_registered() or session.tracker.may_replay):
                session.tracking.close()  # nothing is left to follow, and watching is slow
            leaves = [losses, *leaves_among(nodes)]
            if any(isinstance(t, ExpandedWeight) or t in session.wrappers for t in leaves):
                raise Unsupported(STRAY)
            if backward and is_whole(custom):
                torch.autograd.grad(losses.sum(), session.root, allow_unused=True)
            elif backward:
                session.guard(stack)
                differentiate(losses.sum(), [], nodes, retain=False)
    return {name: combine(uses.pop(p)) for name, p in problem.parameters.items() if p in uses}


def _losses(problem: Problem, session: Session, inputs: Any) -> Tensor:
    """(B,), with the loss held to the model's standards. The outputs are freed on return."""
    tracker, targets = session.tracker, problem.targets
    inputs = batches.each_tensor(lambda x: session.batched(x) if session.fits(x) else x, inputs)
    if targets is not None and problem.size > 1 and targets.numel():
        targets = tracker.enter(targets, problem.target_dim)
    session.depth, tracker.in_forward, tracker.keeps_numbers = 1, True, problem.has_default_loss
    losses = problem.loss(problem.model, inputs, targets, problem.size)
    tracker.keeps_numbers = False
    if not losses.dim() and problem.size > 1:
        losses = split_by_sample(tracker, losses)
    tracker.in_forward = False
    tracker.numbers.clear()
    return losses


def _rehearse(problem: Problem) -> None:
    """Look for a refusal in a forward pass on two samples, which saves nothing for backward.

    A refusal that comes late has cost the memory of the whole batch, where a loop needs that of
    one sample. So a model that was refused once is first tried in this cheap way.
    """

    def unpack(_: None) -> Tensor:
        raise Unsupported("the forward pass calls backward itself")

    try:
        with ExitStack() as stack:
            stack.enter_context(private_rng())
            stack.enter_context(saved_tensors_hooks(lambda _: None, unpack))
            _by_rules(problem.first_two(), copy=True, backward=False)
    except Exception as error:  # any other may only mean that it needs the whole batch
        if _refusal(error) is not None:
            raise


def try_rules(problem: Problem) -> tuple[dict[str, Term] | None, str]:
    """The terms, or else the reason why the rules do not hold."""
    state = random_state()
    try:
        if _refused.pop(problem.model) and problem.size > 2:
            _rehearse(problem)
        # The fallback may need the inputs again, so a model that overwrites them is given copies.
        if problem.size > 1:
            with suppress(InputOverwritten):
                return _by_rules(problem, copy=False), ""
        return _by_rules(problem, copy=True) if problem.size else {}, ""
    except RuntimeError as error:
        if (reason := _refusal(error)) is None:
            raise
    _refused[problem.model] = True
    set_random_state(state)  # the fallback draws the same, however far the attempt came
    return None, reason


def _refusal(error: BaseException | None) -> str | None:
    """Only the words. An error kept by the frame that caught it would keep that run's tensors."""
    while error is not None and not isinstance(error, Unsupported):
        error = error.__cause__  # a checkpoint's replay wraps it
    return None if error is None else error.args[0]
