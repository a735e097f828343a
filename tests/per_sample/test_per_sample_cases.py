"""Small inputs with known answers. Weights are 1, and the loss is a sum."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg

X = torch.tensor([[1.0], [2.0]])


class Net(nn.Module):
    def __init__(self, layer, function=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.function = layer, function
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def forward(self, x):
        return self.function(self.layer, x)


def one():
    return nn.Linear(1, 1, bias=False)


def summed(outputs, targets):
    return outputs.flatten(1).sum(1)


def tied():
    layers = nn.Sequential(nn.Embedding(2, 1), nn.Linear(1, 2, bias=False))
    layers[1].weight = layers[0].weight
    return layers


SIGNAL = torch.tensor([[[1.0, 2, 3]]])
CASES = [
    (Net(one(), lambda layer, x: layer(x).relu_()), X, [1, 2]),
    (
        Net(one(), lambda layer, x: checkpoint(lambda t: layer(t) ** 2, x, use_reentrant=False)),
        X,
        [2, 8],
    ),
    (Net(one(), lambda layer, x: layer(x) + F.linear(x, layer.weight)), X, [2, 4]),
    (Net(nn.Embedding(1, 1), lambda layer, x: x * layer(torch.zeros(1, 1).long())[0]), X, [1, 2]),
    (Net(tied()), torch.tensor([[0], [1]]), [3, 1, 1, 3]),
    (Net(nn.Embedding(2, 1, padding_idx=0)), torch.tensor([[0, 1], [0, 0]]), [0, 1, 0, 0]),
    (Net(nn.Conv1d(1, 1, 2, padding="same", bias=False)), SIGNAL, [6, 5]),
    (Net(nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect", bias=False)), SIGNAL, [5, 6, 7]),
]


@pytest.mark.parametrize(("model", "x", "expected"), CASES)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_known_answers(model, x, expected):
    (gradients,) = sg.per_sample_grads(model, summed, x, None).values()
    assert gradients.flatten().tolist() == expected


def test_the_batch_along_dimension_one():
    model, x = Net(one()), torch.tensor([[1.0, 2], [3, 4]])[..., None]
    with sg.expand_weights(model, 2, batch_dim=1):
        model(x).sum().backward()
    assert model.layer.weight.grad_sample.flatten().tolist() == [4, 6]


@pytest.mark.parametrize("batch_first_output", [False, True])
def test_targets_that_fit_either_dimension_follow_the_output(batch_first_output):
    model = Net(
        one(), lambda layer, x: layer(x)[..., 0].T if batch_first_output else layer(x)[..., 0]
    )
    x, targets = torch.randn(3, 3, 1), torch.randn(3, 3)
    found = sg.per_sample_grads(
        model, lambda y, t: (y * t).sum(int(batch_first_output)), x, targets, batch_dim=1
    )
    expected = (x[..., 0] * (targets.T if batch_first_output else targets)).sum(0)
    assert_close(found["layer.weight"].flatten(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_new_batch_starts_from_nothing(reentrant):
    model = Net(one(), lambda layer, x: layer(checkpoint(layer, x, use_reentrant=reentrant)))
    with sg.expand_weights(model, 2):
        for scale in (1, 10):
            model((scale * X).requires_grad_()).sum().backward()
    assert model.layer.weight.grad_sample.flatten().tolist() == [20, 40]
    with sg.expand_weights(model, 2):
        model(X.clone().requires_grad_()).sum().backward()
    assert model.layer.weight.grad_sample.flatten().tolist() == [2, 4]


def test_an_empty_batch():
    model, x = sg.models.cnn2d(), torch.empty(0, 1, 28, 28)
    with sg.expand_weights(model, 0):
        model(x).sum().backward()
    assert model.conv1.weight.grad_sample.shape == (0, 8, 1, 3, 3)
    assert sg.per_sample_grads(model, summed, x, None)["head.bias"].shape == (0, 10)
    assert sg.per_sample_norms(model, summed, x, None).shape == (0,)
    assert not sg.clipped_grads(model, summed, x, None, 1.0)["head.bias"].any()


def test_the_input_gradient_is_the_plain_one_and_frozen_weights_get_nothing(device):
    model, x = sg.models.mlp([8]).to(device), torch.randn(3, 784, device=device, requires_grad=True)
    model.fc1.bias.requires_grad_(False)
    with sg.expand_weights(model, 3):
        model(x).square().sum().backward()
    exact = torch.autograd.grad(model(x).square().sum(), [x, model.fc1.weight])
    assert_close((x.grad, model.fc1.weight.grad_sample.sum(0)), exact)
    assert not hasattr(model.fc1.bias, "grad_sample")


def test_clipping_a_classifier_takes_one_pass_and_no_per_sample_matrices():
    model, (images, labels) = sg.models.mlp(), sg.load_dataset("mnist")[0][:64]
    passes = []

    def loss_fn(outputs, targets):
        outputs.register_hook(lambda _: passes.append(1))
        return F.cross_entropy(outputs, targets, reduction="none")

    sg.clipped_grads(model, loss_fn, images, labels, 1.0)  # the first call checks the model
    passes.clear()
    assert sg.clipped_grads(model, loss_fn, images, labels, 1.0).route == "rules"
    assert passes == [1]
    clipped = sg.measure(lambda: sg.clipped_grads(model, loss_fn, images, labels, 1.0))
    plain = sg.measure(lambda: F.cross_entropy(model(images), labels).backward())
    assert clipped.peak_bytes < 2 * plain.peak_bytes


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda layer, x: F.prelu(x, layer.weight[0]), "rule for a weight in prelu"),
        (lambda layer, x: F.linear(layer.weight, x), "input of linear.*ExpandedWeight"),
        (lambda layer, x: F.linear(x.sum(), layer.weight), "input of linear.*0-dimensional"),
        (
            lambda layer, x: F.linear(x, layer.weight, torch.ones(1, requires_grad=True)),
            "trainable bias that is not a parameter",
        ),
        (lambda layer, x: layer(x.cumsum(0)), "after cumsum"),
        (
            lambda layer, x: x * layer(torch.eye(2, 1)),
            "weight in mul is not the same for all samples",
        ),
        (lambda layer, x: layer(x).mean(), "own loss is one number"),
    ],
)
def test_expand_weights_refuses_by_name_and_leaves_the_model_alone(function, message):
    model = Net(one(), function)
    weight, model.layer.weight.grad_sample = model.layer.weight, "earlier"
    with pytest.raises(RuntimeError, match=message), sg.expand_weights(model, 2):
        model(X).sum().backward()
    assert model.layer.weight is weight
    assert weight.grad_sample == "earlier"
    assert not model._forward_pre_hooks
    assert not weight._backward_hooks


def test_batch_norm_in_training_is_refused_with_a_way_out():
    with pytest.raises(ValueError, match=r"'layer'.*depends on the others.*GroupNorm"):
        sg.per_sample_norms(Net(nn.BatchNorm1d(1)), summed, X, None)
    functional = Net(one(), lambda layer, x: F.batch_norm(layer(x), None, None, training=True))
    with pytest.raises(ValueError, match="GroupNorm"):
        sg.per_sample_grads(functional, summed, X, None)


def test_bad_arguments_are_named():
    model = Net(one())
    with pytest.raises(ValueError, match=r"batch_size=3.*\(2, 1\)"), sg.expand_weights(model, 3):
        model(X)
    nested = sg.expand_weights(model, 2, loss_reduction="mean")
    with sg.expand_weights(model, 2), pytest.raises(ValueError, match="already inside"), nested:
        pass
    with pytest.raises(ValueError, match=r'one loss per sample.*\(\).*reduction="none"'):
        sg.per_sample_grads(model, F.mse_loss, X, X)
    with pytest.raises(ValueError, match=r"max_norm.*-1"):
        sg.clipped_grads(model, summed, X, None, -1)
    with pytest.raises(ValueError, match=r"targets must hold 2.*\(3,\)"):
        sg.per_sample_grads(model, summed, X, torch.ones(3))
