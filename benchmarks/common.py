"""What the benchmarks share: the machine's name, tables, dense baselines, an independent peak."""

import copy
import gc
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsegrad_lab._internal.torch_private import multiplies_bfloat16, onednn_linear

HAS_BFLOAT16 = multiplies_bfloat16(torch.device("cpu"))
DENSE = "torch", "oneDNN", "bfloat16"
DENSE_COLUMNS = "Dense, ms: torch", "oneDNN", "bfloat16", "Ours in float32", "in bfloat16"


def describe_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    print(
        f"{names[0] if names else platform.processor()} ({platform.machine()}), "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come, so a generator shows progress."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


class _OneDNNProducts(torch.autograd.Function):
    """`F.linear` of a matrix, with all three products by oneDNN."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        grad_x = onednn_linear(g, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, onednn_linear(g.T, x.T), g.sum(0) if ctx.needs_input_grad[2] else None


class OneDNNLinear(nn.Linear):
    def forward(self, x):
        return _OneDNNProducts.apply(x.flatten(0, -2), self.weight, self.bias).unflatten(
            0, x.shape[:-1]
        )


def on_onednn(model: nn.Module) -> nn.Module:
    """Returns a copy whose linear layers use oneDNN. Torch's convolutions do so anyway."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDNNLinear
    return model


def precision(bfloat16: bool) -> torch.autocast:
    """Returns autocast, which is off on a processor without bfloat16: that would take hours."""
    return torch.autocast("cpu", enabled=bfloat16 and HAS_BFLOAT16)


def against_dense(times: Mapping[str, float], steps: int = 1) -> list[str]:
    """Returns the cells of `DENSE_COLUMNS`, given `DENSE`, "ours" and "ours, bfloat16"."""
    cells = [f"{1e3 * times[name] / steps:.3g}" for name in DENSE]
    cells.append(f"**{fastest_float32(times) / times['ours']:.2f}×**")
    cells.append(f"{times['bfloat16'] / times['ours, bfloat16']:.2f}×")
    return cells if HAS_BFLOAT16 else [*cells[:2], "", cells[3], ""]


def fastest_float32(times: Mapping[str, float]) -> float:
    return min(times["torch"], times["oneDNN"])


def gelu_chain(activation=nn.GELU, width=128, samples=2048):
    """Returns a chain of 64 equal blocks, and an input for it."""
    blocks = (nn.Sequential(nn.Linear(width, width), activation()) for _ in range(64))
    model = nn.Sequential(*blocks)
    for block in model:  # Otherwise the signal fades into denormal numbers, which are slow.
        nn.init.kaiming_normal_(block[0].weight)
    return model, torch.randn(samples, width)


def allocator_peak(step: Callable[[], object]) -> int:
    """The peak by the profiler's raw memory events, with none of this library's code.

    The profiler also reports the release of blocks from earlier profiles, so releases are matched
    by address. The garbage collector is held off, since it runs at no fixed moment.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        events = [*_memory_events(profile.profiler.kineto_results.experimental_event_tree())]
    finally:
        if was_collecting:
            gc.enable()
    live: dict[int, int] = {}
    total = peak = 0
    for _, size, address in sorted(events, key=lambda event: event[0]):
        total -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            total += size
        peak = max(peak, total)
    return peak


def peak_on(device: torch.device, step: Callable[[], object], kind: str = "allocated") -> int:
    """On a GPU, the peak by its allocator's own record. "requested" leaves out its rounding."""
    if device.type != "cuda":
        return allocator_peak(step)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()[f"{kind}_bytes.all.current"]
    step()
    return torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"] - before


def _memory_events(nodes: Iterable[Any]) -> Iterator[tuple[int, int, int]]:
    """Time, bytes (negative for a release) and address."""
    for node in nodes:
        if node.name == "[memory]":
            yield node.start_time_ns, node.extra_fields.alloc_size, node.extra_fields.ptr
        yield from _memory_events(node.children)
