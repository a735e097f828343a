"""Fills the table of models against features in docs/models.md, and checks that it is current.

To rewrite it: PYTHONPATH=benchmarks python tests/together/test_model_table.py
"""

import copy
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import real_models
import torch
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.meters.memory import trace_memory

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def gradients(model, inputs, loss_fn):
    def step():
        torch.manual_seed(1)
        output = batches.forward(model, inputs)
        (loss_fn(output) if loss_fn else output.loss).backward()

    model.zero_grad()
    return trace_memory(step).peak_bytes, [p.grad for p in model.parameters()]


def saving(changed, plain, inputs, loss_fn):
    peak, found = gradients(changed, inputs, loss_fn)
    assert_close(found, plain[1])
    return "Saves" if peak < 0.95 * plain[0] else "No gain"


def fit_budget(model, inputs, loss_fn, plain):
    fitted = sg.fit_budget(model, inputs, 0.92 * plain[0], loss_fn=loss_fn)
    return saving(fitted, plain, inputs, loss_fn) + ", tiles the head" * bool(fitted.plan.head)


def checkpoint(model, inputs, loss_fn, plain):
    for block in map(model.get_submodule, find_blocks(model, inputs, loss_fn)):
        block.forward = partial(sg.checkpoint, block.forward)
    return saving(model, plain, inputs, loss_fn)


def recompute(model, inputs, loss_fn, plain):
    model.forward = sg.recompute()(model.forward)
    return saving(model, plain, inputs, loss_fn)


def clipped_grads(model, inputs, loss_fn, plain):
    """In evaluation mode, since batch norm in training mode gives a sample no gradient."""
    inputs, normed = batches.take(inputs, slice(2)), nn.BatchNorm2d in map(type, model.modules())
    losses = loss_fn and (lambda y, _: y.sin().flatten(1).mean(1))
    found = sg.clipped_grads(model.eval(), losses, inputs, None, 0.1)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = dict.fromkeys(trained, 0)
    for i in range(2):
        output = batches.forward(model, batches.take(inputs, slice(i, i + 1)))
        loss = losses(output, None).sum() if losses else output.loss
        grads = torch.autograd.grad(loss, [*trained.values()], materialize_grads=True)
        scale = min(1, 0.1 / nn.utils.get_total_norm(grads))
        total = {name: total[name] + scale * g for name, g in zip(trained, grads, strict=True)}
    assert_close(dict(found), total, rtol=1e-3, atol=1e-6)
    return ("One pass" if found.route == "rules" else f"By {found.route}") + "¹" * normed


def sparsify(model, inputs, loss_fn, plain):
    with warnings.catch_warnings(action="ignore"):
        sg.sparsify(model, sg.Fixed(1.0), example=inputs)
    assert_close(gradients(model, inputs, loss_fn)[1], plain[1], rtol=1e-3, atol=1e-4)
    return f"{sum(hasattr(layer, 'Y_max') for layer in model.modules())} layers"


def fit(model, inputs, loss_fn, plain):
    batch, loss = ((inputs, inputs[:, 0]), lambda y, _: loss_fn(y)) if loss_fn else (inputs, None)
    history = sg.fit(model, [batch], epochs=3, lr=1e-3, loss_fn=loss, seed=0, progress=False)
    return "Learns" if history.train[-1].loss < history.train[0].loss else "Does not learn"


FEATURES = fit_budget, checkpoint, recompute, clipped_grads, sparsify, fit


def row(name):
    model, inputs, loss_fn = real_models.build(name)
    plain = gradients(copy.deepcopy(model), inputs, loss_fn)
    cells = (feature(copy.deepcopy(model), inputs, loss_fn, plain) for feature in FEATURES)
    return f"| {' | '.join([name, *cells])} |"


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.MODELS)
def test_the_table_says_what_happens(name):
    assert row(name) in PAGE.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    header = f"| Model | {' | '.join(f'`{feature.__name__}`' for feature in FEATURES)} |"
    rows = [header, "|---" * (len(FEATURES) + 1) + "|", *map(row, real_models.MODELS)]
    text = re.sub(r"\| Model \|(.+\n)+", "\n".join(rows) + "\n", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(text, encoding="utf-8")
