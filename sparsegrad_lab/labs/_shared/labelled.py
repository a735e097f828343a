"""The data of the labs that train a classifier."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab.batches import split
from sparsegrad_lab.labs._shared.calls import Source
from sparsegrad_lab.labs._shared.workload import FASHION, Models


def labelled(data: Any, models: Models) -> Source:
    """The user's (train, test) pair, or for None the bundled Fashion-MNIST."""
    if data is None:
        return FASHION
    wanted = "data must be a pair of data sets (train, test)"
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise TypeError(f"{wanted}, got {data!r:.80}")
    if isinstance(data[0], DataLoader):
        raise TypeError(f"{wanted}, got a DataLoader; pass its .dataset")
    if not (hasattr(data[0], "__len__") and len(data[0])):
        raise ValueError(f"{wanted}, the first with a length of at least 1, got {data[0]!r:.80}")
    with private_rng(0):
        inputs, labels = split(next(iter(DataLoader(data[0]))))
    if labels is None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor) or labels.dim() != 1:
            raise ValueError(
                "data must give (inputs, targets), or mappings with one of `labels` a sample, "
                f"since the lab compares accuracies, got {inputs!r:.80}"
            )
    if labels.is_floating_point():
        raise ValueError(
            f"data must have integer labels, since the lab compares accuracies, got {labels.dtype}"
        )
    return models.yours("data", data)
