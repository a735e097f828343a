"""Planning for a chain, whose modules we can call ourselves, and so replay in nested runs.

The recording says what each stage keeps, and one measured step how far memory rises while it runs.
Those are the costs that the `rotor` planner needs.
"""

from dataclasses import replace
from itertools import pairwise

from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.checkpointing.budget import measuring, plans
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep
from sparsegrad_lab.checkpointing.budget.measuring import AT_THE_END, BACKWARD, FORWARD, UPDATE
from sparsegrad_lab.checkpointing.budget.recording import Recording, size_of
from sparsegrad_lab.checkpointing.rotor import optimal
from sparsegrad_lab.checkpointing.schedule import Chain, Schedule, Stage, revolve, simulate

MOST_STAGES = 256  # The planner's time grows with the cube of their number.


def bounds(recording: Recording) -> tuple[int, ...]:
    """Returns the modules at which the stages meet, or nothing if the model is no chain.

    They meet at tensors that are worth storing and safe to store. So a view or an in-place op joins
    the stage before it, and frozen layers the stage after them. A tiled head is part of the loss.
    """
    links, heads = recording.links, [call.holds_the_head for call in recording.root.children]
    links = links[: len(links) - any(heads)]
    if any(heads[:-1]) or not (links and all(link.piece for link in links) and links[-1].has_grad):
        return ()
    cuts = [
        i
        for i, ((piece, has_grad, moment, *_), following) in enumerate(pairwise(links))
        if has_grad and piece.bytes and piece is not following.piece and piece.written < moment
    ]
    count = min(len(cuts), MOST_STAGES - 1)
    return 0, *(cuts[k * len(cuts) // count] for k in range(count)), len(links) - 1


class Chains:
    """Measures a chain once, and then finds its plans. `Measured` explains `limit`."""

    def __init__(self, step: ExampleStep, recording: Recording, limit: float) -> None:
        ends, names = bounds(recording), tuple(members(step.model))
        links, stages = [recording.links[i] for i in ends], []
        lean = revolve(len(ends) - 1, len(ends).bit_length() + 1)  # It is lean and fairly quick.
        plan = plans.Plan(names=names, bounds=ends, moves=lean.actions, head=step.head)
        saved = [{p for _, p, _ in recording.saves[a.saves : b.saves]} for a, b in pairwise(links)]
        pins = {i for i, saves in enumerate(saved) if links[i].piece in saves}
        self.measured = measured = measuring.Measured(step, plan, limit, pins=pins)

        def gradients(first: int, last: int) -> int:
            """Returns the bytes of the weights that forward last uses between these moments."""
            return sum(size for used, size in recording.gradients.values() if first < used <= last)

        for i, (saves, (a, b)) in enumerate(zip(saved, pairwise(links), strict=True)):
            inner, forward = size_of(saves - {a.piece, b.piece}), measured.rises[FORWARD, i]
            # Backward begins with the output's gradient, and with the output if that was saved.
            handed = b.piece.bytes * (1 + (b.piece in saves))
            backward = inner + handed + measured.rises[BACKWARD, i]
            sizes = b.piece.bytes, inner, a.piece in saves, b.piece in saves, forward
            stages.append(Stage(b.work - a.work, *sizes, backward, gradients(a.moment, b.moment)))
        loss = max(measured.peaks[span] for span in AT_THE_END) - measured.bases[AT_THE_END[0]]
        in_the_loss = gradients(links[-1].moment, recording.now)
        self.chain = Chain(stages, loss - step.uncounted, in_the_loss)

        # Modules may keep tensors, as pruning does, and the replays need old values of buffers.
        lasting = size_of(recording.lasting - {links[-1].piece}) + 2 * step.overwritten
        in_passes = max(size for span, size in measured.peaks.items() if span != UPDATE)
        self.lasting = max(lasting + step.uncounted, in_passes - simulate(lean, self.chain).peak)

    def plan(self, schedule: Schedule) -> plans.Plan:
        least = simulate(schedule, self.chain).peak + self.lasting
        plan = replace(self.measured.plan, moves=schedule.actions, chain=self.chain, least=least)
        peak = max(least, self.measured.peaks[UPDATE])
        return replace(plan, lasting=self.lasting, predicted_peak_bytes=peak)

    def best(self, budget: int) -> measuring.Candidate:
        """Returns the cheapest plan within the budget, or else the leanest."""
        plan = self.plan(optimal(self.chain, budget - self.lasting))
        if plan.predicted_peak_bytes > plan.least:
            return self.measured.candidate(UPDATE)._replace(plan=plan)
        i = simulate(plan.schedule, self.chain).peak_turn
        gradients = self.chain.loss_gradients + sum(s.gradients for s in self.chain.stages[i:])
        return measuring.Candidate(plan, repr(plan.names[plan.bounds[i]]), {"gradients": gradients})
