"""Every technique on one model, each measured beside the plain step."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal.state import private_rng, untouched
from sparsegrad_lab._internal.torch_private import members
from sparsegrad_lab.batches import count, forward
from sparsegrad_lab.labs._shared.calls import Cache, Call, call
from sparsegrad_lab.labs._shared.limits import BUTTON, PROBE
from sparsegrad_lab.labs._shared.recipe import first, resized
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.model import reasons, recipe
from sparsegrad_lab.labs.model.anatomy import Anatomy
from sparsegrad_lab.labs.model.techniques import TECHNIQUES, DoesNotApply, Recipe, Setting
from sparsegrad_lab.meters.timing import seconds


@dataclass(frozen=True)
class Cost:
    peak_bytes: int
    seconds: float
    memory: float  # with the optimizer's state; this and the next two are relative to plain
    time: float
    flops: float
    cosine: float  # between the whole gradient and the plain one
    exact: bool
    optimizer_bytes: int = 0


@dataclass(frozen=True)
class Row:
    recipe: Recipe | None  # None if the technique does not apply
    note: str
    cost: Cost | None = None


@dataclass(frozen=True)
class SurveyResult:
    title: str
    chosen: str
    rows: dict[str, Row]

    def table(self) -> Iterator[tuple[Any, ...]]:
        columns = [field.name for field in fields(Cost)]
        yield "technique", *columns, "note"
        for name, row in self.rows.items():
            yield name, *(getattr(row.cost, column, "") for column in columns), row.note

    def __str__(self) -> str:
        """No figures: even a convolution's scratch memory differs between processors."""
        lines = [self.title]
        for name, row in self.rows.items():
            state = "not measured yet" if row.recipe else row.note
            if row.cost:
                state = "the same gradients" if row.cost.exact else "other gradients"
            lines.append(f"  {name:18}{state}")
        return "\n".join(lines)


def batch_sizes(model: nn.Module, batch: Any) -> list[int]:
    """From a sixteenth of the batch up to eight times as much, if that is within the limits."""
    given = count(batch)
    sizes = {given} | {given >> i for i in range(1, 5) if given >> i > 1}
    with suppress(ValueError), untouched(model):
        probe = resized(batch, PROBE)[0]
        for size in (2 * given, 4 * given, 8 * given):
            BUTTON.check_batch(model, lambda _: forward(model, first(probe)), size)
            sizes.add(size)
    return sorted(sizes)


class Survey:
    """The techniques for one model at one setting of the controls."""

    def __init__(self, work: Workload, name: str, samples: int, **options: Any) -> None:
        model, batch, loss_fn = work[name]
        self.anatomy = call(Anatomy, model, batch, loss_fn).kept(8).run()
        batch = call(resized, batch, samples).named("part")
        self.setting = Setting(
            model, batch, loss_fn, work.overwrites_inputs(name), samples, **options
        )
        self.planned = {technique: self._plan(technique) for technique in TECHNIQUES}
        weights = sum(p.numel() for p in self.anatomy.model.parameters())
        self.title = f"{name}: {weights:,} parameters, batch {samples}"

    def _plan(self, technique: str) -> Row:
        try:
            found = TECHNIQUES[technique](self.anatomy, self.setting)
        except DoesNotApply as reason:
            return Row(None, f"Does not apply: {reason}.")
        return Row(found, f"{found.about}.")

    def figures(self, chosen: Recipe) -> Call[str]:
        after = call(recipe.cost_of, chosen.step).named("after")
        return call(recipe.describe, self.setting.before, after)

    def standing(self, found: Cache, chosen: str) -> SurveyResult:
        rows: dict[str, Any] = {
            name: found[row.recipe.step] if row.recipe and row.recipe.step in found else row
            for name, row in self.planned.items()
        }
        return SurveyResult(self.title, chosen, rows)

    def measure(self, found: Cache, report: Callable[[float], None]) -> None:
        """Measure what is still missing."""
        recipes = [row.recipe for row in self.planned.values() if row.recipe]
        missing = [each for each in recipes if each.step not in found]
        if not missing:
            return
        plain = _Trial(recipes[0], self.anatomy.model, self.setting.before)
        for done, each in enumerate(missing, 1):
            try:
                trial = plain if each is recipes[0] else _Trial(each, self.anatomy.model)
                cost = trial.against(plain)
                row = Row(each, _note(trial, cost, plain), cost)
            except Exception as error:  # one technique that a model defeats must not hide the rest
                cause = error.__cause__ or error  # a failed replay wraps the model's own error
                row = Row(None, f"Does not run: {type(cause).__name__}: {cause}")
            found.put(each.step, row)
            report(done / len(missing))


class _Trial:
    """A recipe's changed model, with its gradients and its costs."""

    def __init__(self, chosen: Recipe, original: nn.Module, cost: Call[Any] | None = None) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sparsify left")  # the note counts the others
            model = chosen.changed.run()
        self.recipe, self.step = chosen, chosen.step.run(model=model)
        with private_rng(0):  # the same dropout for all
            self.best = seconds(self.step)
        self.gradients = _gradients(model, original)
        self.report = report = cost.run(step=self.step) if cost else recipe.cost_of(self.step)
        self.flops, self.optimizer_bytes = report.flops, recipe.optimizer_bytes(report)
        self.all_bytes = report.peak_bytes + self.optimizer_bytes
        self.best = min(self.best, seconds(self.step) if cost else report.seconds)

    def against(self, plain: "_Trial") -> Cost:
        for _ in range(int(np.clip(0.3 / min(plain.best, self.best), 1, 8))):
            for trial in (plain, self):  # best times count: a laptop has other work to do
                trial.best = min(trial.best, seconds(trial.step))
        sums = np.zeros(4)
        for name, exact in plain.gradients.items():
            a, b = exact.flatten().double(), self.gradients[name].flatten().double()
            sums += [float(x.dot(y)) for x, y in ((a, a), (b, b), (a, b), (a - b, a - b))]
        exact, cosine = sums[3] <= 1e-8 * sums[0], sums[2] / (np.sqrt(sums[0] * sums[1]) or 1)
        return Cost(
            self.report.peak_bytes,
            self.best,
            memory=self.all_bytes / plain.all_bytes,
            time=self.best / plain.best,
            flops=self.flops / (plain.flops or 1),
            cosine=1.0 if exact else float(cosine),
            exact=bool(exact),
            optimizer_bytes=self.optimizer_bytes,
        )


def _gradients(model: nn.Module, original: nn.Module) -> dict[str, Tensor]:
    """By the original's names and in its shapes, also where a layer has been replaced."""

    def grad(p: Tensor) -> Tensor:
        return torch.zeros_like(p) if p.grad is None else p.grad.to_dense()

    found = {name: grad(p) for name, p in model.named_parameters()}
    for name, layer in model.named_modules():
        before = (
            original.get_submodule(name) if type(layer) in (sg.GridMLP, sg.BlockSparseLinear) else 0
        )
        if isinstance(layer, sg.BlockSparseLinear) and type(before) is nn.Linear:
            twin = copy.deepcopy(layer)
            twin.weight.data = grad(layer.weight)
            found[f"{name}.weight"] = twin.to_dense().detach()
        elif isinstance(layer, sg.GridMLP) and type(before) is nn.Sequential:
            for ours, child in zip(("up", "activation", "down"), members(before), strict=True):
                for part, _ in before.get_submodule(child).named_parameters():
                    joint = "." if ours == "activation" else "_"
                    found[f"{name}.{child}.{part}"] = found[f"{name}.{ours}{joint}{part}"]
    return {name: found[name] for name, p in original.named_parameters() if p.requires_grad}


def _note(trial: _Trial, cost: Cost, plain: _Trial) -> str:
    chosen = trial.recipe
    if not chosen.saves:
        gradients = sum(gradient.nbytes for gradient in plain.gradients.values())
        shares = f" The parameters' gradients are {gradients / plain.all_bytes:.0%} of that peak"
        if state := plain.optimizer_bytes:
            shares += f", and the optimizer's state {state / plain.all_bytes:.0%}"
        return f"{chosen.about}.{f'{shares}.' if chosen == plain.recipe else ''}"
    about = f"{chosen.about}; {cost.flops:.0%} of the FLOPs."
    if dict(chosen.step.keywords).get("how") is recipe.micro_backward and not cost.exact:
        about = f"{chosen.about}; batch norm, dropout or an unusual loss can change them."
    ratio = getattr(cost, chosen.saves)
    if ratio <= reasons.WORTH_IT:
        return f"{about} Saves {1 - ratio:.0%} of the {chosen.saves}."
    if chosen.saves == "memory":
        return f"{about} Does not pay: {reasons.for_memory(trial.report)}."
    forward_too = chosen.changed.function is recipe.with_blocks  # the others change only backward
    why = reasons.for_time(plain.step, chosen.layers, forward_too, (plain.best, trial.best))
    return f"{about} Does not pay: {why}."
