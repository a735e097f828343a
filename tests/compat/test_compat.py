import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab import compat


def kept(layer, shape):
    with sg.record(layer) as records:
        layer(torch.randn(shape)).square().sum().backward()
    return records[""][0].K.item()


def test_parameters_are_shared_by_reference():
    params = compat.TinyPropParams(0.1, 0.8, 0.5, 3)
    layers = [compat.TinyPropLinear(4, 100, params, number) for number in (1, 3, 3, 4)]
    assert all(layer.tpParams is params for layer in layers)
    assert [kept(layer, (1, 4)) for layer in layers] == [20, 80, 80, 100]
    params.S_min = params.S_max = 0.4
    assert [kept(layer, (1, 4)) for layer in layers] == [10, 40, 40, 80]
    first, second, *_ = copy.deepcopy(layers)
    assert first.tpParams is second.tpParams is not params


@pytest.mark.parametrize(
    ("ours", "parent", "shape"),
    [
        (compat.TinyPropConv1d, nn.Conv1d, (2, 4, 9)),
        (compat.TinyPropConv2d, nn.Conv2d, (2, 4, 9, 8)),
    ],
)
def test_convolutions_take_the_published_arguments(ours, parent, shape):
    options = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "padding_mode": "reflect"}
    params = compat.TinyPropParams(S_min=1, S_max=1, zeta=1, number_of_layers=2)
    layer = ours(4, 6, kernel_size=3, tinyPropParams=params, layer_number=1, **options)
    plain = parent(4, 6, 3, **options)
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(shape, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (layer, plain))
    )
    assert isinstance(layer, compat.TinyPropLayer)
    assert layer.Y_max == pytest.approx((2 * plain(x)).abs().flatten(1).sum(1).max().item())
    assert type(sg.densify(layer)) is parent


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ((0.1, 1.5, 1), "S_max"),
        ((0.9, 0.1, 1), "S_min"),
        ((math.nan, 1, 1), "S_min"),
        ((0.1, 0.9, -1), "zeta"),
    ],
)
def test_bad_parameters_fail_at_construction(values, name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        compat.TinyPropParams(*values, 3)


@pytest.mark.parametrize("batch_size", [2, 4])
def test_an_epoch_reports_true_means_for_a_nested_layer_used_twice(batch_size, capsys):
    layer = compat.TinyPropLinear(2, 2, compat.TinyPropParams(0.6, 0.6, 1, 1), 1, bias=False)
    model = nn.Sequential(nn.Sequential(layer), layer)
    loader = DataLoader(TensorDataset(torch.zeros(4, 2), torch.tensor([0, 1, 1, 1])), batch_size)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in (1, 2):
        result = compat.trainOneEpoch("cpu", model, optimizer, nn.CrossEntropyLoss(), loader, epoch)
        assert result == pytest.approx((math.log(2), 25))
    assert layer.epochBpr == pytest.approx([0.6, 0.6])
    assert layer.epochK == [1, 1]
    assert "Epoch 2" in capsys.readouterr().out


def test_evaluate_counts_only_the_samples_seen(capsys):
    loader = DataLoader(TensorDataset(torch.eye(5), torch.arange(5)), 2, drop_last=True)
    loss, accuracy = compat.evaluate("cpu", nn.Identity(), nn.CrossEntropyLoss(), loader)
    assert (loss, accuracy) == pytest.approx((math.log(math.e + 4) - 1, 100))
    assert "100.00%" in capsys.readouterr().out


def test_grid_tiles_are_ordered_by_input_segment():
    specs = {"in_max_segment": 3, "out_max_segment": 2, "initializer": torch.randn}
    layer = compat.GradCheckpoint_Linear(4, 3, cpc_specs=specs)
    tiles = list(layer.weight_parameters)
    assert [tile.shape for tile in tiles] == [(2, 3), (1, 3), (2, 1), (1, 1)]
    weight = torch.cat([torch.cat(tiles[:2]), torch.cat(tiles[2:])], dim=1)
    x = torch.randn(5, 4, requires_grad=True)
    expected = x @ weight.T + torch.cat(list(layer.bias_parameters))
    leaves = [x, *layer.parameters()]
    assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (layer(x), expected)))


def test_grid_uses_the_initializer():
    layer = compat.GradCheckpoint_Linear(2, 1, {"in_max_segment": 1, "initializer": torch.ones})
    assert layer(torch.tensor([5.0, 7.0])).item() == 13


def test_grid_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"in_max_segment.*'in_max_segmnet'"):
        compat.GradCheckpoint_Linear(2, 2, {"in_max_segmnet": 1})
    with pytest.raises(ValueError, match=r"initializer\(3, 2\)"):
        compat.GradCheckpoint_Linear(2, 3, {"initializer": lambda rows, columns: torch.ones(1)})
    with pytest.raises(ValueError, match="in_features=2"):
        compat.GradCheckpoint_Linear(2, 2)(torch.ones(1, 3))


def published_selection(g, params, position, Y_max):
    """The paper's rule, one sample at a time."""
    Y, places = g.abs().sum(1), []
    Y_max = max(Y_max, Y.max().item())
    shares = (params.S_min + Y * (params.S_max - params.S_min) / Y_max) * params.zeta**position
    for sample, share in enumerate(shares):
        count = max(round(g.shape[1] * share.item()), 1)
        places += [(sample, unit) for unit in g[sample].abs().topk(count).indices.tolist()]
    return torch.tensor(places).T, shares, Y_max


def test_select_gradients_and_the_running_sums():
    params = compat.TinyPropParams(0.1, 0.8, 0.9, 3)
    layer = compat.TinyPropLinear(3, 40, compat.TinyPropParams(1, 1, 1, 3), 1)
    assert (layer.layerPosition, layer.miniBatchBpr, layer.miniBatchK) == (2, 0, 0)
    Y_max = total_share = total_K = 0
    for scale in (3, 1, 5):
        g = scale * torch.randn(5, 40) * torch.rand(5, 1)
        places, shares, Y_max = published_selection(g, params, 2, Y_max)
        assert_close(layer.selectGradients(g, params), (places, g[*places]))
        assert_close(layer.BPR(params, g.abs().sum(1)), shares)
        total_share, total_K = total_share + shares.mean().item(), total_K + places.shape[1] / 5
        sums = layer.Y_max, layer.miniBatchBpr, layer.miniBatchK
        assert sums == pytest.approx((Y_max, total_share, total_K), rel=1e-5)
    with pytest.raises(ValueError, match=r"grad_output.*\[40\]"):
        layer.selectGradients(g[0], params)


def test_backward_adds_to_the_sums_and_an_epoch_clears_them():
    layer = compat.TinyPropLinear(4, 100, compat.TinyPropParams(0.4, 0.4, 0.5, 1), 1)
    assert kept(layer, (1, 4)) == 40
    layer.layerPosition = 1
    assert kept(layer, (1, 4)) == 20
    assert (layer.miniBatchBpr, layer.miniBatchK) == pytest.approx((0.6, 60))
    batches = [(torch.randn(2, 4), torch.tensor([0, 1]))]
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    compat.trainOneEpoch("cpu", layer, optimizer, nn.CrossEntropyLoss(), batches, 1)
    assert (layer.miniBatchBpr, layer.miniBatchK, layer.epochK) == (0, 0, [20])


def test_backward_follows_a_subclass_s_own_rule():
    class Third(compat.TinyPropConv1d):
        def BPR(self, params, Y):
            return torch.full_like(Y, 1 / 3)

    layer, x = Third(1, 3, 1, compat.TinyPropParams(1, 1, 1, 1), 1), torch.randn(2, 1, 4)
    g = torch.randn(2, 3, 4)
    layer(x).backward(g)
    cut = g.flatten(1).abs().topk(4).values[:, -1, None, None]
    assert_close(layer.weight.grad.flatten(), (g * (g.abs() >= cut) * x).sum((0, 2)))


@pytest.mark.parametrize(
    ("total", "most", "lengths"),
    [(5, 2, [2, 3]), (6, 2, [2, 2, 2]), (1, 2, [1]), (3, 2, [3]), (784, 256, [256, 256, 272])],
)
def test_get_segments_folds_the_remainder_into_the_last_tile(total, most, lengths):
    assert compat.get_segments(total, most) == lengths
