"""A training step with each remedy: estimated, scaled up from a small model, or run for real."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import each_tensor, loss_of
from sparsegrad_lab.labs._shared.recipe import Batch, resized
from sparsegrad_lab.meters.memory import trace_memory

WORDS, CONTEXT, RANK, TILE = 50257, 2048, 8, 128
KINDS = "parameters", "optimizer state", "gradients", "activations", "recomputed", "scratch"
PHASES = "forward", "backward", "update"
PRIMES = 37, 7, 47  # A small model has these as a quarter of its width, its batch and its length.


class Method(NamedTuple):
    precision: str = "float32"
    optimizer: str = "AdamW"
    trained: str = "all"
    checkpoints: bool = False
    tiles: bool = False
    in_backward: bool = False


def size_text(size: float) -> str:
    gib = size / 2**30
    return f"{gib:.{1 + (gib < 10)}f} GiB" if gib >= 0.1 else f"{size / 2**20:.1f} MiB"


class Peaks(NamedTuple):
    """For each phase of a step, the bytes of each kind at the moment when they add up to most."""

    parts: dict[str, list[int]]

    @property
    def total(self) -> int:
        return max(map(sum, self.parts.values()))

    def __str__(self) -> str:
        return ", ".join(f"{phase} {size_text(sum(x))}" for phase, x in self.parts.items())


def tiled_loss(model: Any, ids: Tensor) -> Tensor:
    """Returns the decoder's loss, from the logits of a few tokens at a time."""

    def one_tile(h: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.head(h), targets, reduction="sum")

    h, targets = model.hidden(ids).flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    tiles = zip(h.split(TILE), targets.split(TILE), strict=True)
    return (
        torch.stack([sg.checkpoint(one_tile, *tile) for tile in tiles]).sum() / ids[:, 1:].numel()
    )


def add_lora(layer: Any) -> None:
    """Adds two thin matrices to a linear layer, whose product starts at zero."""
    widths = (layer.in_features, RANK), (RANK, layer.out_features)
    layer.lora = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in widths))
    nn.init.zeros_(layer.lora[1].weight)
    layer.register_forward_hook(lambda layer, inputs, y: y + layer.lora(*inputs))


def decoder(width: int, depth: int, method: Method) -> Any:
    """Returns a model like GPT-2, whose call gives the loss."""
    model: Any = sg.models.decoder(WORDS, width, depth, CONTEXT)
    model.head.weight, plain = model.words.weight, model.forward
    model.forward = partial(tiled_loss, model) if method.tiles else lambda x: plain(x, x)["loss"]
    model.requires_grad_(method.trained == "all")
    if method.trained == "top 2 blocks":
        model.blocks[-2:].requires_grad_()
    for block in model.blocks:
        # Attention reads its input with the tokens first. Unless the memory is in that order, torch
        # copies a frozen bfloat16 weight once for each token.
        block.norm1.register_forward_hook(
            lambda _, x, y: y.swapaxes(0, 1).contiguous().swapaxes(0, 1)
        )
        for layer in block.mlp[::2] if method.trained == "LoRA" else ():
            add_lora(layer)
    return model


@contextmanager
def training(model: nn.Module, method: Method) -> Iterator[torch.optim.Optimizer]:
    """Gives the model the method's checkpoints and precision, and yields its optimizer."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    for block in max(lists, key=lambda m: len([*m.modules()]), default=[model]):
        if method.checkpoints:
            block.forward = partial(sg.checkpoint, block.forward)
    if method.precision == "bfloat16 weights":
        model.bfloat16()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = getattr(torch.optim, method.optimizer)(trained, lr=1e-5)
    with sg.step_in_backward(optimizer) if method.in_backward else nullcontext():
        yield optimizer


def estimated(model: nn.Module, inputs: Batch, method: Method, loss_fn: Any = None) -> Any:
    """Returns the timeline of a step that runs without data."""
    autocast = torch.autocast("cpu", enabled=method.precision == "bfloat16 autocast")
    with training(model, method) as optimizer, autocast:
        return sg.estimate(model, inputs, loss_fn=loss_fn, optimizer=optimizer).timeline


def in_use(timeline: Any, sizes: Any = None) -> np.ndarray:
    """Returns a row for each event of a timeline, with the bytes of each kind that are in use."""
    rows, kinds = np.zeros((len(timeline), len(KINDS))), [KINDS.index(e.kind) for e in timeline]
    rows[range(len(rows)), kinds] = [e.bytes for e in timeline] if sizes is None else sizes
    return rows.cumsum(0)


def peaks_of(rows: np.ndarray, phases: Any) -> Peaks:
    each = {phase: rows[np.array(phases) == phase] for phase in PHASES}
    return Peaks({p: x[x.sum(1).argmax()].astype(int).tolist() for p, x in each.items() if len(x)})


def small_timelines(method: Method) -> list[Any]:
    """Returns the timelines of two small decoders, with two blocks and with three."""
    with torch.device("meta"):
        models = [decoder(4 * PRIMES[0], depth, method) for depth in (2, 3)]
    return [estimated(model, torch.zeros(PRIMES[1:], dtype=torch.long), method) for model in models]


def scaled_up(timelines: list[Any], width: int, depth: int, samples: int, tokens: int) -> Peaks:
    """Returns what `sg.estimate` would give for a large decoder, from the two small ones.

    The prime factors of a tensor's size tell how it grows with the width, the batch and the length.
    Each further block adds what the third did. A phase has its peak in its first or its last block,
    so we compare the two models' events from the phase's beginning, and from its end.
    """
    halves, counts = [], list[int]()
    for timeline in timelines:
        sizes = np.array([event.bytes for event in timeline])
        scale = np.ones(len(sizes))
        for prime, real in zip(PRIMES, (width / 4, samples, tokens), strict=True):
            scale *= (real / prime) ** sum(sizes % prime**power == 0 for power in (1, 2))
        names = [event.phase for event in timeline]
        forward, end = (len(names) - names[::-1].index(phase) for phase in PHASES[:2])
        moments = np.split(np.arange(len(names)), [names.index("forward"), forward, end])[1:]
        # Forward may end in a release for each block, so only its allocations are compared.
        moments[0] = moments[0][sizes[moments[0]] > 0]
        counts = counts or [(len(part) + 1) // 2 for part in moments]
        firsts = [part[:n] for part, n in zip(moments[1:], counts[1:], strict=True)]
        lasts = [part[len(part) - n :] for part, n in zip(moments, counts, strict=True)]
        chosen = np.concatenate(firsts + lasts)
        halves.append(in_use(timeline, sizes * scale)[chosen])
        phases = [names[i] for i in chosen]
    return peaks_of(halves[0] + (depth - 2) * (halves[1] - halves[0]), phases)


def measured(width: int, depth: int, samples: int, tokens: int, method: Method) -> Peaks:
    """Returns the peaks of a real step, after a tiny one that makes the optimizer's state."""
    model, ids = decoder(width, depth, method), torch.randint(WORDS, (samples, tokens))

    def step(ids: Tensor) -> None:
        with torch.autocast("cpu", enabled=method.precision == "bfloat16 autocast"):
            loss = model(ids)
        loss.backward()
        if not method.in_backward:
            optimizer.step()
            optimizer.zero_grad()

    with training(model, method) as optimizer:
        step(ids[:1, :2])
        timeline = trace_memory(partial(step, ids)).timeline
    return peaks_of(in_use(timeline), [event.phase for event in timeline])


def on_meta(model: nn.Module) -> nn.Module:
    """Returns a copy of the model whose weights take no memory."""
    weights = {id(p): nn.Parameter(p.data.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, weights)


def of_your_model(
    model: nn.Module, pair: Batch, loss_fn: Callable | None, samples: int, method: Method
) -> Peaks:
    """Returns the estimated peaks of any model, for a pair (inputs, targets)."""
    inputs, targets = resized(pair, samples)
    if method.precision == "bfloat16 weights":
        inputs = each_tensor(lambda x: x.bfloat16() if x.is_floating_point() else x, inputs)
    timeline = estimated(on_meta(model), inputs, method, lambda y: loss_of(y, targets, loss_fn))
    return peaks_of(in_use(timeline), [event.phase for event in timeline])
