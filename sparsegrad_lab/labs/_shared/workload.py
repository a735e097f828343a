"""What a lab runs: a built-in model or yours, with its batch and its loss.

This is the one place that tells the two apart. Either way a lab gets a `Source`, to pass to its
recipe. Of the user's model and batch it holds a checked copy, which recipes copy again.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import sparsegrad_lab as sg
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.torch_private import version
from sparsegrad_lab.batches import (
    DefaultLoss,
    LossFn,
    count,
    each_tensor,
    forward,
    split,
    squared_error,
    tensors,
)
from sparsegrad_lab.labs._shared import recipe
from sparsegrad_lab.labs._shared.calls import Cache, Call, Source, Yours, call
from sparsegrad_lab.labs._shared.limits import SLIDERS, Limits
from sparsegrad_lab.meters.tracing import UNMETERED

YOURS = "your model"
LARGE = SLIDERS.parameters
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
            checks.one_of("model", self.name, built_in)
            self.models = {name: made.named("model").kept(8) for name, made in built_in.items()}
        else:
            checks.module("model", model)
            limits.check_model(model)
            self.name, self.models = YOURS, {YOURS: self.yours("model", copy.deepcopy(model))}

    def yours(self, name: str, value: Any) -> Yours:
        return Yours(name, value, self._cache)


class Workload(Models):
    """Also a batch and a loss. With no `batch` or `data` from the user, it takes `otherwise`.

    Whatever form they came in, a recipe gets a pair (inputs, targets), whose targets may be None,
    and a `loss_fn(output, targets)`. It calls the model through `batches.forward`.
    """

    def __init__(
        self,
        model: nn.Module | str | None,
        batch: Any,
        loss_fn: LossFn | None,
        otherwise: Call[Any],
        *,
        built_in: Mapping[str, Call[Any]] = CLASSIFIERS,
        limits: Limits = SLIDERS,
        data: Any = None,
        samples: int = 0,  # to draw from `data`
    ) -> None:
        model, batch = _measurable(model, batch)
        super().__init__(model, built_in, limits)
        self._limits, self.own_batch = limits, batch is not None or data is not None
        self.batch: Source = otherwise
        given = self.yours("batch", batch)
        if data is not None:
            self.batch = _drawn(self.yours("data", data), samples)
        elif batch is not None:
            is_alone = split(batch)[0] is batch
            self.batch = call(recipe.with_no_targets, given).named("pair") if is_alone else given
        self.samples = _checked(*self.batch.run())

        ours = str(getattr(loss_fn, "__module__", "")).startswith("sparsegrad_lab.labs.")
        is_known = ours or loss_fn in (None, F.mse_loss, F.cross_entropy)
        self._given_loss = loss_fn if is_known else self.yours("loss_fn", loss_fn)
        self.loss_fn: Any = self._tried(self.name).usual_loss or self._given_loss
        given.value = recipe.first(batch)  # only now is it known to be small enough to copy
        if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
            shaped = call(recipe.with_shapes, self.models[YOURS], self.batch)
            self.models[YOURS] = shaped.named("shaped").kept()

    @property
    def is_built_in(self) -> bool:
        return not (self.name == YOURS or self.own_batch or isinstance(self.loss_fn, Yours))

    @property
    def is_large(self) -> bool:
        """A step then takes seconds, and a copy of the model hundreds of megabytes."""
        return sum(p.numel() for p in self.models[self.name].run().parameters()) > LARGE

    def _tried(self, name: str) -> "_Trial":
        """This also refuses a batch that does not fit the model or the lab."""
        trial = call(_trial, self.models[name], self.batch, self._given_loss, self._limits)
        return trial.kept().run()

    def overwrites_inputs(self, name: str) -> bool:
        return self._tried(name).overwrites_inputs

    def __getitem__(self, name: str) -> tuple[Source, Source, Any]:
        """The model of this name, the batch and the loss: the first arguments of most recipes."""
        self._tried(name)
        return self.models[name], self.batch, self.loss_fn


def _measurable(model: Any, batch: Any) -> tuple[Any, Any]:
    """On the CPU, if they are on an Apple GPU: it has no count of memory, and no float64."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    devices = UNMETERED & {t.device.type for t in tensors([*parameters, batch])}
    if not devices:
        return model, batch
    warnings.warn(
        f"memory cannot be measured on {devices.pop()!r}, so this lab uses a copy of the model and "
        "the batch on the CPU, and its figures are the CPU's",
        stacklevel=4,
    )
    model = copy.deepcopy(model).cpu() if isinstance(model, nn.Module) else model
    return model, each_tensor(Tensor.cpu, batch)


def _drawn(data: Yours, samples: int) -> Call[Any]:
    if not isinstance(data.value, Dataset | DataLoader):
        raise TypeError(f"data must be a torch Dataset or DataLoader, got {data.value!r:.80}")
    batch = call(recipe.batch_from, data, samples).named("drawn").kept()
    try:
        batch.run()
    except (TypeError, ValueError, RuntimeError, StopIteration) as error:
        raise ValueError(
            "data must give (input, target) pairs or mappings of tensors, all of one size. For "
            "images, give it transform=Compose([Resize((128, 128)), ToTensor()]), and for text "
            f"pass a DataLoader whose collate_fn pads. Got: {error!r:.200}"
        ) from error
    return batch


def _checked(inputs: Any, targets: Any) -> int:
    """The number of samples."""
    if not any(tensor.dim() for tensor in tensors(inputs)):
        raise TypeError(
            "batch must be a pair (inputs, targets) or inputs alone, with inputs that are a tensor "
            'of samples, or a tuple or mapping of those (a tokenizer needs return_tensors="pt"), '
            f"got the inputs {inputs!r:.80}"
        )
    samples = count(inputs if targets is None else targets)
    if not samples or all(x.shape[:1] != (samples,) for x in tensors(inputs)):
        raise ValueError(
            "batch must hold tensors with as many targets as inputs, and at least one, "
            f"got {count(inputs)} inputs and {samples} targets"
        )
    return samples


def _for_scripts(default: DefaultLoss, output: Any, targets: Any) -> LossFn:
    """The default loss as a plain function. It is torch's if possible, to keep scripts short."""
    if default.own(output) is not None:
        return recipe.models_own_loss
    is_bare = isinstance(output, Tensor)
    if default.of_scores is squared_error:
        is_alike = is_bare and (output.shape, output.dtype) == (targets.shape, targets.dtype)
        return F.mse_loss if is_alike else recipe.value_loss
    is_table = is_bare and output.dim() == 2 and targets.dtype == torch.long
    return F.cross_entropy if is_table else recipe.label_loss


class _Trial(NamedTuple):
    usual_loss: LossFn | None  # where none was given
    overwrites_inputs: bool


def _trial(model: nn.Module, batch: Any, loss_fn: LossFn | None, limits: Limits) -> _Trial:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model must have a parameter that requires a gradient, got none")
    model, default = copy.deepcopy(model), DefaultLoss(*batch)

    def run(inputs: Any, targets: Any) -> tuple[LossFn | None, Tensor]:
        output = forward(model, inputs)
        if loss_fn is not None:
            return None, loss_fn(output, targets)
        value = default(output, targets)
        return _for_scripts(default, output, targets), value

    limits.check_batch(model, lambda samples: run(*recipe.first(batch, samples)), count(batch))
    inputs, targets = recipe.first(batch)
    try:
        with torch.no_grad():
            usual, value = run(inputs, targets)
    except Exception as error:
        shapes = [", ".join(str(tuple(x.shape)) for x in tensors(part)) for part in batch]
        raise ValueError(
            f"model and loss_fn(output, targets) must run on batch, whose inputs have shape "
            f"{shapes[0]} and targets {shapes[1] or None}; pass a batch= and loss_fn= that fit "
            f"({error})"
        ) from error
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise ValueError(f"loss_fn must return one number, as a tensor, got {got}")
    return _Trial(usual, any(map(version, tensors(inputs))))
