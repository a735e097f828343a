"""What a lab runs: a built-in model or the user's, with its batch and its loss.

This is the one place that tells the two apart. Either way a lab gets a `Source`, to pass to its
recipe. Of the user's model and batch it holds a checked copy, which recipes copy again.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.torch_private import version
from sparsegrad_lab.batches import DefaultLoss, LossFn, count, forward, split, tensors
from sparsegrad_lab.labs._shared import recipe
from sparsegrad_lab.labs._shared.calls import Cache, Call, Each, Kind, Source, Yours, call
from sparsegrad_lab.labs._shared.limits import BUTTON, PROBE, SLIDERS, Limits
from sparsegrad_lab.labs._shared.recipe import Batch, Data
from sparsegrad_lab.meters.tracing import UNMETERED
from sparsegrad_lab.sparse.advice import STARVING_FACTOR, gentle_zeta
from sparsegrad_lab.sparse.convert import convertible

YOURS = "your model"
RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1
CLASSIFIERS = {
    "MLP": call(recipe.built_in, sg.models.mlp),
    "1-D CNN": call(recipe.built_in, sg.models.cnn1d),
    "2-D CNN": call(recipe.built_in, sg.models.cnn2d),
}
FASHION = call(sg.load_dataset, "fashion-mnist").named("data").kept()


def fashion(samples: int, **keywords: bool) -> Call[Batch]:
    """Returns the call that gives the first images of Fashion-MNIST, and their labels."""
    return call(recipe.fashion, samples, **keywords).named("batch").kept(8)


def for_each_seed(model: Source[nn.Module], seeds: int) -> tuple[Source[nn.Module], Each]:
    """Returns the model and the loop over the seeds. A built-in model gets new weights in each."""
    number = Each("number", tuple(range(seeds)))
    if isinstance(model, Call) and model.function is recipe.built_in:
        model = model.having(number=number).named("")
    return model, number


class Models:
    """The models that a lab offers, by name. `name` is the one that it starts with.

    `model` is a name in `built_in`, None for the first of those, or the user's own.
    """

    def __init__(
        self,
        model: nn.Module | str | None,
        built_in: Mapping[str, Call[nn.Module]] = CLASSIFIERS,
        limits: Limits = SLIDERS,
    ) -> None:
        self._cache = Cache()
        self.models: dict[str, Source[nn.Module]]
        if model is None or isinstance(model, str):
            self.name = next(iter(built_in)) if model is None else model
            checks.one_of("model", self.name, built_in)
            self.models = {name: made.named("model").kept(8) for name, made in built_in.items()}
        else:
            checks.module("model", model)
            limits.check_model(model)
            if any(map(is_lazy, model.buffers())):  # torch cannot copy such a layer
                raise ValueError("model has a lazy normalisation layer; call it on one batch first")
            self.name, self.models = YOURS, {YOURS: self.yours("model", copy.deepcopy(model))}

    def yours(self, name: str, value: Kind) -> Yours[Kind]:
        """Returns something of the user's as an argument for calls. Scripts refer to it by name."""
        return Yours(name, value, self._cache)

    def _shape_lazy_layers(self, batch: Source[Batch]) -> None:
        if self.name == YOURS and any(map(is_lazy, self.models[YOURS].run().parameters())):
            shaped = call(recipe.with_shapes, self.models[YOURS], batch)
            self.models[YOURS] = shaped.named("shaped").kept()


class TrainingWorkload(Models):
    """Models with a (train, test) pair and a loss, for the labs that train for whole epochs.

    `zeta` suits the model's depth, and `rate` its size. `keywords` has the user's loss, if any.
    """

    def __init__(
        self,
        model: nn.Module | str,
        data: Data,
        loss_fn: LossFn | None,
        built_in: Mapping[str, Call[nn.Module]] = CLASSIFIERS,
    ) -> None:
        super().__init__(model, built_in, BUTTON)
        checks.optional_function("loss_fn", loss_fn)
        loss_fn = copy.deepcopy(loss_fn) if isinstance(loss_fn, nn.Module) else loss_fn
        self.keywords = {} if loss_fn is None else {"loss_fn": self.yours("loss_fn", loss_fn)}
        self.data: Source[Data] = FASHION if data is None else self.yours("data", _pair(data))
        if self.name == YOURS or data is not None:
            given = self.models[self.name]
            batch = call(recipe.example_of, given, self.data).named("example").kept()
            self._shape_lazy_layers(batch)
            try:
                trial = copy.deepcopy(self.models[self.name].run())
                call(recipe.trial_step, trial, batch, loss_fn).run()
            except Exception as error:
                error.add_note("The lab could not train the model on a batch of `data`")
                raise
        network = self.models[self.name].run()
        depth = len(convertible(network))
        self.zeta = 0.9 if 0.9**depth >= STARVING_FACTOR else gentle_zeta(depth)
        # A larger model needs a smaller rate. This rule gives about what is usual in fine-tuning.
        weights = sum(parameter.numel() for parameter in network.parameters())
        self.rate = min(RATES, key=lambda rate: abs(math.log(rate * max(weights, 1e6) / 3e3)))


def _pair(data: Data) -> Data:
    """Returns the user's (train, test) pair, once it is checked."""
    wanted = "data must be a pair (train, test) of data sets, loaders or lists"
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise TypeError(f"{wanted}, got {data!r:.80}")
    with suppress(TypeError):  # a loader has a `__len__` even if its stream has none
        if len(data[0]) and not isinstance(data[1], Iterator):
            return data
    raise ValueError(
        f"{wanted}. train needs a length of at least 1, and test cannot be an iterator; "
        f"got {data!r:.80}"
    )


class Workload(Models):
    """Models with a batch and a loss. With no `batch` or `data` from the user, it is `otherwise`.

    Whatever form they came in, a recipe gets a pair (inputs, targets), whose targets may be None,
    and a `loss_fn(output, targets)`. It calls the model through `batches.forward`.
    """

    def __init__(
        self,
        model: nn.Module | str | None,
        batch: Batch,
        loss_fn: LossFn | None,
        otherwise: Call[Batch],
        *,
        built_in: Mapping[str, Call[nn.Module]] = CLASSIFIERS,
        limits: Limits = SLIDERS,
        data: Data = None,
        samples: int = 0,  # to draw from `data`
    ) -> None:
        model, batch = _measurable(model, batch)
        super().__init__(model, built_in, limits)
        self._limits, self.own_batch = limits, batch is not None or data is not None
        self.batch: Source[Batch] = otherwise
        given = self.yours("batch", batch)
        if data is not None:
            self.batch = _drawn(self.yours("data", data), samples)
        elif batch is not None:
            is_alone = split(batch)[0] is batch
            self.batch = call(recipe.with_no_targets, given).named("pair") if is_alone else given
        self.samples = count_samples(*self.batch.run())

        is_ours = str(getattr(loss_fn, "__module__", "")).startswith("sparsegrad_lab.labs.")
        scripts_know_it = is_ours or loss_fn in (None, F.mse_loss, F.cross_entropy)
        self._given_loss = loss_fn if scripts_know_it else self.yours("loss_fn", loss_fn)
        self.loss_fn = self.checked(self.name).default_loss or self._given_loss
        given.value = recipe.first(batch)  # only now is it known to be small enough to copy
        self._shape_lazy_layers(self.batch)

    @property
    def is_built_in(self) -> bool:
        return not (self.name == YOURS or self.own_batch or isinstance(self.loss_fn, Yours))

    @property
    def is_large(self) -> bool:
        """Tells whether a step takes seconds, and a copy of the model hundreds of megabytes."""
        model = self.models[self.name].run()
        return sum(p.numel() for p in model.parameters()) > SLIDERS.parameters

    def checked(self, name: str) -> "Checked":
        """Returns what one forward pass shows, and refuses a batch that does not fit the model."""
        arguments = self.models[name], self.batch, self._given_loss, self._limits
        return call(_check, *arguments).kept().run()

    def __getitem__(self, name: str) -> tuple[Source[nn.Module], Source[Batch], object]:
        """Returns this model, the batch and the loss, which most recipes take first."""
        self.checked(name)
        return self.models[name], self.batch, self.loss_fn


def _measurable(
    model: nn.Module | str | None, batch: Batch
) -> tuple[nn.Module | str | None, Batch]:
    """Returns copies on the CPU if they are on an Apple GPU, which does not count its memory."""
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
    return model, batches.each_tensor(Tensor.cpu, batch)


def _drawn(data: Yours[Data], samples: int) -> Call[Batch]:
    """Returns the call that draws a batch from the user's data, once it is known to work."""
    if not isinstance(data.value, Dataset | DataLoader):
        raise TypeError(f"data must be a torch Dataset or DataLoader, got {data.value!r:.80}")
    batch = call(recipe.batch_from, data, samples).named("drawn").kept()
    try:
        batch.run()
    except (TypeError, ValueError, RuntimeError, StopIteration) as error:
        raise ValueError(
            "data must give (input, target) pairs or mappings of tensors, all of one size. For "
            "images, give it transform=Compose([Resize((128, 128)), ToTensor()]), and for text "
            f"pass a DataLoader whose collate_fn pads. The error was: {error!r:.200}"
        ) from error
    return batch


def count_samples(inputs: Batch, targets: Batch) -> int:
    """Returns the number of samples, and refuses a batch that cannot be cut into samples."""
    if not any(tensor.dim() for tensor in tensors(inputs)):
        raise TypeError(
            "batch must be a pair (inputs, targets) or inputs alone, with inputs that are a tensor "
            'of samples, or a tuple or mapping of those (a tokenizer needs return_tensors="pt"), '
            f"got the inputs {inputs!r:.80}"
        )
    samples = count(inputs if targets is None else targets)
    if not samples or all(x.shape[:1] != (samples,) for x in tensors(inputs)):
        raise ValueError(
            "batch must hold tensors with as many targets as inputs, and at least one sample, "
            f"got {count(inputs)} inputs and {samples} targets"
        )
    return samples


class Checked(NamedTuple):
    """What one forward pass showed about a model and its batch."""

    default_loss: LossFn | None  # None if the user gave a loss
    overwrites_inputs: bool


def _check(model: nn.Module, batch: Batch, loss_fn: LossFn | None, limits: Limits) -> Checked:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model must have a parameter that requires a gradient, got none")
    model, default = copy.deepcopy(model), DefaultLoss(*batch)

    def run(inputs: Batch, targets: Batch) -> tuple[object, Tensor]:
        output = forward(model, inputs)
        return output, (default if loss_fn is None else loss_fn)(output, targets)

    limits.check_batch(model, lambda: run(*recipe.first(batch, PROBE)), count(batch))
    inputs, targets = recipe.first(batch)
    try:
        with torch.no_grad():
            output, loss = run(inputs, targets)
    except Exception as error:
        shapes = [", ".join(str(tuple(x.shape)) for x in tensors(part)) for part in batch]
        raise ValueError(
            f"model and loss_fn(output, targets) must run on batch, whose inputs have shape "
            f"{shapes[0]} and targets {shapes[1] or None}; pass a batch= and loss_fn= that fit "
            f"({error})"
        ) from error
    checks.loss(loss)
    default_loss = _for_scripts(default, output, targets) if loss_fn is None else None
    return Checked(default_loss, any(map(version, tensors(inputs))))


def _for_scripts(default: DefaultLoss, output: object, targets: Tensor) -> LossFn:
    """Returns the default loss as a plain function, which is torch's own wherever that will do."""
    if default.own(output) is not None:
        return recipe.models_own_loss
    is_regression = default.of_scores is batches.squared_error
    if isinstance(output, Tensor):
        if is_regression and (output.shape, output.dtype) == (targets.shape, targets.dtype):
            return F.mse_loss
        if not is_regression and output.dim() == 2 and targets.dtype == torch.long:
            return F.cross_entropy
    return batches.squared_error if is_regression else batches.cross_entropy
