"""A dense training run, and the calls of backward passes at any step of it.

`result` turns those passes into arrays for the picture.
"""

import copy
import warnings
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from sparsegrad_lab.batches import forward
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.recipe import Batch, resized
from sparsegrad_lab.labs._shared.workload import Workload, fashion
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.projections import factors

BATCH_SIZE = 32
STEPS = (0, 2, 5, 10, 20, 40, 70, 100, 150, 200, 300)
STEPS_ON_ONE_BATCH = (0, 1, 2, 5, 10, 20)
STEPS_IF_LARGE, RATE_IF_LARGE = (0, 1, 2, 5), 1e-4  # the usual rate would wreck a pretrained model
Pass = dict[str, recipe.Backward]  # what each layer did in one backward pass


class Training:
    """The dense training run of one model. `steps` are the points of it that can be shown.

    A built-in model trains on other images than it is shown. The user's trains on its one batch.
    """

    def __init__(self, work: Workload, name: str) -> None:
        self.model, self.batch, self.loss_fn = model, data, loss_fn = work[name]
        if work.is_built_in:
            data = fashion(BATCH_SIZE * STEPS[-1]).named("training_images")
        run = call(recipe.train_densely, model, data, loss_fn, batch_size=work.samples)
        self.steps: tuple[int, ...]
        if work.is_built_in:
            self.steps, self._run = STEPS, run.having(in_float64=True).kept(3 * len(STEPS))
        elif work.is_large:  # each point that is remembered takes the room of four models
            self.steps, self._run = STEPS_IF_LARGE, run.having(rate=RATE_IF_LARGE).kept(1)
        else:
            self.steps, self._run = STEPS_ON_ONE_BATCH, run.kept(4)

    def train_to(self, step: int) -> recipe.Trained:
        """Returns the run at this step. It goes on from the earlier steps that are remembered."""
        trained = self._run.having(steps=step)
        earlier = [] if trained in trained.cache else [s for s in self.steps if s < step]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sparsify left")  # said once, when the lab opened
            return trained.run(resume=self.train_to(earlier[-1]) if earlier else None)

    def backward(self, policy: object, step: int) -> Call[Pass]:
        """Returns the call of a backward pass. The last two are kept, a masked and a dense one."""
        trained = self._run.having(steps=step).named("trained")
        return call(recipe.backward_under, policy, trained, self.batch, self.loss_fn).kept(2)

    # The kernels would give the same gradients, but a slider must not wait for them to compile.
    @force_path("masked")
    def layers(self) -> list[str]:
        """Returns the names of the layers that can be masked, from the input to the output."""
        names: list[str] = call(list, self.backward(recipe.DENSE, 0)).kept().run()
        if not names:
            raise ValueError("model must have a trainable Linear, Conv1d or Conv2d layer, got none")
        return names


def strides(model: nn.Module, batch: Batch) -> dict[str, int]:
    """Returns for each linear layer how many rows of its gradient lie between two samples.

    That is 1 if positions come before samples. The model runs on 2 and on 3 samples, and the
    samples lie along the axis that grows from one run to the other.
    """
    model, shapes = copy.deepcopy(model), dict[str, dict[int, torch.Size]]()

    def note(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        shapes.setdefault(name, {})[samples] = output.shape[:-1]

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
