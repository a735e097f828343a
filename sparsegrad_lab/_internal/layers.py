"""The chores that our layers share in order to behave as torch's do."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class OwnProducts(nn.Module):
    """The base of layers that multiply in their own way, which other techniques cannot alter."""


def autocast_dtype(device: str) -> torch.dtype | None:
    """Returns the dtype that autocast uses on this kind of device, or None if it is off."""
    is_known = device == "cpu" or torch.amp.is_autocast_available(device)
    is_on = is_known and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast_to(device: str, dtype: torch.dtype | None) -> torch.autocast:
    """Returns `torch.autocast` for this dtype, or off for None. It keeps no cache of weights."""
    return torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)


def autocast(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Returns the tensors as autocast would cast them, so that a custom Function sees one dtype."""
    if (dtype := autocast_dtype("cpu" if x.is_cpu else x.device.type)) is None:  # `device` is slow
        return [x, *parameters]
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return [t.to(dtype) if t is not None and t.dtype in eligible else t for t in (x, *parameters)]


def check_features(x: Tensor, name: str, features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"input has shape {tuple(x.shape)}, but its last dimension must be {name}={features}"
        )


def init_like_linear(fan_in: int, *parameters: Tensor) -> None:
    """Fills weights and biases from the distribution that nn.Linear uses."""
    bound = 1 / math.sqrt(fan_in)
    for parameter in parameters:
        nn.init.uniform_(parameter, -bound, bound)


def copy_of(values: Tensor, trainable: bool) -> nn.Parameter:
    """Returns a new, contiguous parameter with these values."""
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), trainable)
