"""Per-sample gradients and clipped sums, beside a loop, vmap, torch's expanded weights and Opacus.

Each contender's answer is first checked against ours. One that fails or refuses is shown as such.
"""

import copy
import warnings

import torch
from common import describe_machine, table
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import sparsegrad_lab as sg
from sparsegrad_lab.labs.per_sample_cost.recipe import losses, methods
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.meters.timing import side_by_side


class Transformer(nn.Module):
    """Two blocks over an image's 28 rows, with attention written out for the peers' sake."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Linear(28, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
                    nn.Linear(width, width),
                    nn.Sequential(
                        nn.LayerNorm(width),
                        nn.Linear(width, 2 * width),
                        nn.GELU(),
                        nn.Linear(2 * width, width),
                    ),
                ]
            )
            for _ in range(2)
        )

    def forward(self, images):
        x = self.embed(images[:, 0])
        for project, mix, feed in self.blocks:
            q, k, v = project(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            x = x + mix(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))
            x = x + feed(x)
        return self.head(x.mean(1))


def collected(forward, model, x, y):
    def work():
        losses(forward(x), y).sum().backward()
        grads = [parameter.grad_sample for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.grad = parameter.grad_sample = None
        return grads

    return work


def ghost(model, x, y):
    options = {"max_grad_norm": 1.0, "loss_reduction": "sum"}
    module = GradSampleModuleFastGradientClipping(copy.deepcopy(model), **options)
    sgd = torch.optim.SGD(module.parameters(), 0)
    optimizer = DPOptimizerFastGradientClipping(
        sgd, noise_multiplier=0, expected_batch_size=len(x), **options
    )
    criterion = DPLossFastGradientClipping(
        module, optimizer, nn.CrossEntropyLoss(reduction="sum"), "sum"
    )

    def work():
        criterion(module(x), y).backward()
        grads = [parameter.grad for parameter in module.parameters()]
        optimizer.zero_grad(set_to_none=True)
        return grads

    return work


def agrees(work, reference):
    ours, theirs = (list(r.values()) if isinstance(r, dict) else r for r in (reference(), work()))
    return all((a - b).norm() <= 1e-2 * a.norm() + 1e-5 for a, b in zip(ours, theirs, strict=True))


def row(name, make, size):
    model, (x, y) = make(), sg.load_dataset("fashion-mnist")[0][:size]
    works, first, second = methods(model, x, y), copy.deepcopy(model), copy.deepcopy(model)
    works["torch"] = collected(call_for_per_sample_grads(first, batch_size=size), first, x, y)
    works["hooks"] = collected(GradSampleModule(second, loss_reduction="sum"), second, x, y)
    works["ghost"] = ghost(model, x, y)
    cells = {}
    for peer in ("loop", "vmap", "torch", "hooks", "ghost"):
        try:
            if not agrees(
                works[peer], works["clipped_grads" if peer == "ghost" else "per_sample_grads"]
            ):
                cells[peer] = "differs"
        except (RuntimeError, NotImplementedError):
            cells[peer] = "fails"
    works = {key: work for key, work in works.items() if key not in cells}
    small = {
        key: works.pop(key) for key in ("plain step", "clipped_grads", "ghost") if key in works
    }
    rounds = 7 if size < 100 else 2
    # Whether a large result gets recycled or fresh pages depends on who ran just before.
    forth, back = (
        side_by_side(dict(order), rounds) for order in (works.items(), reversed(works.items()))
    )
    times = {key: max(forth[key], back[key]) for key in works} | side_by_side(small, 10 * rounds)
    cells |= {key: f"{time * 1e3:.1f}" for key, time in times.items()}
    peaks = {key: trace_memory(work).peak_bytes for key, work in small.items()}
    best = min(times[key] for key in works if key != "per_sample_grads")
    return (
        (
            name,
            size,
            *(cells[k] for k in ("loop", "vmap", "torch", "hooks", "per_sample_grads")),
            f"{times['per_sample_grads'] / best:.2f}×",
        ),
        (
            name,
            size,
            *(cells[k] for k in ("plain step", "ghost", "clipped_grads")),
            *(f"{m['clipped_grads'] / m['plain step']:.2f}×" for m in (times, peaks)),
        ),
    )


if __name__ == "__main__":
    describe_machine()
    warnings.simplefilter("ignore")  # Opacus warns about its own hooks
    torch.manual_seed(0)
    makers = {"MLP": sg.models.mlp, "CNN": sg.models.cnn2d, "Transformer": Transformer}
    grads, clipped = zip(
        *(row(*model, size) for model in makers.items() for size in (64, 640)), strict=True
    )
    peers = ["Loop", "vmap", "torch's expanded weights", "Opacus hooks"]
    table(["ms", "Batch", *peers, "per_sample_grads", "Against the fastest peer"], grads)
    table(
        [
            "ms",
            "Batch",
            "Plain step",
            "Opacus ghost",
            "clipped_grads",
            "Time against plain",
            "Memory against plain",
        ],
        clipped,
    )
