"""Watching a training step: from the first call of the model to the end of the backward pass.

The tally is on inside each call of the model. Backward is the user's call, so there we turn it on
for one node at a time. A small step has little to hand back and many quick ops, so its backward
pass mostly goes uncounted if it repeats an earlier step op for op.
"""

import inspect
import math
import warnings
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from sparsegrad_lab.checkpointing.budget.loss_memory import loss_bytes
from sparsegrad_lab.checkpointing.budget.plans import Plan
from sparsegrad_lab.checkpointing.budget.tally import SPARE, Live, Tally
from sparsegrad_lab.meters import repeat

SMALL_STEP = 32 * MIB
PROCESS_NOISE = 64 * MIB  # such as a library that is loaded at the first step
RECOUNT_EVERY = 16  # backward passes, since one may change while the forward pass does not

GRADIENTS = "gradients from before this forward pass, such as an earlier micro-batch's"
EARLIER = "what an earlier forward pass still holds"
LOGITS = "logits that something other than their cross-entropy has read"
LOSS = "a heavier loss than was planned for (pass loss_fn= to fit_budget)"
MODEL = "more work than on the example, as with a larger input, a new keyword or a changed layer"


class Watch(Tally):
    """Counts the tensors of one fitted model in every step, and warns if they exceed its budget."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        super().__init__(plan.budget, torch.device("cpu"), plan.ops)
        self.model, self.plan, self.loss_room = model, plan, plan.loss[1]
        self.in_forward = self.in_backward = self.counts_backward = self.graph_was_retained = False
        self.first_call: str | None = None  # the name of the module with which the step began
        self.shape = torch.Size()  # of the step's largest input
        self.excess: Counter[object] = Counter()  # by that shape: how far steps have overrun
        self.causes: dict[str, int] = {}  # the bytes in this step that the plan did not count on
        self.told: set[str] = set()
        self.edges = deque[int](maxlen=4096)  # the nodes' numbers at which counting began and ended
        self.fitting: Counter[object] = Counter()  # how often each history has been met, and fitted
        self.excused = 0  # the bytes of gradients that `measure` has left from its last run
        self.unhooked = 0  # the first node that comes after the latest block

    @contextmanager
    def forward_pass(self, name: str, inputs: object) -> Iterator[None]:
        """Counts one call by the user. A method may make several, each to another module."""
        if private.backward_pass() is None:
            self.in_backward = False
            if self.first_call in (None, name):
                self._begin(max(tensors(inputs), key=torch.numel, default=torch.empty(0)))
                self.first_call = name if torch.is_grad_enabled() else self.first_call
        first = self.unhooked = private.next_node_number()
        try:
            self.in_forward = True
            with self.counting():
                yield
            self.make_room(self.loss_room)
        finally:
            self.in_forward = False
            self.edges += first, private.next_node_number()
            self.process = process.highest_bytes(), process.resident_bytes()

    def _begin(self, x: Tensor) -> None:
        """Notes what is held as a forward pass begins, whose largest input is x."""
        # What the user keeps from earlier steps is theirs. But a loop holds the last output.
        if self.first_call is None and not self.graph_was_retained:
            self.live, self.outputs, self.next_look = self.outputs, Live(), 0
        self.device, self.shape = next(self.model.parameters(), x).device, x.shape
        self.count(gradients := [p.grad for p in self.model.parameters()])
        left = Live().add(gradient for gradient in gradients if gradient is not None)
        if self not in (seen_by := getattr(repeat, "seen_by", {self})):
            seen_by.add(self)
            self.excused = left
        self.budget = self.plan.budget - self.plan.optimizer.bytes_with(self.model) + self.excused
        self.spare = min(self.spare, self.budget / SPARE)
        self.causes = {GRADIENTS: left - self.excused, EARLIER: self.live.bytes - left}
        self.peak = self.largest = self.history = self.logits_read = 0
        self.is_routine = True

    def around(self, place: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a block or the model, and has `arrive` called when backward comes back to it."""
        output = call(*args, **kwargs)
        with private.without_function_modes():
            for node in {x.grad_fn for x in tensors(output)}:
                if node is not None and private.node_number(node) >= self.unhooked:
                    node.register_prehook(partial(self.arrive, place))
        self.unhooked = private.next_node_number()
        return output

    @private.uncompiled
    def arrive(self, place: object, gradients: tuple[Tensor | None, ...]) -> None:
        """Runs before a node in backward."""
        if not (self.in_backward or self.in_forward):
            self._begin_backward(gradients)
        if self.counts_backward and self not in private.dispatch_modes():
            private.enter_for_this_node(self)

    def _begin_backward(self, gradients: tuple[Tensor | None, ...]) -> None:
        nodes, edges = nodes_under(private.roots_of_backward()), [*self.edges]
        numbers = {node: private.node_number(node) for node in nodes if node.next_functions}
        counted = {node for node, number in numbers.items() if bisect_right(edges, number) % 2}
        # Nodes from before the first call belong to whatever has made the model's input.
        first = min(map(numbers.__getitem__, counted), default=0)
        self._note_the_loss({node for node in numbers.keys() - counted if numbers[node] > first})
        self.count([*gradients, *(leaf.grad for leaf in leaves_among(nodes))])

        self.graph_was_retained = retains = private.graph_is_retained()
        history = self.history, self.live.bytes, len(nodes), retains, torch.is_grad_enabled()
        is_known = self.is_routine and self.fitting[history] % RECOUNT_EVERY
        self.counts_backward = self.peak > SMALL_STEP or not is_known
        hooks = ExitStack()
        for node in nodes if self.counts_backward else ():
            if numbers.get(node, first) >= first:
                hooks.enter_context(node.register_prehook(partial(self.arrive, None)))
        self.in_backward = True
        private.after_this_pass(partial(self._end_step, hooks, history, private.next_node_number()))

    def _note_the_loss(self, nodes: set[Any]) -> None:
        need, (on_paper, measured) = loss_bytes(nodes), self.plan.loss
        if need <= on_paper:  # For the example's loss, we know the error of this estimate.
            need = measured * need // max(on_paper, 1)
        # The graph hides a custom Function's memory. It shows if the process reaches a new peak.
        if (highest := process.highest_bytes()) > self.process[0] and self.device.type == "cpu":
            need = max(need, highest - self.process[1] - int(self.spare) - PROCESS_NOISE)
        self.loss_room = max(need, measured)
        self.causes[LOGITS if self.logits_read else LOSS] = self.logits_read + need - measured
        self.note(self.live.bytes + need)

    def _end_step(self, hooks: ExitStack, history: object, first: int) -> None:
        hooks.close()
        self.in_backward, self.first_call, self.excused = False, None, 0
        self.edges += first, max(private.next_node_number(), first)  # made under `create_graph`
        self.stored = deque(run for run in self.stored if run())
        self.note(self.live.bytes + self.plan.optimizer.update)
        if self.peak > SMALL_STEP:
            self.tidy()
        if self.peak > self.budget:
            self.excess[self.shape] += int(self.peak - self.budget)
            self._tell()
        elif self.is_routine:
            self.fitting[history] += 1

    def _tell(self) -> None:
        """Warns of an overrun, unless it has done so for the same main cause."""
        used = self.peak + self.plan.budget - int(self.budget)
        unexplained = used - self.plan.predicted_peak_bytes - sum(self.causes.values())
        causes = self.causes | {MODEL: unexplained}
        main, *others = sorted(causes, key=lambda cause: -causes[cause])
        if main not in self.told:
            self.told.add(main)
            why = ", and from ".join([main, *(c for c in others if causes[c] > causes[main] / 4)])
            names = [f.f_globals.get("__name__", "") for f, _ in walk_stack(inspect.currentframe())]
            inner = takewhile(lambda name: name.startswith(("torch.", "sparsegrad_lab.")), names)
            warnings.warn(
                f"A training step took {format_bytes(used, 2)}, which exceeds its budget of "
                f"{format_bytes(self.plan.budget, 2)}. That comes from {why}. Later steps replay "
                f'more if they can. A budget of "{math.ceil(102 * used / MIB) / 100} MiB" would do',
                stacklevel=1 + len([*inner]),  # the user's line, under torch's frames and ours
            )
