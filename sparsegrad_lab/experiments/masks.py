"""One real backward pass under a policy, at a chosen step of a dense training run.

The run is dense so that it does not depend on the policy. It supplies the weights and each
layer's Y_max, which every backward pass here starts from afresh: trying a policy leaves no trace.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.experiments.workload import Workload, built_in, fashion, workload
from sparsegrad_lab.sparse.convert import sparsify
from sparsegrad_lab.sparse.layers import SparseGradLayer
from sparsegrad_lab.sparse.observers import SeenMask, record
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import Fixed, TinyProp

BATCH_SIZE = 32
LEARNING_RATE = 3e-3
STEPS = (0, 2, 5, 10, 20, 40, 70, 100, 150, 200, 300)
STEPS_ON_ONE_BATCH = (0, 1, 2, 5, 10, 20)
DENSE = Fixed(1.0)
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
    K: np.ndarray  # (samples,)
    error: np.ndarray  # (samples,) Y / Y_max
    line: tuple[float, float]  # the policy's share at Y = 0 and at Y = Y_max
    cosine: float  # between this weight gradient and the dense one

    @property
    def work(self) -> float:
        return float(self.K.mean() / self.N)


@dataclass(frozen=True, eq=False)
class MaskResult:
    settings: MaskSettings
    layers: tuple[LayerResult, ...]  # from the input to the output
    image: np.ndarray  # the chosen sample's input
    row: int  # the chosen sample's (first) row in the two arrays below
    gradient: np.ndarray  # magnitudes at the chosen layer, before masking
    mask: np.ndarray
    dense_gradient: np.ndarray  # what `gradient` would be if no later layer masked

    @property
    def chosen(self) -> LayerResult:
        return next(layer for layer in self.layers if layer.name == self.settings.layer)

    def near(self, count: int) -> tuple[LayerResult, ...]:
        """The chosen layer among its neighbours."""
        first = min(self.layers.index(self.chosen) - count // 2, len(self.layers) - count)
        return self.layers[max(first, 0) :][:count]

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


class DenseRun:
    """Trains on demand, and keeps the state at each of `steps`."""

    def __init__(self, work: Workload, *, on_fashion: bool) -> None:
        self.work, self.on_fashion = work, on_fashion
        self.steps = STEPS if on_fashion else STEPS_ON_ONE_BATCH
        self.model = sparsify(
            copy.deepcopy(work.model), DENSE, dense_head=False, example=work.inputs
        )
        self._states: dict[int, dict[str, Any]] = {}
        self._training = self._train()

    def model_at(self, step: int) -> nn.Module:
        try:
            while step not in self._states:
                next(self._training)
        except BaseException:
            self._training = self._train()  # an interrupted generator cannot go on
            raise
        model = copy.deepcopy(self.model)
        model.load_state_dict(self._states[step])
        return model

    def _train(self) -> Iterator[None]:
        model = copy.deepcopy(self.model)
        if self.on_fashion:
            model.double()  # float32 runs drift apart between processors; these do not
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
        for step in range(self.steps[-1] + 1):
            if step in self.steps:
                self._states[step] = copy.deepcopy(model.state_dict())
                yield
            optimizer.zero_grad()
            with private_rng(step), force_path("masked"):
                self._loss(model, step).backward()
            optimizer.step()

    def _loss(self, model: nn.Module, step: int) -> Tensor:
        if not self.on_fashion:
            return self.work.loss(model)
        images, labels = fashion()[0][BATCH_SIZE * step : BATCH_SIZE * (step + 1)]
        return F.cross_entropy(model(images.double()), labels)


@cache
def built_in_run(name: str) -> DenseRun:
    """Looks at the same test images at every step, and trains on others."""
    return DenseRun(workload(built_in(name), fashion()[1][:BATCH_SIZE]), on_fashion=True)


class MaskExperiment:
    """One forward pass at one step. Its graph is kept, so a new policy costs only a backward."""

    @torch.enable_grad()
    def __init__(self, run: DenseRun, step: int) -> None:
        self.inputs, self.model = run.work.inputs, run.model_at(step)
        self.layers = {
            name: layer
            for name, layer in self.model.named_modules()
            if isinstance(layer, SparseGradLayer)
        }
        self.Y_max = {name: layer.Y_max for name, layer in self.layers.items()}
        with private_rng(0):
            self.loss = run.work.loss(self.model)
        self.dense_records = self._backward()
        self.dense_grads = {name: self._weight_grad(name) for name in self.dense_records}
        self.names = sorted(self.dense_records, key=lambda name: -self.layers[name].depth)
        if not self.names:
            raise ValueError("model must have a trainable Linear, Conv1d or Conv2d layer, got none")

    def _backward(self) -> dict[str, SeenMask]:
        self.model.zero_grad()
        for name, layer in self.layers.items():
            layer.Y_max = self.Y_max[name]
        # The kernels would give the same gradients, but may first need compiling.
        with record(self.model) as records, private_rng(0), force_path("masked"):
            self.loss.backward(retain_graph=True)
        return {name: uses[0] for name, uses in records.items() if uses}

    def _weight_grad(self, name: str) -> Tensor:
        grad = max(self.layers[name].parameters(), key=Tensor.dim).grad
        return torch.zeros(1) if grad is None else grad.flatten()

    def run(self, settings: MaskSettings) -> MaskResult:
        for layer in self.layers.values():
            layer.policy = DENSE if settings.dense_head and layer.depth == 0 else settings.policy
        records = self._backward()
        chosen = records[settings.layer]
        return MaskResult(
            settings,
            tuple(self._describe(name, records[name]) for name in self.names),
            image=_array(self.inputs[settings.sample]),
            row=settings.sample * len(chosen.K) // len(self.inputs),
            gradient=_array(chosen.gradient.abs()),
            mask=chosen.mask.cpu().numpy(),
            dense_gradient=_array(self.dense_records[settings.layer].gradient.abs()),
        )

    def _describe(self, name: str, seen: SeenMask) -> LayerResult:
        layer = self.layers[name]
        low, high = layer.policy.share(np.array([0.0, 1.0]), 1.0, layer.depth)
        ours, dense = self._weight_grad(name).float(), self.dense_grads[name].float()
        return LayerResult(
            name,
            layer.depth,
            dense=layer.policy is DENSE,
            N=seen.mask[0].numel(),
            K=seen.K.numpy(),
            error=seen.Y.numpy() / (seen.Y_max or 1),
            line=(low, high),
            cosine=float(ours.dot(dense) / (ours.norm() * dense.norm())),
        )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().nan_to_num().cpu().numpy()
