import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsegrad_lab.labs import MaskLab, MemoryLab


def test_s_min_and_s_max_carry_each_other():
    lab = MaskLab()
    lab.controls["S_min"].value = 0.95
    assert lab.controls["S_max"].value == lab.result.settings.policy.S_max == 0.95
    lab.controls["S_max"].value = 0.2
    assert lab.controls["S_min"].value == lab.result.settings.policy.S_min == 0.2


def test_a_later_mask_changes_an_earlier_gradient():
    lab = MaskLab(S_min=1.0, S_max=1.0, zeta=1.0, layer="fc1")
    assert np.array_equal(lab.result.gradient, lab.result.dense_gradient)
    assert [layer.cosine for layer in lab.result.layers] == pytest.approx([1, 1, 1], abs=1e-4)
    lab.set(S_min=0.05, S_max=0.05)
    assert not np.allclose(lab.result.gradient, lab.result.dense_gradient)
    lab.set(layer="fc2")  # only the dense head comes after this one
    assert np.array_equal(lab.result.gradient, lab.result.dense_gradient)


@pytest.mark.parametrize("model", ["MLP", "1-D CNN", "2-D CNN"])
def test_the_code_reproduces_the_lab(model):
    lab, names = MaskLab(model, S_max=0.4, step=5), {}
    exec(lab.code(), names)
    for layer in lab.result.layers[:-1]:
        assert names["records"][layer.name].seen.K.numpy() == pytest.approx(layer.K, abs=1)


def test_an_interrupted_scrub_can_be_repeated(monkeypatch):
    batch = torch.rand(4, 1, 28, 28), torch.arange(4)
    lab = MaskLab(batch=batch)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            lab.set(step=5)
    lab.set(step=10)
    assert lab.png == MaskLab(batch=batch, step=10).png


def own_models():
    layers = OrderedDict(
        [
            ("a $name_{", nn.Linear(6, 400)),
            ("norm", nn.BatchNorm1d(400)),
            ("relu", nn.ReLU(inplace=True)),
            ("drop", nn.Dropout()),
            *((f"block{i}", nn.Linear(400 if i == 0 else 8, 8)) for i in range(7)),
        ]
    )
    yield nn.Sequential(layers), (torch.randn(40, 6), torch.randint(8, (40,)))
    yield nn.Linear(3, 2), (torch.randn(5, 7, 3), torch.randn(5, 7, 2))
    yield nn.Conv2d(3, 40, 3), (torch.randn(2, 3, 9, 6), torch.randn(2, 40, 7, 4))


@pytest.mark.parametrize("lab_class", [MaskLab, MemoryLab])
@pytest.mark.parametrize("case", range(3))
@pytest.mark.filterwarnings("ignore:sparsify found nothing")
def test_your_own_model_is_drawn_and_left_alone(lab_class, case):
    model, batch = list(own_models())[case]
    state, kinds, rng = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    lab = lab_class(model=model, batch=batch)
    for control in lab.controls.values():
        ends = getattr(control, "options", None) or (
            getattr(control, "min", 0),
            getattr(control, "max", 1),
        )
        for value in ends:
            control.value = type(control.value)(value)
    assert torch.equal(torch.get_rng_state(), rng)
    if "segments" in lab.controls:
        lab.set(segments=2)
    exec(lab.code(), {"model": model, "batch": batch})
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert repr(model) == kinds
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("lab_class", [MaskLab, MemoryLab])
def test_a_model_and_batch_that_do_not_fit_are_explained(lab_class):
    with pytest.raises(ValueError, match=r"batch.*\(\d+, 1, 28, 28\)"):
        lab_class(model=nn.Linear(3, 2))
    with pytest.raises(TypeError, match=r"batch must be a pair"):
        lab_class(batch={"input_ids": [[1, 2]]})
    with pytest.raises(ValueError, match="3 inputs and 2 targets"):
        lab_class(batch=(torch.ones(3, 784), torch.ones(2)))
