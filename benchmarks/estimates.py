"""`estimate` against real steps, its cost on a Llama of 7 billion parameters, and `FitLab`'s moves.

python benchmarks/estimates.py
"""

from functools import partial

import process
import real_models
import torch
from common import allocator_peak, describe_machine, table

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab.labs import FitLab
from sparsegrad_lab.meters.timing import seconds


def real_step(model, inputs, loss_fn, optimizer=None, autocast=False):
    def step():
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = (loss_fn or batches.own_loss)(batches.forward(model, inputs))
        loss.backward()
        if optimizer:
            optimizer.step()

    return step


def real_total(model, optimizer, step, warm_up=1):
    for _ in range(warm_up):
        step()
    held = [*model.parameters(), *model.buffers(), *batches.tensors(optimizer.state)]
    return sum(x.nbytes for x in held) + allocator_peak(step)


def ratio(model, inputs, loss_fn, optimizer=None, autocast=False):
    """Returns the estimate over the real figure: the peak, or with an optimizer the total."""
    with torch.autocast("cpu", enabled=autocast):
        found = sg.estimate(model, inputs, loss_fn=loss_fn, optimizer=optimizer)
    step = real_step(model, inputs, loss_fn, optimizer, autocast)
    if optimizer is None:
        return found.peak_bytes / allocator_peak(step)
    return found.total_bytes / real_total(model, optimizer, step)


def accuracy():
    for name in (*real_models.MODELS, process.DISTIL, process.SMOL, process.RESNET, process.DINO):
        is_small = name in real_models.MODELS
        model, inputs, loss_fn = real_models.build(name) if is_small else process.MODELS[name][0]()
        run = partial(ratio, model.train(), inputs, loss_fn)
        ratios = run(), run(torch.optim.AdamW(model.parameters())), run(autocast=True)
        yield name, *(f"{each:.3f}" for each in ratios)


def moves():
    lab = FitLab()
    for name, value in {"batch_size": 3, "length": 512, "size": "355M", "tiles": True}.items():
        yield f"`{name}`", f"{seconds(partial(lab.set, **{name: value})):.2f}"


if __name__ == "__main__":
    describe_machine()
    header = "Estimated, GiB", "Process, MiB", "`estimate`, s", "`largest_batch`, s"
    table(header, [process.fresh(process.llama_7b)])
    table(["`FitLab`'s control", "A move, s"], moves())
    table(["Estimate ÷ real", "Peak", "Total with AdamW", "Peak under autocast"], accuracy())
