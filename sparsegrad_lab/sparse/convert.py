"""Turning a model's layers into sparse ones, and back.

A layer is converted by changing its class. It stays the same object, so its parameters, hooks,
ties and place in an optimizer all survive, and a bare layer converts like a whole model.
"""

import warnings
from contextlib import ExitStack
from functools import cache
from typing import TypeVar, cast

import torch
from torch import nn
from torch.nn.utils import parametrize

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import OwnProducts
from sparsegrad_lab._internal.state import private_rng, scratch_buffers
from sparsegrad_lab._internal.torch_private import FORWARDS
from sparsegrad_lab.batches import forward
from sparsegrad_lab.sparse.advice import UncalledLayers, listing, other_matrices, starvation
from sparsegrad_lab.sparse.layers import (
    SETTINGS,
    SparseGradConv1d,
    SparseGradConv2d,
    SparseGradLayer,
    SparseGradLinear,
)
from sparsegrad_lab.sparse.policies import Policy, check_policy
from sparsegrad_lab.sparse.projections import SparseGradProjection, factors, projections

Model = TypeVar("Model", bound=nn.Module)

_SPARSE = (SparseGradLinear, SparseGradConv1d, SparseGradConv2d)
# Layers that count towards depth, whether or not they can be converted.
_COUNTED = (
    *(sparse.plain for sparse in _SPARSE),
    *(nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.MultiheadAttention,
    OwnProducts,
)


def sparsify(
    model: Model,
    policy: Policy,
    *,
    dense_head: bool = True,
    example: object = None,
    sparse_grad: bool = False,
) -> Model:
    """Gives the model's Linear, Conv1d and Conv2d layers a sparse backward pass, and returns it.

    The model is changed in place. A layer that computes x @ weight + bias, as GPT-2's projections
    do, counts as linear.

    dense_head: leave the last layer dense. It still counts as depth 0.
    example: an input (or a tuple, list or mapping of arguments). Depth then follows the order in
        which the model calls its layers, instead of the order in which it registered them.
    sparse_grad: give linear layers row-sparse weight gradients, for plain SGD.

    One warning lists the layers with a matrix that had to be left alone, and why. Another comes
    if zeta leaves the earliest layers next to nothing. Without an example, the first backward
    pass warns of any converted layers that have not run, and takes them out of the depths.
    """
    checks.module("model", model)
    check_policy(policy)
    names = _counted_layers(model)
    order = list(names) if example is None else _call_order(model, list(names), example)

    left = {names[layer]: "not called on the example" for layer in names if layer not in order}
    for layer in names.keys() - order:
        densify(layer)

    converted: list[SparseGradLayer] = []  # from the output back
    uncalled = UncalledLayers() if example is None else None
    for depth, layer in enumerate(reversed(order)):
        if dense_head and depth == 0 and not isinstance(layer, nn.MultiheadAttention):
            densify(layer)
        elif reason := _obstacle(layer):
            left[names[layer]] = reason
        else:
            sparse = _make_sparse(layer, policy, depth, sparse_grad)
            sparse._nesting = len(names[layer].split(".")) if names[layer] else 0
            sparse._uncalled, sparse._given_depth, sparse._skipped = uncalled, depth, 0
            converted.append(sparse)
    if uncalled and converted:
        uncalled.names = {layer.depth: names[layer] for layer in converted}

    left = {name: left[name] for name in names.values() if name in left}  # from the input on
    left.update(other_matrices(model, names))
    if left:
        warnings.warn(f"sparsify left these layers alone: {listing(left)}", stacklevel=2)
    elif not converted:
        why = "its only layer is the head; pass dense_head=False" if order else "it has no layers"
        warnings.warn(f"sparsify found nothing to convert in the model: {why}", stacklevel=2)
    if converted:
        earliest = converted[-1]
        if warning := starvation(policy, names[earliest], earliest.depth, _units(earliest)):
            warnings.warn(warning, stacklevel=2)
    return model


def densify(model: Model) -> Model:
    """Returns the model, with its sparse layers made plain again in place. Y_max is dropped."""
    checks.module("model", model)
    for name, layer in model.named_modules():
        if not isinstance(layer, SparseGradLayer):
            continue
        if reason := _obstacle(layer):
            warnings.warn(f"densify left {name!r} alone ({reason})", stacklevel=2)
            continue
        _set_class(layer, layer.plain)
        for attribute in SETTINGS:
            vars(layer).pop(attribute, None)
    return model


def convertible(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that `sparsify` converts, given no options."""
    return [layer for layer in list(_counted_layers(model))[:-1] if not _obstacle(layer)]


def _counted_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Returns the layers that count towards depth, with their names."""
    # Attention reads its projection's weight without calling it, so it stands in for it.
    inner = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    transposed = projections(model, _COUNTED)
    return {
        layer: name
        for name, layer in model.named_modules()
        if (isinstance(layer, _COUNTED) or layer in transposed) and layer not in inner
    }


def _call_order(model: nn.Module, layers: list[nn.Module], example: object) -> list[nn.Module]:
    """Returns the layers that run on `example`. One that runs twice stands at its last call."""
    calls: list[nn.Module] = []
    with torch.no_grad(), private_rng(), scratch_buffers(model), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: calls.append(m)))
        try:
            forward(model, example)
        except Exception as error:
            error.add_note("sparsify could not run the model on `example`; pass one valid input")
            raise
    return list(dict.fromkeys(reversed(calls)))[::-1]


def _sparse_base(cls: type) -> type[SparseGradLayer] | None:
    """Returns our layer for the torch layer that this class is or derives from, if we have one."""
    return next((sparse for sparse in _SPARSE if issubclass(cls, sparse.plain)), None)


def _obstacle(layer: nn.Module) -> str | None:
    """Returns why changing the layer's class would break it or do nothing, if it would."""
    if isinstance(layer, nn.MultiheadAttention):
        return "attention uses in_proj_weight and out_proj without calling a layer"
    base = _sparse_base(type(layer))
    if base is None:
        if isinstance(layer, _COUNTED) and not isinstance(layer, SparseGradProjection):
            return f"there is no sparse {type(layer).__name__}"
        # A projection's class has been tested, which says nothing of a forward set on top.
        return f"{type(layer).__name__} has its own forward" if "forward" in vars(layer) else None
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is a lazy layer that has not run yet; pass example= to run it"
    for method in FORWARDS:
        stock = (getattr(base, method, None), getattr(base.plain, method, None))
        if method in vars(layer) or getattr(type(layer), method, None) not in stock:
            return f"{type(layer).__name__} has its own {method}"
    return None


def _make_sparse(
    module: nn.Module, policy: Policy, depth: int, sparse_grad: bool
) -> SparseGradLayer:
    """Returns the same module as a sparse layer. One that was sparse before keeps its Y_max."""
    layer = cast(SparseGradLayer, module)
    if not isinstance(module, SparseGradLayer):
        _set_class(layer, _sparse_class(parametrize.type_before_parametrizations(layer)))
        layer.Y_max = 0.0
        if isinstance(layer, SparseGradProjection):
            layer._factors = factors(layer)
    layer.policy, layer.depth = policy, depth
    if isinstance(layer, SparseGradLinear):
        layer.sparse_grad = sparse_grad
    return layer


def _units(layer: SparseGradLayer) -> int | None:
    """Returns a linear layer's number of outputs, and None for a convolution."""
    if isinstance(layer, SparseGradProjection):
        return getattr(layer, layer._factors[0]).shape[1]
    return getattr(layer, "out_features", None)


def _set_class(layer: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(layer):  # torch keeps parametrizations on a subclass
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


@cache
def _sparse_class(plain: type) -> type:
    """Returns the sparse class for a torch layer, a user's subclass of one, or a projection."""
    base = _sparse_base(plain) or SparseGradProjection
    if plain is getattr(base, "plain", None):
        return base

    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_sparse, (plain,), layer.__getstate__()  # pickle cannot import a made class

    members = {"plain": plain, "__reduce_ex__": reduce}
    return type(f"SparseGrad{plain.__name__}", (base, plain), members)


def _new_sparse(plain: type) -> nn.Module:
    """Returns an empty layer for pickle to fill."""
    return object.__new__(_sparse_class(plain))
