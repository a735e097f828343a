"""What a lab runs: a built-in model or yours, with its batch and its loss.

This is the one place that tells the two apart. Either way a lab gets a `Source`, to pass to its
recipe. Of the user's model and batch it holds a checked copy, which recipes copy again.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import sparsegrad_lab as sg
from sparsegrad_lab import _checks
from sparsegrad_lab._torch_private import tensors_in, tree_flatten, tree_map, version
from sparsegrad_lab.labs._shared import recipe
from sparsegrad_lab.labs._shared.calls import Cache, Call, Source, Yours, call
from sparsegrad_lab.labs._shared.limits import SLIDERS, Limits
from sparsegrad_lab.meters.tracing import UNMETERED
from sparsegrad_lab.training import LossFn

Batch = tuple[Tensor, Tensor]
YOURS = "your model"
CLASSIFIERS = {
    "MLP": call(recipe.built_in, sg.models.mlp),
    "1-D CNN": call(recipe.built_in, sg.models.cnn1d),
    "2-D CNN": call(recipe.built_in, sg.models.cnn2d),
}
FASHION = call(sg.load_dataset, "fashion-mnist").named("data").kept()


def fashion(samples: int, test: bool = False) -> Call[Any]:
    images = call(recipe.fashion, samples).named("batch").kept(8)
    return images.having(test=True) if test else images


class Models:
    """`model` is a name in `built_in`, None for the first of those, or the user's own."""

    def __init__(
        self,
        model: nn.Module | str | None,
        built_in: Mapping[str, Call[Any]] = CLASSIFIERS,
        limits: Limits = SLIDERS,
    ) -> None:
        self._cache = Cache()
        self.models: dict[str, Source]
        if model is None or isinstance(model, str):
            self.name = next(iter(built_in)) if model is None else model
            _checks.one_of("model", self.name, built_in)
            self.models = {name: made.named("model").kept(8) for name, made in built_in.items()}
        else:
            _checks.module("model", model)
            limits.check_model(model)
            self.name, self.models = YOURS, {YOURS: self.yours("model", copy.deepcopy(model))}

    def yours(self, name: str, value: Any) -> Yours:
        return Yours(name, value, self._cache)


class Workload(Models):
    """Also a batch and a loss. With no `batch` or `data` from the user, it takes `otherwise`."""

    def __init__(
        self,
        model: nn.Module | str | None,
        batch: Any,
        loss_fn: LossFn | None,
        otherwise: Call[Any],
        *,
        built_in: Mapping[str, Call[Any]] = CLASSIFIERS,
        limits: Limits = SLIDERS,
        several_inputs: bool = False,
        data: Any = None,
        samples: int = 0,  # to draw from `data`
    ) -> None:
        model, batch = _measurable(model, batch)
        super().__init__(model, built_in, limits)
        self._limits, self.own_batch = limits, batch is not None or data is not None
        self.batch: Source = otherwise if batch is None else self.yours("batch", batch)
        if data is not None:
            self.batch = _drawn(self.yours("data", data), samples)
        targets = _checked(self.batch.run(), several_inputs)
        self.samples = len(targets)

        self.loss_fn: Any = loss_fn or (
            F.mse_loss if targets.is_floating_point() else F.cross_entropy
        )
        ours = str(getattr(loss_fn, "__module__", "")).startswith("sparsegrad_lab.labs.")
        if not (ours or self.loss_fn in (F.mse_loss, F.cross_entropy)):
            self.loss_fn = self.yours("loss_fn", loss_fn)
        self.overwrites_inputs(self.name)
        if isinstance(self.batch, Yours):  # only now is it known to be small enough to copy
            self.batch.value = recipe.first(batch)
        if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
            shaped = call(recipe.with_shapes, self.models[YOURS], self.batch)
            self.models[YOURS] = shaped.named("shaped").kept()

    @property
    def is_built_in(self) -> bool:
        return not (self.name == YOURS or self.own_batch or isinstance(self.loss_fn, Yours))

    def overwrites_inputs(self, name: str) -> bool:
        """Found by a trial, which also refuses a batch that does not fit the model or the lab."""
        return call(_trial, self.models[name], self.batch, self.loss_fn, self._limits).kept().run()

    def __getitem__(self, name: str) -> tuple[Source, Source, Any]:
        """The model of this name, the batch and the loss: the first arguments of most recipes."""
        self.overwrites_inputs(name)
        return self.models[name], self.batch, self.loss_fn


def _measurable(model: Any, batch: Any) -> tuple[Any, Any]:
    """On the CPU, if they are on an Apple GPU: it has no count of memory, and no float64."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    devices = UNMETERED & {t.device.type for t in tensors_in([*parameters, batch])}
    if not devices:
        return model, batch
    warnings.warn(
        f"memory cannot be measured on {devices.pop()!r}, so this lab uses a copy of the model and "
        "the batch on the CPU, and its figures are the CPU's",
        stacklevel=4,
    )
    model = copy.deepcopy(model).cpu() if isinstance(model, nn.Module) else model
    return model, tree_map(lambda x: x.cpu() if isinstance(x, Tensor) else x, batch)


def _drawn(data: Yours, samples: int) -> Call[Any]:
    if not isinstance(data.value, Dataset | DataLoader):
        raise TypeError(f"data must be a torch Dataset or DataLoader, got {data.value!r:.80}")
    batch = call(recipe.batch_from, data, samples).named("drawn").kept()
    try:
        batch.run()
    except (TypeError, ValueError, RuntimeError, StopIteration) as error:
        raise ValueError(
            "data must give (input, target) pairs of tensors, all of one size. For images, give it "
            f"transform=Compose([Resize((128, 128)), ToTensor()]). Got: {error!r:.200}"
        ) from error
    return batch


def _checked(batch: Any, several_inputs: bool) -> Tensor:
    """The batch's targets."""
    pair: Any = batch if isinstance(batch, tuple | list) and len(batch) == 2 else (None, None)
    inputs, targets = pair
    tensors, _ = tree_flatten(inputs)
    if not (
        (several_inputs or isinstance(inputs, Tensor))
        and all(isinstance(part, Tensor) and part.dim() for part in (*tensors, targets))
    ):
        raise TypeError(f"batch must be a pair of tensors (inputs, targets), got {batch!r:.80}")
    for x in tensors:
        if not 0 < len(x) == len(targets):
            raise ValueError(
                "batch must hold as many targets as inputs, and at least one, "
                f"got {len(x)} inputs and {len(targets)} targets"
            )
    return targets


def _trial(model: nn.Module, batch: Any, loss_fn: LossFn, limits: Limits) -> bool:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model must have a parameter that requires a gradient, got none")
    model = copy.deepcopy(model)

    def loss(inputs: Any, targets: Tensor) -> Tensor:
        return loss_fn(recipe.forward(model, inputs), targets)

    limits.check_batch(model, lambda samples: loss(*recipe.first(batch, samples)), len(batch[1]))
    inputs, targets = recipe.first(batch)
    try:
        with torch.no_grad():
            value = loss(inputs, targets)
    except Exception as error:
        shapes = ", ".join(str(tuple(x.shape)) for x in tree_flatten(inputs)[0])
        raise ValueError(
            f"model and loss_fn must run on batch, whose inputs have shape {shapes} and "
            f"targets {tuple(targets.shape)}; pass a batch= and loss_fn= that fit ({error})"
        ) from error
    if value.numel() != 1:
        raise ValueError(f"loss_fn must return one number, got shape {tuple(value.shape)}")
    return any(map(version, tree_flatten(inputs)[0]))
