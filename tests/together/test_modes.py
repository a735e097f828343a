"""Whatever switches a model's mode for a while goes back through the model's own `train`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg


class Adapted(nn.Linear):
    """An adapter that is folded into the weight for evaluation, as loralib's layers are."""

    def __init__(self):
        super().__init__(8, 8)
        self.change, self.folded = nn.Parameter(torch.randn(8, 8)), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += -self.change.data if mode else self.change.data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.folded else x @ self.change.T)


def with_a_lazy_head(model, x, _):
    whole = nn.Sequential(model, nn.LazyLinear(3))
    sg.per_sample_norms(whole, lambda outputs, _: outputs.sum(1), x, None)


CALLS = {
    "fit_budget": lambda model, x, _: sg.fit_budget(model, x, 2**30),
    "evaluate": lambda model, x, y: sg.evaluate(model, TensorDataset(x, y)),
    "fit": lambda model, x, y: sg.fit(
        model, TensorDataset(x, y), optimizer=torch.optim.SGD(model.parameters(), 0), progress=False
    ),
    "lazy": with_a_lazy_head,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("last", [True, False])
def test_the_model_is_as_it_was(call, whole, last):
    model = nn.Sequential(Adapted(), nn.Tanh(), Adapted()).train(whole)
    model[2].train(last)
    x, y = torch.randn(16, 8), torch.randint(8, (16,))

    def state():
        modes = [m.training for m in model.modules()], model[0].folded, model[2].folded
        return modes, [p.detach().clone() for p in model.parameters()], model(x)

    before = state()
    CALLS[call](model, x, y)
    assert_close(state(), before)


def test_an_adapter_still_learns_after_an_epoch_s_evaluation():
    model, data = Adapted(), TensorDataset(torch.randn(16, 8), torch.randint(8, (16,)))
    folded = []
    sg.fit(model, data, data, progress=False, callback=lambda _: folded.append(model.folded))
    assert folded == [False] * 3
