"""How much a lab takes on. Beyond that it refuses at once, before it fills a laptop's memory."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import nn

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab._internal.torch_private import tensors_in
from sparsegrad_lab.meters.flops import count_flops

PROBE = 2  # samples that are run to estimate the cost of a batch; batch norm needs two


@dataclass(frozen=True)
class Limits:
    """The largest model and batch that a lab accepts."""

    layers: int  # modules with parameters of their own
    parameters: int
    mib: int  # of the input and of all layers' outputs, in one forward pass
    gflop: int  # of one forward pass

    def check_model(self, model: nn.Module) -> None:
        """Raises a ValueError if the model has too many layers or parameters."""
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

    def check_batch(self, model: nn.Module, probe: Callable[[], object], samples: int) -> None:
        """Raises a ValueError if a forward pass on `samples` samples would be too large.

        `probe` runs the model on PROBE samples, whose cost is scaled up. If it fails, nothing is
        raised here, because the caller's own run will say why.
        """
        factor, sizes, flops = samples / min(samples, PROBE), list[int](), 0

        def note(_: nn.Module, inputs: object, outputs: object) -> None:
            sizes.extend(t.nbytes for t in tensors_in([outputs, () if sizes else inputs]))

        with ExitStack() as stack, suppress(Exception), torch.no_grad(), private_rng(0):
            for module in model.modules():
                if not list(module.children()) or isinstance(module, nn.MultiheadAttention):
                    stack.enter_context(module.register_forward_hook(note))
            flops = count_flops(probe)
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


# A lab may run many steps at each move of a slider, or a single one, or only behind its button.
SLIDERS = Limits(layers=400, parameters=30_000_000, mib=512, gflop=25)
ONE_STEP = Limits(layers=400, parameters=130_000_000, mib=512, gflop=100)
BUTTON = Limits(layers=1000, parameters=150_000_000, mib=2048, gflop=150)
