"""How much a lab takes on. Beyond that it refuses at once, before it fills a laptop's memory."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab._internal.torch_private import members, tensors_in
from sparsegrad_lab.meters.flops import count_flops

PROBE = 2  # samples; batch norm needs two


@dataclass(frozen=True)
class Limits:
    layers: int  # modules with parameters of their own
    parameters: int
    mib: int  # of the input and of all layers' outputs, in one forward pass
    gflop: int  # of one forward pass

    def check_model(self, model: nn.Module) -> None:
        layers = sum(any(True for _ in m.parameters(recurse=False)) for m in model.modules())
        count = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        for found, most, what in (
            (layers, self.layers, "layers with parameters"),
            (count, self.parameters, "parameters"),
        ):
            if found > most:
                raise ValueError(
                    f"model must have at most {most:,} {what} in this lab, got {found:,}; pass a "
                    "few of its blocks or a narrower version. sg.measure has no limit"
                )

    def check_batch(self, model: nn.Module, forward: Callable[[int], Any], samples: int) -> None:
        """Run a few samples and scale up. If they fail, the caller's own run will say why."""
        factor, sizes, flops = samples / min(samples, PROBE), list[int](), 0

        def note(_: nn.Module, inputs: Any, outputs: Any) -> None:
            sizes.extend(t.nbytes for t in tensors_in([outputs, *(() if sizes else inputs)]))

        with ExitStack() as stack, suppress(Exception), torch.no_grad(), private_rng(0):
            for module in model.modules():
                if not members(module) or isinstance(module, nn.MultiheadAttention):
                    stack.enter_context(module.register_forward_hook(note))
            flops = count_flops(lambda: forward(PROBE))
        for found, most, what in (
            (factor * sum(sizes) / 2**20, self.mib, "MiB of activations"),
            (factor * flops / 1e9, self.gflop, "GFLOP"),
        ):
            if found > most:
                fits = int(samples * most / found)
                advice = f"use at most {fits} samples, or" if fits else "use"
                raise ValueError(
                    f"batch must take at most {most:,} {what} in a forward pass in this lab, got "
                    f"{found:,.0f} for {samples} samples; {advice} smaller inputs"
                )


SLIDERS = Limits(layers=400, parameters=30_000_000, mib=512, gflop=25)  # work at every move
ONE_STEP = Limits(layers=400, parameters=130_000_000, mib=512, gflop=100)  # where that is all
BUTTON = Limits(layers=1000, parameters=150_000_000, mib=2048, gflop=150)
