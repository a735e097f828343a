import copy
import pickle
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsegrad_lab as sg

POLICY = sg.TinyProp(0.1, 0.8, 0.9)
pytestmark = pytest.mark.filterwarnings("error")


def depths(model):
    return {name: m.depth for name, m in model.named_modules() if hasattr(m, "policy")}


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.middle, self.stem = (nn.Linear(4, 4) for _ in range(3))
        self.noise = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, x):
        return self.head(self.middle(self.noise(self.middle(self.stem(x)))))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Square(nn.Linear):
    def __init__(self, size):
        super().__init__(size, size)


def test_round_trip_keeps_objects_outputs_and_hooks():
    model, x = sg.models.cnn2d(), torch.randn(2, 1, 28, 28)
    expected, parameters, keys = model(x), list(model.parameters()), list(model.state_dict())
    calls = []
    model.conv1.register_forward_hook(lambda *_: calls.append(1))

    assert sg.sparsify(model, POLICY) is model
    assert depths(model) == {"conv1": 2, "conv2": 1}
    assert type(model.conv1) is sg.SparseGradConv2d
    assert torch.equal(model(x), expected)
    assert calls == [1]

    assert sg.densify(model) is model
    assert type(model.conv1) is nn.Conv2d
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_sparsifying_again_replaces_policy_and_head():
    model = sg.sparsify(sg.models.mlp(), POLICY, dense_head=False)
    assert depths(model) == {"fc1": 2, "fc2": 1, "head": 0}
    sg.sparsify(model, sg.Fixed(0.5))
    assert depths(model) == {"fc1": 2, "fc2": 1}
    assert model.fc1.policy == sg.Fixed(0.5)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_an_example_sets_the_order_and_leaves_no_trace(wrap):
    model, x = HeadFirst(), torch.randn(8, 4)
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    sg.sparsify(model, POLICY, example=wrap(x))
    assert depths(model) == {"stem": 2, "middle": 1}
    assert torch.equal(torch.get_rng_state(), rng)
    assert_close(sg.densify(model).state_dict(), state)
    assert depths(sg.sparsify(model, POLICY)) == {"head": 2, "middle": 1}


def test_a_failing_example_changes_nothing():
    model = HeadFirst()
    with pytest.raises(RuntimeError, match="example"):
        sg.sparsify(model, POLICY, example=torch.randn(8, 5))
    assert depths(model) == {}
    assert not model.stem._forward_hooks


def test_layers_left_alone_are_reported_and_still_count():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), Doubling(8, 8), nn.Linear(8, 2))
    with pytest.warns(UserWarning, match=r"'0.self_attn'.*out_proj.*'1'.*own forward"):
        sg.sparsify(model, POLICY)
    assert depths(model) == {"0.linear1": 3, "0.linear2": 2}
    with sg.record(model) as records:
        model(torch.randn(5, 3, 8)).sum().backward()
    assert list(records) == ["0.linear1", "0.linear2"]
    assert all(len(uses) == 1 for uses in records.values())


def test_an_uncalled_layer_is_reported():
    model = HeadFirst()
    model.spare = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="'spare'.*not called"):
        sg.sparsify(model, POLICY, example=torch.randn(8, 4))
    assert depths(model) == {"stem": 2, "middle": 1}


def test_a_lone_head_says_why_nothing_changed():
    with pytest.warns(UserWarning, match="dense_head=False"):
        assert type(sg.sparsify(nn.Linear(2, 2), POLICY)) is nn.Linear


def test_lazy_layers_need_an_example():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match="lazy"):
        sg.sparsify(model, POLICY)
    assert depths(sg.sparsify(model, POLICY, example=torch.randn(3, 5))) == {"0": 1}


def test_a_subclass_without_its_own_forward_converts_pickles_and_returns():
    layer = pickle.loads(pickle.dumps(sg.sparsify(Square(10), sg.Fixed(0.2), dense_head=False)))
    assert isinstance(layer, Square)
    layer(torch.randn(1, 10)).backward(torch.randn(1, 10))
    assert layer.weight.grad.any(1).sum() == 2
    assert type(sg.densify(layer)) is Square


def test_parametrized_layers_convert_and_return():
    layer = parametrizations.weight_norm(nn.Linear(3, 10))
    sg.sparsify(layer, sg.Fixed(0.2), dense_head=False)
    layer(torch.randn(1, 3)).backward(torch.randn(1, 10))
    assert layer.parametrizations.weight.original1.grad.any(1).sum() == 2
    assert type(parametrize.remove_parametrizations(sg.densify(layer), "weight")) is nn.Linear


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"policy.*0\.1"):
        sg.sparsify(sg.models.mlp(), 0.1)
    with pytest.raises(TypeError, match=r"model.*list"):
        sg.sparsify([nn.Linear(2, 2)], POLICY)


def test_every_layer_with_a_matrix_is_named_once_and_many_alike_as_a_pattern():
    model = nn.ModuleDict({"words": nn.Embedding(9, 4), "stem": nn.Linear(4, 4)})
    model.positions, model.token = nn.Parameter(torch.ones(5, 4)), nn.Parameter(torch.ones(1, 1, 4))
    model["cells"] = nn.ModuleList(nn.GRU(4, 4) for _ in range(50))
    model.update({"norm": nn.LayerNorm(4), "head": nn.Linear(4, 2)})
    with pytest.warns(UserWarning, match="left these") as caught:
        sg.sparsify(model, POLICY)
    (text,) = (str(warning.message) for warning in caught)
    assert re.findall(r"(?:\d+ of )?'.*?'", text) == ["'positions'", "'words'", "50 of 'cells.*'"]
    assert depths(model) == {"stem": 1}


@pytest.mark.parametrize("make", [lambda: nn.Linear(200, 200), lambda: nn.Conv1d(2, 2, 1)])
def test_a_starving_zeta_is_told_one_that_does(make):
    model = nn.Sequential(*(make() for _ in range(40)))
    with pytest.warns(UserWarning, match=r"zeta=0.9 leaves.*depth 39, '0'") as caught:
        sg.sparsify(model, POLICY)
    zeta = float(re.findall(r"zeta=([\d.]+)", str(caught[0].message))[1])
    assert zeta**39 == pytest.approx(0.5, abs=0.02)
    for harmless in (sg.TinyProp(0.1, 0.8, zeta), sg.TinyProp(0, 0.005, 1), sg.Fixed(0.001)):
        sg.sparsify(model, harmless)


class Borrower(nn.Module):
    """It reads one layer's weight without calling the layer, as Swin's attention does."""

    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        self.stem, self.read, self.middle, self.head = (nn.Linear(20, 20) for _ in range(4))
        self.run = run

    def forward(self, x, call=False):
        x = self.stem(x)
        x = self.read(x) if call else x @ self.read.weight.T
        return self.head(self.run(self.middle, x))


def gradients(model, *inputs):
    return torch.autograd.grad(model(*inputs).square().sum(), model.stem.weight)


def test_a_layer_that_is_never_called_is_named_once_and_does_not_count():
    model, x = Borrower(), torch.randn(6, 20)
    with pytest.warns(UserWarning, match="'read'.*not called on the example"):
        right = sg.sparsify(copy.deepcopy(model), POLICY, example=x)
    assert depths(right) == {"stem": 2, "middle": 1}

    sg.sparsify(model, POLICY)
    with pytest.warns(UserWarning, match=r"until they run: 'read' \(") as caught:
        found = [gradients(model, x) for _ in range(2)]
    assert len(caught) == 1
    assert_close(found, [gradients(right, x) for _ in range(2)])

    gradients(model, x, True)
    assert depths(model) == {"stem": 3, "read": 2, "middle": 1}
    with pytest.warns(UserWarning, match="'read'.*not called on the example"):
        assert depths(sg.sparsify(model, POLICY, example=x)) == depths(right)


@pytest.mark.parametrize(
    "run",
    [
        sg.checkpoint,
        partial(checkpoint, use_reentrant=True),
        partial(checkpoint, use_reentrant=False),
        lambda layer, x: layer.forward(x),
        lambda layer, x: copy.deepcopy(layer)(x),
    ],
    ids=["ours", "reentrant", "not reentrant", "past the hooks", "a copy"],
)
def test_no_warning_comes_if_the_step_runs_every_layer(run):
    model, x = sg.sparsify(Borrower(run), POLICY), torch.randn(6, 20)
    with torch.no_grad():
        model.eval().stem(x)  # evaluation may skip layers
    model.stem.depth = 7
    model.train()(x, True).sum().backward()
    assert depths(model) == {"stem": 7, "read": 2, "middle": 1}


def test_nor_does_one_come_while_a_budget_is_planned_stage_by_stage():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4)))
    x = torch.randn(64, 8)
    sg.fit_budget(sg.sparsify(model, POLICY), x, 2**20)(x).sum().backward()
    assert depths(model) == {"0.0": 3, "1.0": 2, "2.0": 1}
