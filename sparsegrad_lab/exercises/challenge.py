"""Lesson 09's challenge is to reach an accuracy inside a memory budget and a work budget."""

from functools import cache, partial
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab.checkpointing.budget.fitted import Fitted, plan_of
from sparsegrad_lab.exercises.pictures import Goal
from sparsegrad_lab.exercises.verdict import Function, Task, Verdict, Wrong
from sparsegrad_lab.labs._shared.workload import FASHION
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.sparse.layers import SparseGradLayer

Figures = tuple[float, float, float]  # a step's peak in MiB, all steps' GFLOP, and percent right
BATCH_SIZE, EPOCHS = 400, 3
MOST_MIB, MOST_GFLOP, LEAST_ACCURACY = 3.5, 33, 78
LEEWAY = 2  # points that another seed may cost an answer which reaches the goal with the lesson's
MOST_SHARE = 0.2  # Up to this share, the compiled loops skip work in layers of this width.


def challenge(model: nn.Sequential, images: Tensor, loss_fn: Function) -> nn.Module:
    sg.sparsify(model, sg.Fixed(0.2, pick="sampled"))  # first, so that the plan allows for it
    return sg.fit_budget(model, images, int(3.5 * 2**20), loss_fn=loss_fn)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def fresh_model() -> nn.Sequential:
    first = nn.Linear(784, 128)
    blocks = [Residual(nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 128)) for _ in range(10)]
    return nn.Sequential(nn.Flatten(), first, *blocks, nn.Linear(128, 10))


def _why_the_peak_is_high(module: nn.Module, images: Tensor, peak: int, sparse: bool) -> str:
    if (plan := plan_of(module)) is None:
        advice = "Some activations must be replayed, and not stored."
        if sparse:
            advice = f"A sparse backward pass stores as many tensors as a dense one. {advice}"
        if sparse and not any(isinstance(inner, Fitted) for inner in module.modules()):
            advice += " If you called fit_budget, return its result: it leaves the model as it is."
        return advice
    planned = plan.predicted_peak_bytes
    if plan.example_shape != images.shape:
        return "The plan was made for another input. Give fit_budget the whole batch of images."
    # A plan that was made for these layers and this batch is never exceeded.
    if sparse and peak > planned:
        return (
            "The order is wrong: fit_budget planned for dense layers, and the sparse ones need "
            "more memory in backward. Call sparsify first, and fit_budget after it."
        )
    return f"The plan needs {planned / 2**20:.2f} MiB. Give fit_budget a smaller budget."


def _advice(module: nn.Module, images: Tensor, peak: int, shares: list[float]) -> list[str]:
    """Returns what to say if the peak, the work or the accuracy misses its goal.

    `shares` has the share that each sparse layer kept. Only what is not yet in use is advised.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, SparseGradLayer)]
    least, most, plan = min(shares, default=1), max(shares, default=1), plan_of(module)
    work = "Only a sparse backward pass can lower it."
    if layers and most > MOST_SHARE + 0.01:
        work = f"A layer keeps {most:.0%} of its gradient. Keep at most {MOST_SHARE:.0%}."
    elif layers and sum(type(layer) is nn.Linear for layer in module.modules()) > 1:
        work = "Some layers before the head are still dense. Make them sparse too."
    elif layers and plan and plan.predicted_peak_bytes < 0.9 * MOST_MIB * 2**20:
        work = "Replays add work, and the plan uses less memory than it may. Raise its budget."
    elif layers:
        work = "You replay too much. Use no checkpoints of your own, and let fit_budget choose."
    accuracy = "Compare your answer with the plain model, one change at a time."
    if any(layer.depth == 0 for layer in layers):
        accuracy = "The last layer is sparse too, which ruins training. Leave dense_head=True."
    elif any(layer.policy.pick != "sampled" for layer in layers):
        accuracy = "Your gradient is wrong on average. Give the policy another `pick`."
    elif least < MOST_SHARE - 0.01:
        accuracy = f"A layer keeps only {least:.0%}. Up to {MOST_SHARE:.0%} still saves work."
    return [
        f"The peak is too high. {_why_the_peak_is_high(module, images, peak, bool(layers))}",
        f"The work is too high. {work}",
        f"The accuracy is too low. {accuracy}",
    ]


@torch.enable_grad()
def _train(function: Function, seed: int) -> tuple[Figures, list[str]]:
    """Trains the answer's module. Returns its figures, and what to say if each is not enough."""
    (train, test), model = FASHION.run(), fresh_model()
    images, labels = train[:BATCH_SIZE]
    parameters, loss_fn = set(model.parameters()), partial(F.cross_entropy, target=labels)
    module = function(model, images.clone(), loss_fn)
    if not isinstance(module, nn.Module):
        raise Wrong(f"must return the module to train, got {module!r:.80}")

    def peak() -> int:
        module.zero_grad()
        return trace_memory(lambda: loss_fn(module(images)).backward()).peak_bytes

    first = peak()
    if set(module.parameters()) != parameters or any(p.grad is None for p in parameters):
        raise Wrong("must train all the parameters of the model that it is given, and no others.")
    if sg.evaluate(module, test).accuracy > 0.3:  # a guess gets a tenth right
        raise Wrong("must not train the model itself, since that work would not be counted.")
    histories = []
    options: dict[str, Any] = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "seed": seed}
    flops = count_flops(lambda: histories.append(sg.fit(module, train, **options, progress=False)))
    shares = [float(np.mean(layer.kept)) for layer in histories[0].layers.values()]
    figures = max(first, peak()) / 2**20, flops / 1e9, 100 * sg.evaluate(module, test).accuracy
    return figures, _advice(module, images, first, shares)


@cache
def _plain(seed: int) -> Figures:
    """Returns the figures of the model as it is given."""
    with private_rng(seed):
        return _train(lambda model, *_: model, seed)[0]


class Challenge(Task):
    """The answer's module is trained and measured, and has to meet three goals."""

    def mark(self, function: Function, seed: int) -> Verdict:
        try:
            with private_rng(seed), catch_warnings():
                filterwarnings("ignore", ".*exceeds its budget")  # The verdict says what to do.
                figures, texts = _train(function, seed)
            peak, work, accuracy = zip(figures, _plain(seed), strict=True)
        except Exception as error:
            return self.verdict(False, self.explain(error, function))
        least = LEAST_ACCURACY - LEEWAY * (seed != 0)
        goals = (
            Goal("Peak", "MiB in one step", *peak, MOST_MIB),
            Goal("Work", "GFLOP in all steps", *work, MOST_GFLOP),
            Goal("Accuracy", "percent of the test images", *accuracy, least, True),
        )
        advice = [text for goal, text in zip(goals, texts, strict=True) if not goal.met]
        message = "\n".join([f"meets {3 - len(advice)} of the 3 goals.", *advice])
        return self.verdict(not advice, message, goals)


CHALLENGE = Challenge(
    solution=challenge,
    hints=(
        "You need two techniques. One lowers the peak and adds work, and the other lowers the work "
        "and may cost accuracy.",
        "Use `sg.sparsify` and `sg.fit_budget`. Which must come first, if the plan is to know what "
        "a sparse layer's backward pass needs?",
        "`top` loses too much at any share that saves work here. Lesson 03 has a better pick.",
    ),
)
