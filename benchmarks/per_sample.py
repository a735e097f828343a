"""Per-sample gradients and clipped sums, beside a loop, vmap, torch's expanded weights and Opacus.

Each contender's answer is first checked against ours. One that fails or refuses is shown as such.
"""

import copy
import ctypes
import platform
import warnings
from functools import partial

import real_models
import torch
import torch.nn.functional as F
from common import allocator_peak, describe_machine, table
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab.labs.per_sample_cost.recipe import losses, methods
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


class Criterion:
    """One loss per sample, as Opacus wants it. A text's is the mean over its next tokens."""

    reduction = "sum"

    def __call__(self, output, labels):
        if labels.dim() == 1:
            return losses(output, labels)
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        each = losses(output.logits.flatten(0, 1), labels.flatten()).view_as(labels)
        return each.sum(1) / (labels >= 0).sum(1)


def opacus(model, inputs, labels, *, ghost):
    """Its clipped sum, by ghost clipping or from the per-sample gradients of its hooks."""
    if labels is None:  # it needs the loss apart from the model, and positions for each sample
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        inputs["position_ids"] = torch.arange(labels.shape[1]).repeat(len(labels), 1)
    limit, options = {"max_grad_norm": 1.0}, {"loss_reduction": "sum"}
    if ghost:
        module = GradSampleModuleFastGradientClipping(copy.deepcopy(model), **limit, **options)
    else:
        module = GradSampleModule(copy.deepcopy(model), **options)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(trainable, 0),
        noise_multiplier=0,
        expected_batch_size=len(labels),
        **limit,
        **options,
    )
    criterion = Criterion()
    clipping = ghost and DPLossFastGradientClipping(module, optimizer, criterion, "sum")

    def work():
        if ghost:
            clipping(batches.forward(module, inputs), labels).backward()
        else:
            criterion(batches.forward(module, inputs), labels).sum().backward()
            optimizer.clip_and_accumulate()
        grads = [parameter.grad if ghost else parameter.summed_grad for parameter in trainable]
        optimizer.zero_grad(set_to_none=True)
        return grads

    return work


def objection(work, reference):
    """Why a peer is not timed, if it is not. Both draw the same dropout masks."""

    def answer(contender):
        torch.manual_seed(0)
        found = contender()
        return found.values() if isinstance(found, dict) else found

    ours = answer(reference)
    try:
        pairs = list(zip(ours, answer(work), strict=True))
    except (RuntimeError, NotImplementedError, ValueError, AttributeError, TypeError):
        return "fails"
    return None if all((a - b).norm() <= 1e-2 * a.norm() + 1e-5 for a, b in pairs) else "differs"


def on_images(make, size):
    return make(), *sg.load_dataset("fashion-mnist")[0][:size]


def gradients_row(name, make, size):
    model, x, y = on_images(make, size)
    works, first, second = methods(model, x, y), copy.deepcopy(model), copy.deepcopy(model)
    works["torch"] = collected(call_for_per_sample_grads(first, batch_size=size), first, x, y)
    works["hooks"] = collected(GradSampleModule(second, loss_reduction="sum"), second, x, y)
    peers, ours = ("loop", "vmap", "torch", "hooks"), "per_sample_grads"
    cells = {peer: objection(works[peer], works[ours]) for peer in peers}
    timed = {key: works[key] for key in (*peers, ours) if not cells.get(key)}
    times = side_by_side(timed, 15 if size < 100 else 3)
    cells |= {key: f"{time * 1e3:.1f}" for key, time in times.items()}
    best = min(time for key, time in times.items() if key != ours)
    ratios = (f"{times[ours] / other:.2f}×" for other in (times["torch"], best))
    return name, size, *cells.values(), *ratios


def clipping_row(name, model, inputs, labels, rounds):
    """With no labels, the model computes its own loss."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def plain():
        loss = model(**inputs).loss if labels is None else losses(model(inputs), labels).sum()
        return torch.autograd.grad(loss, trainable)

    def ours():
        return sg.clipped_grads(model, None if labels is None else losses, inputs, labels, 1.0)

    works, cells = {"plain": plain}, {}
    for peer in ("hooks", "ghost"):
        try:
            work = opacus(model, inputs, labels, ghost=peer == "ghost")
            cells[peer] = objection(work, ours)
        except NotImplementedError:
            cells[peer] = "refuses"
        if not cells[peer]:
            works[peer] = work
    works["ours"] = ours
    # Hooks fill the caches with per-sample gradients, which would slow whoever came next.
    hooks = {key: work for key, work in works.items() if key in ("plain", "hooks")}
    others = {key: work for key, work in works.items() if key != "hooks"}
    peak = allocator_peak(plain)
    for group, count in ((hooks, max(rounds // 5, 2)), (others, rounds)):
        times = side_by_side(group, count)
        for key in [*group][1:]:
            memory = allocator_peak(group[key]) / peak
            cells[key] = f"{times[key] / times['plain']:.2f}×, {memory:.2f}×"
    step = f"{times['plain'] * 1e3:.1f} ms, {peak / 2**20:.1f} MiB"
    return name, batches.count(inputs), step, *cells.values(), ours().route


def clipping_rows(makers):
    for name, make in makers.items():
        yield clipping_row(name, *on_images(make, 64), 200 if name == "MLP" else 40)
        yield clipping_row(name, *on_images(make, 640), 15)
    for name in ("GPT-2", "Llama", "Llama with LoRA"):
        yield clipping_row(name, *real_models.build(name), 30)
    model, images, _ = real_models.build("ViT")
    labels = torch.randint(10, (len(images),))
    yield clipping_row("ViT", model, images, labels, 30)
    for block in model.blocks:  # Opacus fails on its random numbers
        block.drop_path1 = block.drop_path2 = nn.Identity()
    yield clipping_row("ViT, no stochastic depth", model, images, labels, 30)
    for name in ("GPT-2", "Llama"):
        wider = real_models.MODELS[name](width=256, words=8000, samples=8, tokens=64)
        yield clipping_row(f"{name}, width 256", *wider, 7)


def fallback_rows(makers):
    """A PReLU at the very end has no rule. A loop keeps every gradient, or only their sum."""
    for name, make in makers.items():
        model, x, y = on_images(lambda make=make: nn.Sequential(make(), nn.PReLU()), 64)

        def loop(clip, model=model, x=x, y=y):
            totals = [p.new_zeros(1 if clip else len(x), *p.shape) for p in model.parameters()]
            for b in range(len(x)):
                grads = torch.autograd.grad(
                    losses(model(x[b, None]), y[b, None]), model.parameters()
                )
                norm = torch.nn.utils.get_total_norm(grads).item() if clip else 1
                for total, grad in zip(totals, grads, strict=True):
                    total[0 if clip else b].add_(grad, alpha=1 / max(norm, 1))
                del grads, grad

        for function, limit in ((sg.per_sample_grads, ()), (sg.clipped_grads, (1.0,))):
            ours = partial(function, model, losses, x, y, *limit)
            works = {"loop": partial(loop, bool(limit)), "ours": ours}
            times = side_by_side(works, 5)
            peaks = {key: allocator_peak(work) for key, work in works.items()}
            ratios = (f"{m['ours'] / m['loop']:.2f}×" for m in (times, peaks))
            yield name, function.__name__, ours().route, *ratios


def recycle_pages():
    """Have glibc keep freed memory. Otherwise a large result's time depends on who ran before."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)


if __name__ == "__main__":
    describe_machine()
    warnings.simplefilter("ignore")  # Opacus warns about its own hooks
    torch.manual_seed(0)
    makers = {"MLP": sg.models.mlp, "CNN": sg.models.cnn2d, "Transformer": Transformer}
    contenders = ["Plain step", "Opacus hooks", "Opacus ghost", "clipped_grads"]
    table(["Time and memory", "Batch", *contenders, "Route"], clipping_rows(makers))
    table(["Fallback", "Function", "Route", "Time against a loop", "Memory"], fallback_rows(makers))
    recycle_pages()
    contenders = ["Loop", "vmap", "torch's expanded weights", "Opacus hooks", "per_sample_grads"]
    table(
        ["ms", "Batch", *contenders, "Against torch's", "Against the fastest peer"],
        (gradients_row(*model, size) for model in makers.items() for size in (64, 640)),
    )
