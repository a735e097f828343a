"""Every technique on one model, each measured beside the plain step."""

import copy
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal.state import private_rng, untouched
from sparsegrad_lab.batches import count, forward
from sparsegrad_lab.checkpointing.budget.fitted import plan_of
from sparsegrad_lab.labs._shared.calls import Cache, Call, call
from sparsegrad_lab.labs._shared.limits import BUTTON, PROBE
from sparsegrad_lab.labs._shared.recipe import Batch, first, resized
from sparsegrad_lab.labs._shared.results import Progress, Settings, SlowResult, Table
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.model import reasons, recipe, take_home
from sparsegrad_lab.labs.model.techniques import TECHNIQUES, DoesNotApply, Recipe, Techniques
from sparsegrad_lab.meters import Report
from sparsegrad_lab.meters.timing import seconds


class Cost(NamedTuple):
    """What a technique's step costs, and what it does to the gradient."""

    peak_bytes: int
    seconds: float
    memory: float  # with the optimizer's state; this and the next two are relative to plain
    time: float
    flops: float
    cosine: float  # between the whole gradient and the plain one
    exact: bool
    optimizer_bytes: int


class Row(NamedTuple):
    recipe: Recipe | None  # None if the technique does not apply
    note: str
    cost: Cost | None = None  # None until it is measured
    budget: int = 0  # that `fit_budget` was given, once it is measured


class SurveyResult(SlowResult):
    """A row for each technique. `chosen` names the one whose code is on show.

    `recipe` is that row's, or the plain step's if the technique does not apply.
    """

    def __init__(self, work: Workload, settings: Settings, found: Cache) -> None:
        self._work = work
        self._techniques = techniques = Techniques(work, settings)
        weights = sum(p.numel() for p in techniques.anatomy.model.parameters())
        self.title = f"{settings.model}: {weights:,} parameters, batch {settings.batch_size}"
        self.rows: dict[str, Row] = {}
        for name, technique in TECHNIQUES.items():
            try:
                applied = technique(techniques)
            except DoesNotApply as reason:
                self.rows[name] = Row(None, f"Does not apply: {reason}.")
            else:
                measured: Row | None = found.get(applied.step)
                self.rows[name] = measured or Row(applied, f"{applied.about}.")
        # Each ratio comes from runs in turn with the plain step, so all times follow from one.
        plain = self.rows["plain"].cost
        for name, row in self.rows.items():
            if plain and row.cost:
                cost = row.cost._replace(seconds=row.cost.time * plain.seconds)
                self.rows[name] = row._replace(cost=cost)
        self.chosen = settings.technique
        self.recipe = self.rows[self.chosen].recipe or techniques.plain()
        after = call(recipe.cost_of, self.recipe.step).named("after")
        self.calls = [call(recipe.describe, techniques.before, after)]

    def training_step(self) -> str:
        """Returns the chosen row as a short training step, or the plain one if it has none."""
        change, budget = self.recipe.change, self.rows[self.chosen].budget
        if change == take_home.FREEZING:
            change = call(take_home.freezing, self.recipe.changed).kept().run()
        elif change.startswith(take_home.BUDGET) and not budget:
            return "# Press Run first. This row's budget comes from the measured plain step.\n"
        change, settings = (
            change.replace(take_home.BUDGET, f"budget = {budget:_}"),
            self._techniques.settings,
        )
        return take_home.training_step(self._work, settings, change, self.recipe.passes)

    def measure(self, found: Cache, progress: Progress) -> None:
        """Measures the rows that have no cost yet, and stores each under its step."""
        missing = [row.recipe for row in self.rows.values() if row.recipe and not row.cost]
        if not missing:
            return
        model = self._techniques.anatomy.model
        plain = Measurement(self._techniques.plain(), model, self._techniques.before)
        for done, applied in enumerate(missing, 1):
            try:
                ours = plain if applied == plain.recipe else Measurement(applied, model)
                cost = ours.against(plain)
                row = Row(applied, _note(ours, cost, plain), cost, ours.budget)
            except Exception as error:  # one technique that a model defeats must not hide the rest
                cause = error.__cause__ or error  # a failed replay wraps the model's own error
                row = Row(None, f"Does not run: {type(cause).__name__}: {cause}")
            found.put(applied.step, row)
            progress(done / len(missing))

    def table(self) -> Table:
        yield "technique", *Cost._fields, "note"
        for name, row in self.rows.items():
            yield name, *(row.cost or [""] * len(Cost._fields)), row.note

    def __str__(self) -> str:
        lines = [self.title]
        for name, row in self.rows.items():
            state = "not measured yet" if row.recipe else row.note
            if cost := row.cost:
                mib = (cost.peak_bytes + cost.optimizer_bytes) / 2**20
                state = (
                    f"{'the same' if cost.exact else 'other'} gradients; measured {mib:,.1f} MiB "
                    f"({cost.memory:.2f}×), {1e3 * cost.seconds:,.1f} ms ({cost.time:.2f}×), "
                    f"{cost.flops:.0%} of the FLOPs, cosine {cost.cosine:.3f}"
                )
            lines.append(f"  {name:18}{state}")
        return "\n".join(lines)


class Measurement:
    """A technique's changed model, with its gradients, the meter's report and its best time.

    `meter` is a call that may have the report already.
    """

    def __init__(
        self, applied: Recipe, original: nn.Module, meter: Call[Report] | None = None
    ) -> None:
        model = applied.changed.run()
        self.recipe, self.step = applied, applied.step.run(model=model)
        self.budget = plan.budget if (plan := plan_of(model)) else 0
        with private_rng(0):  # the same dropout for all
            self.best = seconds(self.step)
        self.gradients = _gradients(model, original)
        self.report = meter.run(step=self.step) if meter else recipe.cost_of(self.step)
        self.optimizer_bytes = recipe.optimizer_bytes(self.report)
        self.all_bytes = self.report.peak_bytes + self.optimizer_bytes
        self.best = min(self.best, seconds(self.step) if meter else self.report.seconds)

    def against(self, plain: "Measurement") -> Cost:
        """Returns the cost relative to the plain step, after the two have run in turns."""
        for _ in range(int(np.clip(0.3 / min(plain.best, self.best), 1, 8))):
            for each in (plain, self):  # best times count: a laptop has other work to do
                each.best = min(each.best, seconds(each.step))
        sums = np.zeros(4)
        for name, gradient in plain.gradients.items():
            a, b = gradient.flatten().double(), self.gradients[name].flatten().double()
            sums += [float(x.dot(y)) for x, y in ((a, a), (b, b), (a, b), (a - b, a - b))]
        aa, bb, ab, squared_error = sums
        is_exact = bool(squared_error <= 1e-8 * aa)
        return Cost(
            self.report.peak_bytes,
            self.best,
            memory=self.all_bytes / plain.all_bytes,
            time=self.best / plain.best,
            flops=self.report.flops / (plain.report.flops or 1),
            cosine=1.0 if is_exact else float(ab / (np.sqrt(aa * bb) or 1)),
            exact=is_exact,
            optimizer_bytes=self.optimizer_bytes,
        )


def _gradients(model: nn.Module, original: nn.Module) -> dict[str, Tensor]:
    """Returns the gradients by the original's names and in its shapes, also of replaced layers."""

    def grad(p: Tensor) -> Tensor:
        return torch.zeros_like(p) if p.grad is None else p.grad.to_dense()

    found = {name: grad(p) for name, p in model.named_parameters()}
    originals = dict(original.named_modules())
    for name, layer in model.named_modules():
        before = originals.get(name)
        if isinstance(layer, sg.BlockSparseLinear) and type(before) is nn.Linear:
            twin = copy.deepcopy(layer)
            twin.weight.data = grad(layer.weight)
            found[f"{name}.weight"] = twin.to_dense().detach()
        elif isinstance(layer, sg.GridMLP) and type(before) is nn.Sequential:
            children = zip(("up_", "activation.", "down_"), before.named_children(), strict=True)
            for prefix, (child, module) in children:
                for part, _ in module.named_parameters():
                    found[f"{name}.{child}.{part}"] = found[f"{name}.{prefix}{part}"]
    return {name: found[name] for name, p in original.named_parameters() if p.requires_grad}


def _note(ours: Measurement, cost: Cost, plain: Measurement) -> str:
    """Returns a measured row's note, which says what the technique saves, or why it does not."""
    applied = ours.recipe
    if ours is plain:
        gradients = sum(gradient.nbytes for gradient in plain.gradients.values())
        shares = f"The parameters' gradients are {gradients / plain.all_bytes:.0%} of that peak"
        if state := plain.optimizer_bytes:
            shares += f", and the optimizer's state {state / plain.all_bytes:.0%}"
        return f"{applied.about}. {shares}."
    if not applied.saves:
        return f"{applied.about}."
    about = f"{applied.about}. It does {cost.flops:.0%} of the FLOPs."
    if applied.how is recipe.micro_backward and not cost.exact:
        about = f"{applied.about}. Batch norm, dropout or an unusual loss changes the gradient."
    ratio = getattr(cost, applied.saves)
    if ratio <= reasons.WORTH_IT:
        return f"{about} It saves {1 - ratio:.0%} of the {applied.saves}."
    if applied.saves == "memory":
        is_idle = not any(event.kind == "recomputed" for event in ours.report.timeline)
        if is_idle and applied.changed.function is recipe.with_recompute:
            about = f"{applied.about}, but finds none to replay."
        return f"{about} It saves little or no memory: {reasons.for_memory(ours.report)}."
    forward_too = applied.changed.function is recipe.with_blocks or applied.how is not None
    why = reasons.for_time(plain.step, applied.layers, forward_too, cost.time)
    return f"{about} It {'is slower' if cost.time > 1 else 'saves little time'}: {why}."


def batch_sizes(model: nn.Module, batch: Batch) -> list[int]:
    """Returns sizes from a sixteenth of the batch up to eight times it, within the limits."""
    given = count(batch)
    sizes = {given} | {given >> i for i in range(1, 5) if given >> i > 1}
    with suppress(ValueError), untouched(model):
        probe = resized(batch, PROBE)[0]
        for size in (2 * given, 4 * given, 8 * given):
            BUTTON.check_batch(model, lambda: forward(model, first(probe)), size)
            sizes.add(size)
    return sorted(sizes)
