"""Keeping a training step within its budget, and telling the user if that cannot be done.

A `Limiter` counts the step's tensors. Before an op that would not fit, it *evicts* stored blocks,
the earliest first: they free their activations, and are replayed in backward. That is the idea of
Dynamic Tensor Rematerialization (Kirisame et al., arXiv 2006.09616), for whole blocks.

A `Watch` keeps that count going from the first call of the model to the end of backward. It is a
dispatch mode, which is on inside each call of the model. Backward is the user's call, so there we
turn it on for one node at a time. The user's loss lies between the two, and cannot be counted: a
mode that we left on would stay on for good if backward never came. So we judge it by its graph.
"""

import inspect
import math
import threading
import warnings
import weakref
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import process
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.units import MIB, format_bytes
from sparsegrad_lab.batches import tensors
from sparsegrad_lab.checkpointing.budget.plans import Plan
from sparsegrad_lab.checkpointing.head.deferred import MemoryLimit
from sparsegrad_lab.checkpointing.replay.checkpoint import Run
from sparsegrad_lab.meters import repeat
from sparsegrad_lab.meters.counting import Live, MemoryCounter, Ops
from sparsegrad_lab.meters.graph import graph_bytes, recent_tensors

# The process may exceed the budget by this share of it, and by these bytes more.
SPARE_SHARE, SPARE = 1 / 32, 24 * MIB
PROCESS_NOISE = 64 * MIB  # It allows for such things as a library that the first step loads.
# A small step has many quick ops. If it repeats an earlier one, most backward passes go uncounted.
SMALL_STEP, RECOUNT_EVERY = 32 * MIB, 16

GRADIENTS = "gradients from before this forward pass, such as an earlier micro-batch's"
EARLIER = "tensors that an earlier forward pass still keeps in memory"
LOGITS = "logits that something other than their cross-entropy has read"
LOSS = "a loss function that needs more memory than the plan allowed for"
HELD = "intermediate results of the loss that your variables still hold during backward"
MODEL = "more work than on the example, as with a larger input, a new keyword or a changed layer"
IF_TOLD = ", if you also pass loss_fn= to fit_budget"


class Limiter(MemoryLimit, MemoryCounter):
    """Keeps the tensors within `budget`, and the growth of the process within `process_budget`."""

    def __init__(self, budget: int, device: torch.device, ops: Ops) -> None:
        super().__init__(device, ops)
        self.budget = self.process_budget = budget
        self.outputs = Live()  # These are the counted tensors that the model has returned.
        self.stored_blocks: deque[weakref.ref[Run[Any]]] = deque()
        self.is_routine = True  # It is False once this step has departed from its plan.
        self.baseline = math.inf  # The process needs this much besides the counted tensors.
        self.until_trim = 0.0  # Ops may take this many bytes before the process could be too large.
        self.lock = threading.RLock()  # A replay's snapshot leaves an object with a lock alone.

    def counting(self) -> AbstractContextManager[object]:
        return nullcontext() if self in private.dispatch_modes() else self

    def note_outputs(self, tensors: Iterable[Tensor]) -> None:
        self.outputs.add(x for x in tensors if private.has_plain_memory(x) and x in self.live)

    def make_room(self, size: float) -> bool:
        while not (fits := self.live.bytes + size <= self.budget) and self.stored_blocks:
            if (run := self.stored_blocks.popleft()()) is not None:
                run.evict()
                self.is_routine = False
        return fits

    def before_op(self, size: int) -> None:
        self.make_room(size)
        self.until_trim -= size
        if self.until_trim < 0:
            self.trim(size)

    def trim(self, coming: int) -> None:
        """Hands freed memory back to the system, unless the process can take `coming` bytes more.

        Such memory has to be mapped again when it is next used, and that takes time. So the process
        keeps as much of it as the budget allows.
        """
        if self.device.type != "cpu":
            return
        live, budget = self.live.bytes, min(self.budget, self.process_budget)
        allowed = max(budget - live - coming, 0) + SPARE_SHARE * budget + SPARE
        others = process.resident_bytes() - live
        if others > self.baseline + allowed or self.baseline == math.inf:
            process.hand_back()
            others = self.baseline = process.resident_bytes() - live
        self.baseline = min(self.baseline, others)
        self.until_trim = max(self.baseline + allowed - others, SPARE / 8)


class Watch(Limiter):
    """Follows one fitted model through its steps, and warns if they exceed its budget.

    Of the present step, it knows:

        first_call   the name of the module with which it began
        shape        the shape of its largest input
        causes       the bytes that the plan did not count on, by their cause
        excused      the bytes of gradients that `measure` has left from its previous run
        returned     the bytes of the model's output, before the user could let go of it
        gone         the part of those that was freed before backward came to the model
        at_the_loss  the bytes that were in use at the peak of the user's loss

    Of the steps so far, it knows:

        excess       how far they have overrun, by their shape
        loss_overran whether the latest overrun had its peak in the user's loss
        fitting      how many have fitted, by the history of their ops
        told         the causes that the user has been warned of
        edges        the numbers of the autograd nodes at which counting began and ended
        thread       the thread of the forward pass, to which those numbers belong
    """

    in_forward = in_backward = counts_backward = graph_was_retained = loss_overran = False
    first_call: str | None = None
    excused = thread = returned = gone = at_the_loss = 0
    shape = torch.Size()

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        super().__init__(plan.budget, torch.device("cpu"), plan.ops)
        self.model, self.plan, self.loss_bytes = model, plan, plan.loss_bytes
        self.excess, self.fitting = Counter[torch.Size](), Counter[object]()
        self.causes, self.told, self.edges = dict[str, int](), set[str](), deque[int](maxlen=4096)

    @contextmanager
    def forward_pass(self, name: str, inputs: object) -> Iterator[None]:
        """Counts one call by the user. A method may make several, each to another module."""
        if private.backward_pass() is None or self.first_call is None:
            self.thread = threading.get_ident()
        if private.backward_pass() is None:
            self.in_backward = False
            if self.first_call in (None, name):
                self._begin(tensors(inputs))
                self.first_call = name if torch.is_grad_enabled() else self.first_call
        first = self.first_unhooked = private.next_node_number()
        try:
            self.in_forward = True
            with self.counting():
                yield
            self.make_room(self.loss_bytes)
        finally:
            self.in_forward, self.returned = False, self.outputs.bytes
            self._note_counted(first)
            self.process = process.highest_bytes(), process.resident_bytes()

    def _note_counted(self, first: int) -> None:
        """Adds to `edges`. On a GPU, backward runs in another thread, which has its own numbers."""
        if threading.get_ident() == self.thread:
            self.edges += first, max(private.next_node_number(), first)

    def _begin(self, inputs: list[Tensor]) -> None:
        """Notes what is held as a forward pass begins."""
        # Of the tensors from earlier steps, only the last output counts, which a loop still holds.
        if self.first_call is None and not self.graph_was_retained:
            self.live, self.outputs, self.until_trim = self.outputs, Live(), 0
        self.shape = max((x.shape for x in inputs), key=math.prod, default=torch.Size())
        weights = [*self.model.parameters()]
        self.device = next((x.device for x in weights + inputs), self.device)
        self.count(gradients := [p.grad for p in weights])
        left = Live().add(gradient for gradient in gradients if gradient is not None)
        if self not in (seen_by := getattr(repeat, "seen_by", {self})):
            seen_by.add(self)
            self.excused = left
        self.budget = self.plan.budget - self.plan.optimizer.bytes_with(self.model) + self.excused
        self.causes = {GRADIENTS: left - self.excused, EARLIER: self.live.bytes - left}
        self.peak = self.largest = self.history = self.logits_read = 0
        self.is_routine = True

    def before_update(self, parameter: Tensor) -> None:
        self.before_op(size := round(self.plan.optimizer.per_byte * parameter.nbytes))
        self.note(self.live.bytes + size)

    def around(self, place: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a block or the model, and has `arrive` called when backward comes back to it."""
        output = call(*args, **kwargs)
        with private.without_function_modes():
            for node in {x.grad_fn for x in tensors(output)} if self.in_forward else ():
                if node is not None and private.node_number(node) >= self.first_unhooked:
                    node.register_prehook(partial(self.arrive, place))
        self.first_unhooked = private.next_node_number()
        return output

    @private.uncompiled
    def arrive(self, place: object, gradients: tuple[Tensor | None, ...]) -> None:
        """Runs before a node in backward, and turns the count on for that node."""
        if not (self.in_backward or self.in_forward):
            self._begin_backward(gradients)
        if self.counts_backward and self not in private.dispatch_modes():
            private.enter_for_this_node(self)

    def _begin_backward(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Accounts for the loss, and puts a hook on each node that backward has yet to run."""
        recent = recent_tensors()  # Walking the graph makes objects, and so ages the others.
        nodes, edges = nodes_under(private.roots_of_backward()), [*self.edges]
        numbers = {node: private.node_number(node) for node in nodes if node.next_functions}
        counted = {node for node, number in numbers.items() if bisect_right(edges, number) % 2}
        # Nodes from before the first call belong to whatever has made the model's input.
        first = min(map(numbers.__getitem__, counted), default=0)
        self._note_the_loss({n for n in numbers.keys() - counted if numbers[n] > first}, recent)
        self.count([*gradients, *(leaf.grad for leaf in leaves_among(nodes))])

        self.graph_was_retained = retains = private.graph_is_retained()
        history = self.history, self.live.bytes, len(nodes), retains, torch.is_grad_enabled()
        is_known = self.is_routine and self.fitting[history] % RECOUNT_EVERY
        self.counts_backward, hooks = self.peak > SMALL_STEP or not is_known, ExitStack()
        for node in nodes if self.counts_backward else ():
            if numbers.get(node, first) >= first:
                hooks.enter_context(node.register_prehook(partial(self.arrive, None)))
        self.in_backward = True
        private.after_this_pass(partial(self._end_step, hooks, history, private.next_node_number()))

    def _note_the_loss(self, nodes: set[Any], recent: list[Tensor]) -> None:
        """Works out what the user's loss has needed, and leaves room for that in later steps."""
        gone = self.gone = max(self.returned - self.outputs.bytes, 0)
        held = {x.grad_fn: x for x in recent if x.grad_fn in nodes}
        self.causes[HELD] = self.count([*held.values()])
        self.note_outputs(held.values())
        (need, ops), (planned, planned_ops) = graph_bytes(nodes, held), self.plan.loss_graph
        if ops == planned_ops and planned:  # For the example's loss, we know the estimate's error.
            need = self.plan.loss_bytes * need // planned
        elif gone:
            need = graph_bytes(nodes, held, gone)[0]
        # The graph hides a custom Function's memory. It shows if the process reaches a new peak.
        if (highest := process.highest_bytes()) > self.process[0] and self.device.type == "cpu":
            noise = PROCESS_NOISE + int(SPARE_SHARE * self.process_budget)
            need = max(need, highest - self.process[1] - noise)
        self.loss_bytes = max(need, self.plan.loss_bytes)
        more = self.logits_read + need - self.plan.loss_bytes
        self.causes[LOGITS if self.logits_read else LOSS] = more
        self.at_the_loss = self.live.bytes + gone + need
        self.note(self.at_the_loss)

    def _end_step(self, hooks: ExitStack, history: object, first: int) -> None:
        hooks.close()
        self.in_backward, self.first_call, self.excused = False, None, 0
        self._note_counted(first)  # `create_graph` makes nodes.
        self.stored_blocks = deque(run for run in self.stored_blocks if run())
        self.note(self.live.bytes + self.plan.optimizer.update)
        self.trim(2 * self.live.bytes)  # An optimizer may now take twice the gradients' size.
        if self.peak > self.budget:
            self.excess[self.shape] += self.peak - self.budget
            self.loss_overran = self.peak == self.at_the_loss
            self._tell()
        elif self.is_routine:
            self.fitting[history] += 1

    def _tell(self) -> None:
        """Warns of an overrun, unless it has done so for the same main cause."""
        used = self.peak + self.plan.budget - self.budget
        unexplained = used - self.plan.predicted_peak_bytes - sum(self.causes.values())
        causes = self.causes | {MODEL: unexplained}
        main, *others = sorted(causes, key=lambda cause: -causes[cause])
        if main not in self.told:
            self.told.add(main)
            why = ", and from ".join([main, *(c for c in others if causes[c] > causes[main] / 4)])
            names = [f.f_globals.get("__name__", "") for f, _ in walk_stack(inspect.currentframe())]
            inner = takewhile(lambda name: name.startswith(("torch.", "sparsegrad_lab.")), names)
            # A plan for that loss would assume that the output is held.
            more, how = (self.gone, IF_TOLD) if LOSS in why else (0, "")
            warnings.warn(
                f"A training step took {format_bytes(used, 2)}, which exceeds its budget of "
                f"{format_bytes(self.plan.budget, 2)}. That comes from {why}. Later steps replay "
                "more of the forward pass to save memory, if they can. A budget of "
                f'"{math.ceil(102 * (used + more) / MIB) / 100} MiB" would be enough{how}',
                stacklevel=1 + len([*inner]),  # The user's line lies under torch's frames and ours.
            )
