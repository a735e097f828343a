"""The masks of one backward pass, at a chosen step of a dense training run."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import count, forward, take, tensors
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import first
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import TinyProp

BATCH_SIZE = 32
STEPS = (0, 2, 5, 10, 20, 40, 70, 100, 150, 200, 300)
STEPS_ON_ONE_BATCH = (0, 1, 2, 5, 10, 20)
MOST_LINES = 12


@dataclass(frozen=True)
class MaskSettings:
    policy: TinyProp
    layer: str
    step: int
    sample: int
    dense_head: bool = True


@dataclass(frozen=True, eq=False)
class LayerResult:
    name: str
    depth: int
    dense: bool
    N: int
    K: np.ndarray  # (rows,), like the next three; a sequence has a row for each position
    Y: np.ndarray
    sample: np.ndarray
    position: np.ndarray
    Y_max: float
    line: tuple[float, float]  # the policy's share at Y = 0 and at Y = Y_max
    cosine: float  # between this weight gradient and the dense one

    @property
    def error(self) -> np.ndarray:
        return self.Y / (self.Y_max or 1)

    @property
    def work(self) -> float:
        return float(self.K.mean() / self.N)

    def whose(self, row: int) -> str:
        return f"sample {self.sample[row]}" + f", position {self.position[row]}" * self.is_sequence

    @cached_property
    def is_sequence(self) -> bool:
        return bool(self.position.any())


@dataclass(frozen=True, eq=False)
class MaskResult:
    settings: MaskSettings
    layers: tuple[LayerResult, ...]  # from the input to the output
    image: np.ndarray  # the chosen sample's input
    row: int  # the chosen sample's (first) row in the arrays below
    signed: np.ndarray  # the gradient at the chosen layer, before masking
    mask: np.ndarray
    dense_gradient: np.ndarray  # what `gradient` would be if no later layer masked

    @cached_property
    def gradient(self) -> np.ndarray:
        """The magnitudes of `signed`."""
        return np.abs(np.nan_to_num(self.signed))

    @property
    def formula(self) -> str:
        """The rule for K, and then again with the chosen sample's numbers."""
        layer, policy = self.chosen, self.settings.policy
        whose, K = f"{layer.whose(self.row).capitalize()} at {layer.name}", layer.K[self.row]
        if layer.dense:
            return f"{whose}:\nthe head is dense, so\nK = N = {layer.N:,}"
        exact = layer.N * policy.share(layer.Y[self.row], layer.Y_max, layer.depth)
        rounded = np.clip(np.rint(exact), 1, layer.N)
        return (
            f"{whose}:\nK = round(N × (S_min + (S_max − S_min) × Y / Y_max) × zeta^depth)\n"
            f"  = round({layer.N:,} × ({policy.S_min:g} + ({policy.S_max:g} − {policy.S_min:g}) × "
            f"{layer.Y[self.row]:.4g} / {layer.Y_max:.4g}) × {policy.zeta:g}^{layer.depth}) = "
            + (f"{rounded:,.0f}" if np.rint(exact) else "0, and K is at least 1")
            + (f"; `{policy.pick}` kept {K:,} here" if rounded != K else "")
        )

    @property
    def chosen(self) -> LayerResult:
        return next(layer for layer in self.layers if layer.name == self.settings.layer)

    def near(self, count: int) -> tuple[LayerResult, ...]:
        """The chosen layer among its neighbours."""
        first = min(self.layers.index(self.chosen) - count // 2, len(self.layers) - count)
        return self.layers[max(first, 0) :][:count]

    def table(self) -> Iterator[tuple[Any, ...]]:
        of_layer = "Y_max", "N", "layer's work", "layer's cosine"
        yield "layer", "depth", "sample", "position", "Y", "K", *of_layer
        for x in self.layers:
            for row in zip(x.sample, x.position, x.Y, x.K, strict=True):
                yield x.name, x.depth, *row, x.Y_max, x.N, x.work, x.cosine

    def __str__(self) -> str:
        policy, width = self.settings.policy, max(len(layer.name) for layer in self.layers)
        rows = (
            f"  {layer.name:{width}}  depth {layer.depth}  work {layer.work:4.0%}  "
            f"cosine {layer.cosine:.2f}{'  (dense)' if layer.dense else ''}"
            for layer in self.near(MOST_LINES)
        )
        title = f"S_min {policy.S_min:g}, S_max {policy.S_max:g}, zeta {policy.zeta:g}"
        title += "" if policy.pick == "top" else f", pick {policy.pick}"
        more = [f"  and {len(self.layers) - MOST_LINES} more"] * (len(self.layers) > MOST_LINES)
        return "\n".join([f"{title} at step {self.settings.step}", *rows, *more])


class MaskExperiment:
    """A built-in model trains on other images than it is shown. Yours trains on its one batch."""

    def __init__(self, work: Workload, name: str) -> None:
        self.model, self.batch, self.loss_fn = work[name]
        self.training = call(recipe.train_densely, self.model, self.batch, self.loss_fn)
        self.training = self.training.having(batch_size=work.samples).named("trained").kept(4)
        self.steps: tuple[int, ...] = STEPS_ON_ONE_BATCH
        if work.is_built_in:
            images = fashion(BATCH_SIZE * STEPS[-1]).named("training_images")
            self.training = replace(self.training, args=(self.model, images, self.loss_fn))
            self.training = self.training.having(in_float64=True).kept(3 * len(STEPS))
            self.steps = STEPS

    def _train(self, step: int) -> recipe.Trained:
        """By way of the slider's earlier steps, so that scrubbing trains each stretch once."""
        trained = self.training.having(steps=step)
        earlier = [] if trained in trained.cache else [s for s in self.steps if s < step]
        return trained.run(resume=self._train(earlier[-1]) if earlier else None)

    def _backward(self, policy: Any, step: int) -> Call[dict[str, recipe.Backward]]:
        trained = self.training.having(steps=step)
        return call(recipe.backward_under, policy, trained, self.batch, self.loss_fn)

    def _dense(self, step: int) -> Call[dict[str, recipe.Backward]]:
        return self._backward(recipe.DENSE, step).named("dense").kept(2)

    def _masked(self, settings: MaskSettings) -> Call[dict[str, recipe.Backward]]:
        masked = self._backward(settings.policy, settings.step)
        return masked.having(dense_head=settings.dense_head).named("records")

    def figures(self, settings: MaskSettings) -> Call[str]:
        return call(recipe.describe, self._masked(settings), self._dense(settings.step))

    # The kernels would give the same gradients, but a slider must not wait for them to compile.
    @force_path("masked")
    def layers(self) -> list[str]:
        names: list[str] = call(list, self._dense(0)).kept().run()
        if not names:
            raise ValueError("model must have a trainable Linear, Conv1d or Conv2d layer, got none")
        return names

    @force_path("masked")
    def run(self, settings: MaskSettings) -> MaskResult:
        self._train(settings.step)
        masked, dense = self._masked(settings).run(), self._dense(settings.step).run()
        inputs, chosen = self.batch.run()[0], masked[settings.layer].seen
        strides = call(_strides, self.model, self.batch).kept().run()
        layers = {
            name: _layer(name, ours, dense[name], count(inputs), strides.get(name))
            for name, ours in masked.items()
        }
        return MaskResult(
            settings,
            tuple(layers.values()),
            image=_array(next(x for x in tensors(inputs) if x.dim())[settings.sample]),
            row=int(np.argmax(layers[settings.layer].sample == settings.sample)),
            signed=chosen.gradient.float().cpu().numpy(),
            mask=chosen.mask.cpu().numpy(),
            dense_gradient=_array(dense[settings.layer].seen.gradient.abs()),
        )


def _strides(model: nn.Module, batch: Any) -> dict[str, int]:
    """By linear layer, the rows from one sample to the next: 1 if positions come first.

    The samples lie along the axis that grows with the batch.
    """
    model, shapes = copy.deepcopy(model), dict[str, dict[int, torch.Size]]()

    def note(name: str, layer: nn.Module, x: Any, y: Tensor) -> None:
        shapes.setdefault(name, {})[samples] = y.shape[:-1]

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(partial(note, name))
    for samples in (2, 3):
        inputs, _ = first(take(batch, torch.arange(samples) % count(batch)))
        with suppress(Exception):  # a model that takes one size of batch tells nothing
            forward(model, inputs)
    return {
        name: shape[2][axis:].numel() // 2
        for name, shape in shapes.items()
        for axis, (two, three) in enumerate(zip(shape.get(2, ()), shape.get(3, ()), strict=False))
        if 3 * two == 2 * three
    }


def _layer(
    name: str, ours: recipe.Backward, dense: recipe.Backward, samples: int, stride: int | None
) -> LayerResult:
    stride = stride or max(len(ours.seen.K) // samples, 1)
    stretch, offset = np.divmod(np.arange(len(ours.seen.K)), stride)
    seen, (low, high) = ours.seen, ours.policy.share(np.array([0.0, 1.0]), 1.0, ours.depth)
    return LayerResult(
        name,
        ours.depth,
        dense=ours.policy is recipe.DENSE,
        N=seen.mask[0].numel(),
        K=seen.K.numpy(),
        Y=seen.Y.numpy(),
        sample=stretch % samples,
        position=stretch // samples * stride + offset,
        Y_max=seen.Y_max,
        line=(low, high),
        cosine=recipe.cosine(ours, dense),
    )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().nan_to_num().cpu().numpy()
