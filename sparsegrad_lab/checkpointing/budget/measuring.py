"""The measuring pass: one real step by a plan, which notes the memory at each of its blocks."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.state import gradients_set_aside
from sparsegrad_lab.checkpointing.budget import follower, watch
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep
from sparsegrad_lab.checkpointing.budget.plans import Block, Plan
from sparsegrad_lab.meters import counting, graph, memory, tracing
from sparsegrad_lab.meters.optimizers import Footprint

# A span of the step is named by what happens in it, and by the block or stage that it belongs to.
FORWARD, AFTER, BACKWARD = "forward", "between this and the next", "backward"
Span = tuple[str, object]
START, LOSS, UPDATE = (FORWARD, "model"), (AFTER, "model"), (AFTER, "backward")
AT_THE_END = (FORWARD, "rest"), (AFTER, "rest"), LOSS, (BACKWARD, "model"), (BACKWARD, "rest")
TEMPORARIES = "the update's temporary tensors"
COPY = "the output layer's old weights, which keep the logits readable"


class Candidate(NamedTuple):
    """A plan, with the place of its peak and the parts of that which are not activations."""

    plan: Plan
    where: str
    parts: dict[str, int]

    @property
    def peak(self) -> int:
        return self.plan.predicted_peak_bytes


class Measured(watch.Watch):
    """Runs one step and keeps its memory. The head's tile may grow until `limit` bytes are in use.

    For each span, `bases` has the memory at its beginning, `peaks` the most in it, and `rises` the
    largest difference. With `exact`, the profiler also measures the step as a whole. The stages in
    `pins` hold their input to the end of their backward pass, as the stage before them may.
    """

    def __init__(
        self, step: ExampleStep, plan: Plan, limit: Any, exact: bool = False, pins: Container = ()
    ) -> None:
        needs = Footprint(per_byte=step.optimizer.per_byte)  # `limit` leaves the state out.
        super().__init__(step.model, replace(plan, budget=limit, ops=step.ops, optimizer=needs))
        self.bases, self.peaks, self.rises = Counter[Span](), Counter[Span](), Counter[Span]()
        self.parts: dict[Span, dict[str, int]] = {}
        self.step, self.pins, self.process_budget = step, pins, step.budget
        self.profiles = not exact
        self._enter(*START)
        self.gradients, self.logits = counting.Live(), counting.Live()
        self.shapes = {(*sorted(p.shape),) for p in step.model.parameters() if p.requires_grad}
        runner, graphs = follower.Follower(step.model, self.plan, self), list[Any]()

        def run() -> None:
            output = runner.run("", step.model, step.model, args, kwargs)
            first, loss = private.next_node_number(), step.loss_fn(output)
            own = nodes_under([loss.grad_fn], lambda node: private.node_number(node) >= first)
            graphs.append(graph.graph_bytes(own))
            stack.enter_context(gradients_set_aside(leaves_among(nodes_under([loss.grad_fn]))))
            with private.without_autocast():
                loss.backward()
            self._enter(*UPDATE)
            self.note(self.live.bytes + step.optimizer.update)

        with tracing.ready_to_profile(), ExitStack() as stack:
            args, kwargs = stack.enter_context(step.fresh_inputs())
            stack.enter_context(gradients_set_aside(step.model.parameters()))
            stack.enter_context(self)
            if exact:
                self.peak = max(memory.trace_memory(run).peak_bytes, self.peaks[UPDATE])
            else:
                run()
                self.peak = max(self.peaks.values())
        head = plan.head and plan.head._replace(tile=self.tile)
        plan = replace(plan, head=head, loss_bytes=self.rises[LOSS], loss_graph=graphs[0])
        self.plan = replace(plan, least=self.peak, predicted_peak_bytes=self.peak)

    def candidate(self, span: Span | None = None) -> Candidate:
        """Returns the plan, with what makes up the peak of this span, or else of the step."""
        parts = self.parts[span := span or self.peaks.most_common(1)[0][0]]
        where = repr(str(span[1])) if type(span[1]) is Block else "the output and the loss"
        if span == UPDATE and (update := self.step.optimizer.update):
            gradients = min(parts["gradients"], self.step.optimizer.trainable)
            more = {"gradients": gradients, COPY: parts["gradients"] - gradients}
            return Candidate(self.plan, "the update", parts | more | {TEMPORARIES: update})
        return Candidate(self.plan, where, parts)

    def around(self, place: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if place != "rest":  # That follows the last stage, whose backward pass is yet to come.
            self.pinned = args if place in self.pins else ()
        self._enter(FORWARD, place)
        output = super().around(place, call, *args, **kwargs)
        self._enter(AFTER, place)
        return output

    def arrive(self, place: object, gradients: tuple[Tensor | None, ...]) -> None:
        if place is not None and not self.in_forward:
            self._enter(BACKWARD, place)

    def _enter(self, what: str, place: object) -> None:
        self.span, self.bases[what, place] = (what, place), self.live.bytes

    def note(self, size: int) -> None:
        self.rises[self.span] = max(self.rises[self.span], size - self.bases[self.span])
        if size + self.step.uncounted > self.peaks[self.span]:
            self.peaks[self.span] = size + self.step.uncounted
            self.parts[self.span] = {"gradients": self.gradients.bytes, "logits": self.logits.bytes}

    def before_update(self, parameter: Tensor) -> None:
        peak = self.peaks[self.span]
        super().before_update(parameter)
        if self.peaks[self.span] > peak:
            self.parts[self.span][TEMPORARIES] = self.peaks[self.span] - self.live.bytes

    def count(self, tensors: Sequence[Tensor | None]) -> int:
        """Also recognizes weights' gradients and logits by their shapes, for the error message."""
        for x in filter(private.has_plain_memory, private.tensors_in(tensors)):
            if not torch.is_grad_enabled() and (*sorted(x.shape),) in self.shapes:
                self.gradients.add([x])
            elif self.step.head and x.shape[-1:] == (self.step.head.classes,):
                self.logits.add([x])
        return super().count(tensors)
