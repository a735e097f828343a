"""`fit_budget` on real architectures, beside the other ways to lower a step's peak.

python benchmarks/language_models.py [rivals] [work] [nine]

Peaks are the allocator's own count. The rivals include torch.compile, which needs a C++ compiler
and some minutes.
"""

import copy
import sys
import warnings
from functools import partial

import real_models
import torch
import torch._functorch.config
import torch.utils.checkpoint
import transformers
from common import allocator_peak, describe_machine, table

import sparsegrad_lab as sg
from sparsegrad_lab.batches import forward, take
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.timing import side_by_side

MIB = 2**20
TARGETS = {"Llama": 100, "GPT-2": 150}  # MiB


def large(name, depth=8):
    torch.manual_seed(0)
    model, inputs, _ = real_models.MODELS[name](depth, 256, 8000, samples=8, tokens=256)
    return model.train(), {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"]}


def step(model, inputs, parts=1):
    model.zero_grad()
    for i in range(parts):
        part = take(inputs, slice(i, None, parts)) if parts > 1 else inputs
        (model(**part).loss / parts).backward()
    model.zero_grad()


def every_nth(name, model, n=1):
    model = copy.deepcopy(model)
    for block in [*real_models.BLOCKS[name](model)][::n]:
        block.forward = partial(
            torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False
        )
    return model


def without_a_cache(model, inputs):
    return {**inputs, "use_cache": False} if hasattr(model, "generate") else inputs


def smallest(model, inputs, loss_fn=None):
    try:
        sg.fit_budget(model, inputs, 0, loss_fn=loss_fn)
    except ValueError as error:
        return error.smallest


def compiled(model, inputs, share):
    """Each share gets a function of its own, since the compiler keeps its results by the code."""
    names = {"model": model}
    exec("def call(**inputs): return model(**inputs)", names)
    function = torch.compile(names["call"])

    def run():
        with torch._functorch.config.patch(activation_memory_budget=share):
            function(**inputs).loss.backward()
        model.zero_grad()

    run()
    return run


def rivals(name):
    model, inputs = large(name)
    own, lean = copy.deepcopy(model), without_a_cache(model, inputs)
    own.gradient_checkpointing_enable()
    fit = partial(sg.fit_budget, model, inputs)
    steps = {
        "plain": partial(step, model, inputs),
        "its own checkpointing": partial(step, own, lean),
        f"**`fit_budget`, {TARGETS[name]} MiB**": partial(step, fit(TARGETS[name] * MIB), inputs),
        "`fit_budget`, its floor": partial(step, fit(smallest(model, inputs)), inputs),
        "8 micro-batches": partial(step, model, lean, parts=8),
        **{
            f"`torch.compile`, `activation_memory_budget={share}`": compiled(model, lean, share)
            for share in (1.0, 0.5, 0.1)
        },
    }
    times = side_by_side(steps, 5)
    for label, run in steps.items():
        ratio = times[label] / times["its own checkpointing"]
        yield label, f"{allocator_peak(run) / MIB:.0f}", f"{ratio:.2f}×"


def work(name):
    model, inputs = large(name)
    plain = count_flops(partial(step, model, inputs))
    for n in (8, 4, 3, 2, 1):
        rival = partial(step, every_nth(name, model, n), without_a_cache(model, inputs))
        budget = allocator_peak(rival)
        ours = partial(step, sg.fit_budget(model, inputs, budget), inputs)
        ratios = (f"{count_flops(run) / plain:.3f}×" for run in (rival, ours))
        yield name, n, f"{budget / MIB:.0f}", f"{allocator_peak(ours) / MIB:.0f}", *ratios


def nine(name):
    model, inputs, loss_fn = real_models.build(name)

    def peak(module, inputs):
        def run():
            output = forward(module, inputs)  # held to the end, as the plan allows
            (loss_fn(output) if loss_fn else output.loss).backward()

        module.zero_grad()
        return allocator_peak(run)

    plain, least = peak(model, inputs), smallest(model, inputs, loss_fn)
    by_hand = peak(every_nth(name, model), without_a_cache(model, inputs))
    over, off = [], []
    for share in (0, 0.25, 0.5, 0.75, 1):
        budget = int(least + share * (plain - least))
        fitted = sg.fit_budget(model, inputs, budget, loss_fn=loss_fn)
        over.append((found := peak(fitted, inputs)) / budget)
        off.append(abs(fitted.predicted_peak_bytes / found - 1))
    sizes = (f"{size / MIB:.1f}" for size in (plain, by_hand, least))
    return name, *sizes, f"{least / by_hand:.2f}×", f"{max(over):.3f}", f"{max(off):.1%}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    describe_machine()
    chosen = sys.argv[1:] or ["rivals", "work", "nine"]
    for name in TARGETS if "rivals" in chosen else ():
        table([name, "Peak MiB", "Time ÷ its own checkpointing"], rivals(name))
    if "work" in chosen:
        header = ["Model", "Every n-th block", "Its peak MiB", "Ours", "Its FLOPs", "Ours"]
        table(header, (row for name in TARGETS for row in work(name)))
    if "nine" in chosen:
        header = ["Model", "Plain MiB", "Blocks checkpointed", "`fit_budget`'s floor", "Ratio"]
        header += ["Most peak ÷ budget", "Worst prediction"]
        table(header, map(nine, real_models.MODELS))
