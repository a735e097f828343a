"""Budgets, planning time and op-level recompute, beside plain autograd and torch's checkpoints.

A step is forward and backward with a mean for its loss. Peaks are the allocator's own count.
"""

import math
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torchvision
from common import allocator_peak, describe_machine, gelu_chain, table
from torch import nn
from torch.utils import checkpoint as torch_checkpoint

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.rotor import optimal
from sparsegrad_lab.checkpointing.schedule import Chain, Stage
from sparsegrad_lab.meters.flops import count_flops
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.meters.timing import seconds, side_by_side

MIB = 2**20


class WrittenOutGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def uneven_chain():
    widths = np.random.default_rng(0).choice([32, 64, 128, 256, 1024], 25).tolist()
    blocks = (nn.Sequential(nn.Linear(a, b), nn.GELU()) for a, b in pairwise(widths))
    return nn.Sequential(*blocks), torch.randn(2048, widths[0])


def resnet():
    net = torchvision.models.resnet18()
    net.relu.inplace = False  # checkpoint_sequential cannot cut before an in-place op
    stem, blocks = (
        list(net.children())[:4],
        [b for layer in list(net.children())[4:8] for b in layer],
    )
    return nn.Sequential(*stem, *blocks, net.avgpool, nn.Flatten(), net.fc), torch.randn(
        32, 3, 128, 128
    )


def step_of(forward, model, x):
    def step():
        output = forward(x)
        output.mean().backward()
        model.zero_grad()

    return step


def forward_calls(step, model):
    calls = []
    hooks = [child.register_forward_pre_hook(lambda *_: calls.append(1)) for child in model]
    step()
    for hook in hooks:
        hook.remove()
    return len(calls)


def segmented(model, segments):
    return partial(torch_checkpoint.checkpoint_sequential, model, segments, use_reentrant=False)


def selective(model):
    """Torch's selective checkpoint around the chain, storing products and replaying the rest."""
    contexts = partial(
        torch_checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def forward(x):
        return torch_checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    return forward


def budgets(model, x, segment_counts, extra_mib=()):
    steps = {"plain": step_of(model, model, x)}
    peaks = {k: allocator_peak(step_of(segmented(model, k), model, x)) for k in segment_counts}
    best = min(peaks, key=peaks.get)
    rival = f"checkpoint_sequential, {best} segments (its best)"
    steps[rival] = step_of(segmented(model, best), model, x)
    try:
        sg.fit_budget(model, x, 0, loss_fn=torch.mean)
    except ValueError as error:
        smallest = error.smallest
    predicted = {}
    for budget in [peaks[best], *([mib * MIB for mib in extra_mib] or [smallest])]:
        fitted = sg.fit_budget(model, x, max(budget, smallest), loss_fn=torch.mean)
        name = f"fit_budget, {max(budget, smallest) / MIB:.2f} MiB"
        steps[name], predicted[name] = (
            step_of(fitted, model, x),
            f"{fitted.predicted_peak_bytes / MIB:.2f}",
        )
    times, flops = side_by_side(steps, 3), {name: count_flops(step) for name, step in steps.items()}
    for name, step in steps.items():
        yield (
            name,
            f"{allocator_peak(step) / MIB:.2f}",
            predicted.get(name, ""),
            forward_calls(step, model),
            f"{flops[name] / flops['plain']:.2f}×",
            f"{times[name] / times[rival]:.2f}×",
        )


def op_level(model, x):
    forwards = {
        "plain": model,
        "recompute": sg.recompute()(model),
        "torch's selective checkpoint": selective(model),
    }
    steps = {name: step_of(forward, model, x) for name, forward in forwards.items()}
    times, memory = (
        side_by_side(steps, 7),
        {name: trace_memory(step) for name, step in steps.items()},
    )
    for name, seen in memory.items():
        yield (
            name,
            f"{seen.saved_bytes / MIB:.0f}",
            f"{memory['plain'].saved_bytes / seen.saved_bytes:.2f}×",
            f"{seen.peak_bytes / MIB:.0f}",
            f"{times[name] / times['plain']:.2f}×",
        )


def overhead(name, width, batch, rounds):
    """Every block of the bundled transformer is a checkpoint."""
    model, x = sg.models.transformer(width), torch.randn(batch, 1, 28, 28)

    def with_blocks_in(checkpoint):
        def forward(h):
            for part, layer in model.named_children():
                h = checkpoint(layer, h) if part.startswith("block") else layer(h)
            return h

        return step_of(forward, model, x)

    steps = {
        "plain": step_of(model, model, x),
        "torch": with_blocks_in(partial(torch_checkpoint.checkpoint, use_reentrant=False)),
        "ours": with_blocks_in(sg.checkpoint),
    }
    plain, theirs, ours = side_by_side(steps, rounds).values()
    h = model.patches(x)
    block = side_by_side({"block": lambda: model.block1(h)}, 9)["block"]
    ratios = theirs / plain, ours / plain, ours / theirs
    return name, f"{1e3 * block:.0f}", *(f"{ratio:.2f}×" for ratio in ratios)


def planning():
    sizes = np.random.default_rng(0).integers(10**5, 10**6, (100, 3)).tolist()
    stages = [
        Stage(cost, y, inner, True, False, y + inner, 3 * y + inner, 1000)
        for cost, y, inner in sizes
    ]
    model, x = gelu_chain()
    works = {
        "The optimal plan for 100 unequal stages": lambda: optimal(Chain(stages), 15 * 10**6),
        "revolve(1000, 10)": lambda: sg.revolve(1000, 10),
        "fit_budget on the GELU chain, measuring included": lambda: sg.fit_budget(
            model, x, 16 * MIB
        ),
    }
    return ((name, f"{seconds(work):.2f}") for name, work in works.items())


if __name__ == "__main__":
    describe_machine()
    torch.manual_seed(0)
    sizes = ("Width 64, batch 32", 64, 32, 300), ("Width 256, batch 32", 256, 32, 80)
    sizes += (("Width 512, batch 1", 512, 1, 100),)  # reading the weights is most of its work
    table(
        [
            "Transformer",
            "A block's forward, ms",
            "Torch's ÷ plain",
            "Ours ÷ plain",
            "Ours ÷ torch's",
        ],
        (overhead(*size) for size in sizes),
    )
    columns = ["Peak MiB", "Predicted", "Forward calls", "FLOPs", "Time"]
    table(
        ["64 × (Linear 128, GELU), batch 2048", *columns],
        budgets(*gelu_chain(), (6, 7, 8, 9, 10, 16), (24, 16)),
    )
    table(["24 uneven blocks, batch 2048", *columns], budgets(*uneven_chain(), range(2, 13)))
    table(["ResNet-18, 32 images of 128²", *columns], budgets(*resnet(), range(2, 8)))
    columns = ["Saved MiB", "Lower by", "Peak MiB", "Time"]
    table(["The GELU chain", *columns], op_level(*gelu_chain()))
    table(["With GELU written out", *columns], op_level(*gelu_chain(WrittenOutGELU)))
    table(["Planning", "Seconds"], planning())
