"""What one backward pass kept, layer by layer, as arrays, as text and as a table."""

import numpy as np
from torch import Tensor

from sparsegrad_lab.batches import count, tensors
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs.masks import recipe
from sparsegrad_lab.labs.masks.experiment import Pass, Training, strides
from sparsegrad_lab.sparse.paths import force_path
from sparsegrad_lab.sparse.policies import Fixed, Pick, Policy, TinyProp

MOST_LINES = 12  # of the summary


def name_of(pick: Pick) -> str:
    return pick if isinstance(pick, str) else getattr(pick, "__name__", type(pick).__name__)


class LayerResult:
    """What one layer kept. The arrays have an entry for each row of its gradient.

    A row belongs to a `sample`, and in a sequence to a `position`. `cosine` compares the weight
    gradient with the dense one. `line` is TinyProp's share at Y = 0 and at Y = Y_max. It is empty
    for a user's rule, which may depend on more than Y / Y_max.
    """

    def __init__(self, name: str, masked: Pass, dense: Pass, samples: int, stride: int) -> None:
        seen, policy, depth, _ = masked[name]
        self.name, self.depth, self.dense = name, depth, policy is recipe.DENSE
        self.N, self.K, self.ratio = seen.mask[0].numel(), seen.K.numpy(), seen.ratio.numpy()
        self.Y, self.Y_max = seen.Y.numpy(), seen.Y_max
        self.error, self.work = self.Y / (self.Y_max or 1), float(self.K.mean() / self.N)
        self.cosine = recipe.cosine(masked[name], dense[name])
        is_line = type(policy) in (TinyProp, Fixed)
        self.line = tuple(policy.share(np.array([0.0, 1.0]), 1.0, depth)) if is_line else ()

        stride = stride or max(len(self.K) // samples, 1)
        stretch, offset = np.divmod(np.arange(len(self.K)), stride)
        self.sample, self.position = stretch % samples, stretch // samples * stride + offset
        self.is_sequence = bool(self.position.any())

    def whose(self, row: int) -> str:
        return f"sample {self.sample[row]}" + f", position {self.position[row]}" * self.is_sequence


def _layers(masked: Pass, dense: Pass, samples: int, strides: dict[str, int]) -> list[LayerResult]:
    return [LayerResult(name, masked, dense, samples, strides.get(name, 0)) for name in masked]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().nan_to_num().cpu().numpy()


class MaskResult(Result):
    """All `layers`, from the input to the output, and the gradient at the `chosen` one.

    `signed` is that gradient before masking, and `gradient` holds its magnitudes.
    `dense_gradient` is what they would be if no later layer masked. `image` is the chosen sample's
    input, and `row` is the first of its rows that has a gradient. `settings` also has the `policy`
    and the controls that are `shown`. `line` is that policy if the sliders set it, or else None.
    """

    @force_path("masked")  # a slider must not wait for the kernels to compile
    def __init__(self, training: Training, policy: Call[Policy], settings: Settings) -> None:
        training.train_to(settings.step)
        masked = training.backward(policy, settings.step).having(dense_head=settings.dense_head)
        dense = training.backward(recipe.DENSE, settings.step)
        rule = policy.run()
        self.settings = Settings(**vars(settings) | {"policy": rule, "pick": name_of(rule.pick)})
        self.line = rule if type(rule) is TinyProp else None
        self.calls = [call(recipe.describe, masked.named("records"), dense.named("dense"))]

        ours, exact = (each.run()[settings.layer].seen for each in (masked, dense))
        self.signed, self.mask = ours.gradient.float().cpu().numpy(), ours.mask.cpu().numpy()
        self.gradient = np.abs(np.nan_to_num(self.signed))
        self.dense_gradient = _array(exact.gradient.abs())

        inputs = training.batch.run()[0]
        apart = call(strides, training.model, training.batch).kept()
        self.layers = tuple(call(_layers, masked, dense, count(inputs), apart).kept(1).run())
        self.chosen = next(layer for layer in self.layers if layer.name == settings.layer)
        rows = np.flatnonzero(self.chosen.sample == settings.sample).tolist() or [0]
        self.row = next((row for row in rows if exact.Y[row]), rows[0])
        image = next(x for x in tensors(inputs) if count(x) == count(inputs))[settings.sample]
        self.image = _array(image) if image.is_floating_point() else image.cpu().numpy()

    @property
    def formula(self) -> str:
        """Returns the rule for K, and then again with the chosen sample's numbers."""
        layer, policy = self.chosen, self.line
        K, shown = layer.K[self.row], {*self.settings.shown}
        whose = f"At {layer.name}, {layer.whose(self.row)} keeps"
        if layer.dense:
            return f"{whose} all {layer.N:,} of its entries, because the head is dense."
        if not shown & {"S_min", "zeta", "sample"}:  # the learner has not met the rule yet
            return f"{whose} {K:,} of its {layer.N:,} entries."
        exact = layer.N * layer.ratio[self.row]
        rounded, Y = np.clip(np.rint(exact), 1, layer.N), layer.Y[self.row]
        if policy:
            rule = "(S_min + (S_max − S_min) × Y / Y_max) × zeta^depth"
            numbers = (
                f"({policy.S_min:g} + ({policy.S_max:g} − {policy.S_min:g}) × "
                f"{Y:.4g} / {layer.Y_max:.4g}) × {policy.zeta:g}^{layer.depth}"
            )
        else:
            arguments = f"Y={Y:.4g}, Y_max={layer.Y_max:.4g}, depth={layer.depth}"
            rule = f"{type(self.settings.policy).__name__}.share({arguments})"
            numbers = f"{layer.ratio[self.row]:.4g}"
        return (
            f"{whose} K of its N entries. Y is its error, and Y_max the largest in training.\n"
            f"K = round(N × {rule})\n  = round({layer.N:,} × {numbers}) = "
            + (f"{rounded:,.0f}" if np.rint(exact) else "0, and K is at least 1")
            + (f"; `{self.settings.pick}` kept {K:,} here" if rounded != K else "")
        )

    def near(self, count: int) -> tuple[LayerResult, ...]:
        """Returns this many layers, with the chosen one among its neighbours."""
        first = min(self.layers.index(self.chosen) - count // 2, len(self.layers) - count)
        return self.layers[max(first, 0) :][:count]

    def table(self) -> Table:
        of_layer = "Y_max", "N", "layer's work", "layer's cosine"
        yield "layer", "depth", "sample", "position", "Y", "K", *of_layer
        for x in self.layers:
            for row in zip(x.sample, x.position, x.Y, x.K, strict=True):
                yield x.name, x.depth, *row, x.Y_max, x.N, x.work, x.cosine

    def __str__(self) -> str:
        line, width = self.line, max(len(layer.name) for layer in self.layers)
        rows = (
            f"  {layer.name:{width}}  depth {layer.depth}  work {layer.work:4.0%}  "
            f"cosine {layer.cosine:.2f}{'  (dense)' if layer.dense else ''}"
            for layer in self.near(MOST_LINES)
        )
        title = type(self.settings.policy).__name__
        if line:
            title = f"S_min {line.S_min:g}, S_max {line.S_max:g}, zeta {line.zeta:g}"
        title += "" if self.settings.pick == "top" else f", pick {self.settings.pick}"
        more = [f"  and {len(self.layers) - MOST_LINES} more"] * (len(self.layers) > MOST_LINES)
        return "\n".join([f"{title} at step {self.settings.step}", *rows, *more])
