"""The masks of one backward pass, at a chosen step of a dense training run."""

import copy
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import count, forward, tensors
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import resized
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.labs.masks.result import LayerResult, MaskResult, MaskSettings
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import Fixed, TinyProp
from sparsegrad_lab.sparse.projections import factors

BATCH_SIZE = 32
STEPS = (0, 2, 5, 10, 20, 40, 70, 100, 150, 200, 300)
STEPS_ON_ONE_BATCH = (0, 1, 2, 5, 10, 20)
STEPS_IF_LARGE, RATE_IF_LARGE = (0, 1, 2, 5), 1e-4  # the usual rate would wreck a pretrained model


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
        elif work.is_large:  # each point that is remembered takes the room of four models
            self.training = self.training.having(rate=RATE_IF_LARGE).kept(1)
            self.steps = STEPS_IF_LARGE

    def _train(self, step: int) -> recipe.Trained:
        """By way of the slider's earlier steps, so that scrubbing trains each stretch once."""
        trained = self.training.having(steps=step)
        earlier = [] if trained in trained.cache else [s for s in self.steps if s < step]
        return trained.run(resume=self._train(earlier[-1]) if earlier else None)

    def _backward(self, policy: Any, step: int) -> Call[dict[str, recipe.Backward]]:
        trained = self.training.having(steps=step)
        return call(recipe.backward_under, policy, trained, self.batch, self.loss_fn)

    def _dense(self, step: int) -> Call[dict[str, recipe.Backward]]:
        return self._backward(recipe.DENSE, step).named("dense").kept(2)  # with the masked pass

    def _masked(self, settings: MaskSettings) -> Call[dict[str, recipe.Backward]]:
        masked = self._backward(settings.source, settings.step)
        return masked.having(dense_head=settings.dense_head).named("records").kept(2)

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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sparsify left")  # said once, when the lab opened
            self._train(settings.step)
        passes = self._masked(settings), self._dense(settings.step)
        masked, dense = (each.run()[settings.layer].seen for each in passes)
        inputs = self.batch.run()[0]
        strides = call(_strides, self.model, self.batch).kept()
        layers = call(_layers, *passes, count(inputs), strides).kept(1).run()
        rows = np.flatnonzero(layers[settings.layer].sample == settings.sample)
        image = next(x for x in tensors(inputs) if len(x.shape) and len(x) == count(inputs))
        image = image[settings.sample]
        return MaskResult(
            settings,
            tuple(layers.values()),
            image=_array(image) if image.is_floating_point() else image.cpu().numpy(),
            row=next((int(i) for i in rows if dense.Y[i]), int(rows[0]) if len(rows) else 0),
            signed=masked.gradient.float().cpu().numpy(),
            mask=masked.mask.cpu().numpy(),
            dense_gradient=_array(dense.gradient.abs()),
        )


def _strides(model: nn.Module, batch: Any) -> dict[str, int]:
    """By linear layer, the rows from one sample to the next: 1 if positions come first.

    The samples lie along the axis that grows with the batch.
    """
    model, shapes = copy.deepcopy(model), dict[str, dict[int, torch.Size]]()

    def note(name: str, layer: nn.Module, x: Any, y: Tensor) -> None:
        shapes.setdefault(name, {})[samples] = y.shape[:-1]

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or factors(layer):
            layer.register_forward_hook(partial(note, name))
    for samples in (2, 3):
        inputs, _ = resized(batch, samples)
        with suppress(Exception):  # a model that takes one size of batch tells nothing
            forward(model, inputs)
    return {
        name: shape[2][axis:].numel() // 2
        for name, shape in shapes.items()
        for axis, (two, three) in enumerate(zip(shape.get(2, ()), shape.get(3, ()), strict=False))
        if 3 * two == 2 * three
    }


def _layers(
    masked: dict[str, Any], dense: dict[str, Any], samples: int, strides: dict[str, int]
) -> dict[str, LayerResult]:
    return {n: _layer(n, masked[n], dense[n], samples, strides.get(n)) for n in masked}


def _layer(
    name: str, ours: recipe.Backward, dense: recipe.Backward, samples: int, stride: int | None
) -> LayerResult:
    stride = stride or max(len(ours.seen.K) // samples, 1)
    stretch, offset = np.divmod(np.arange(len(ours.seen.K)), stride)
    # A user's rule may depend on more than Y / Y_max, so only its dots are drawn.
    seen, is_line = ours.seen, type(ours.policy) in (TinyProp, Fixed)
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
        ratio=seen.ratio.numpy(),
        line=tuple(ours.policy.share(np.array([0.0, 1.0]), 1.0, ours.depth)) if is_line else (),
        cosine=recipe.cosine(ours, dense),
    )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().nan_to_num().cpu().numpy()
