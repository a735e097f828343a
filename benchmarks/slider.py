"""A MaskLab slider move, backward pass and PNG included, against building a figure anew.

The plain figure is what a callback written with `plt.subplots` costs: three panels of arrays
that are already computed, with no backward pass.
"""

import io
import itertools
import time
from functools import partial

import numpy as np
import torch
from common import describe_machine, table
from matplotlib.figure import Figure
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab import labs
from sparsegrad_lab.labs import MaskLab
from sparsegrad_lab.labs.masks.view import MaskView
from sparsegrad_lab.meters.timing import seconds, side_by_side


def three_panels(result):
    figure = Figure((9, 5.6), dpi=100)
    mask, rule, cut = figure.subplots(1, 3)
    mask.imshow(result.mask.reshape(len(result.mask), -1), aspect="auto", interpolation="nearest")
    mask.set(title="Mask", xlabel="entry", ylabel="sample")
    for layer in result.layers:
        rule.plot(layer.error, layer.K / layer.N, "o", label=layer.name)
    rule.set(title="Share kept", xlabel="error", ylabel="K / N")
    rule.legend()
    cut.plot(np.sort(result.gradient[result.row].ravel())[::-1])
    cut.set(title="The cut", xlabel="rank", ylabel="|g|")
    figure.savefig(io.BytesIO(), format="png")


def row(model):
    lab = MaskLab(model)
    values = itertools.cycle(np.linspace(0.02, 0.6, 30))

    def move():
        lab.controls["S_min"].value = next(values)

    works = {
        "move": move,
        "plain": lambda: three_panels(lab.result),
        "own": lambda: MaskView().render(lab.result),
    }
    times = side_by_side(works, rounds=30)
    ratios = (
        f"{times[name] * 1e3:.0f} ms ({times[name] / times['move']:.1f}×)"
        for name in ("plain", "own")
    )
    return model, f"{times['move'] * 1e3:.0f} ms", *ratios


def deep_rows():
    """Each move is to a value that the lab has not seen."""
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(98))
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), *blocks, nn.Linear(64, 10))
    for name, control, values in [
        ("MaskLab", "S_max", (0.7, 0.6, 0.5)),
        ("PerSampleLab", "clip", (0.3, 0.4, 0.5)),
        ("ModelLab", "budget", (50, 40, 30)),
        ("ScheduleLab", "budget", (60, 72, 84)),
        ("MemoryLab", "batch_size", (100, 80, 60)),
    ]:
        start = time.perf_counter()
        lab = getattr(labs, name)(model=model, batch=sg.load_dataset("mnist")[0][:128])
        opening = time.perf_counter() - start
        lab._picture.screen = [900, 1, False]  # as a browser reports it, which allows drafts
        slider, rest = lab.controls[control], partial(lab._picture._on_message, {"rest": True})
        times = [(seconds(partial(setattr, slider, "value", v)), seconds(rest)) for v in values]
        moves, rests = np.median(times, 0)
        yield name, f"{opening:.1f} s", f"`{control}`", f"{moves:.2f} s", f"{rests:.2f} s"


if __name__ == "__main__":
    describe_machine()
    header = ["Model", "Slider move", "A new three-panel figure", "The lab's figure, rebuilt"]
    table(header, map(row, ["MLP", "1-D CNN", "2-D CNN"]))
    torch.manual_seed(0)
    table(["Lab", "Opens in", "Control", "A move", "At its rest"], deep_rows())
