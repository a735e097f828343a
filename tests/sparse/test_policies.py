import dataclasses
import math

import numpy as np
import pytest
import torch

import sparsegrad_lab as sg


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0.1, 1.5, 0.9), {}, r"S_max.*1\.5"),
        ((0.9, 0.1, 0.9), {}, r"S_min.*0\.1.*0\.9"),
        ((-0.1, 0.5, 0.9), {}, r"S_min.*-0\.1"),
        ((math.nan, 0.5, 0.9), {}, "S_min.*nan"),
        ((0.1, math.nan, 0.9), {}, "S_max.*nan"),
        ((0.1, 0.5, math.inf), {}, "zeta.*inf"),
        ((0.1, 0.5, -1), {}, "zeta.*-1"),
        ((0.1, 0.5, 0.9), {"decay": 0}, "decay.*above 0"),
        ((0.1, 0.5, 0.9), {"pick": "best"}, "pick.*'top'.*'best'"),
    ],
)
def test_tinyprop_refuses_bad_values(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        sg.TinyProp(*arguments, **keywords)


@pytest.mark.parametrize("ratio", [0, -0.5, 10, math.nan])
def test_fixed_refuses_bad_values(ratio):
    with pytest.raises(ValueError, match="ratio"):
        sg.Fixed(ratio)


@pytest.mark.parametrize("ratio", ["0.1", None, True])
def test_a_share_must_be_a_number(ratio):
    with pytest.raises(TypeError, match="ratio"):
        sg.Fixed(ratio)


def test_policies_are_immutable_values():
    policy = sg.TinyProp(0.1, 0.8, 0.9)
    assert {policy} == {sg.TinyProp(0.1, 0.8, 0.9)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.S_min = 0.2


@pytest.mark.parametrize(
    ("share", "got"),
    [
        (lambda Y: np.where(Y, 0.5, np.nan), "nan for Y = 0"),
        (lambda Y: Y[:1], r"shape \(1,\)"),
        (lambda Y: None, "None"),
        (lambda Y: np.where(Y, 0.5, 1.01), r"1\.01 for Y = 0"),
        (lambda Y: -0.2, r"-0\.2"),
        (lambda Y: np.inf, "inf"),
    ],
)
def test_a_share_that_is_no_share_names_the_policy(share, got):
    class Relative(sg.Policy):
        def share(self, Y, Y_max, depth):
            return share(Y)

    layer, g = sg.SparseGradLinear(512, 512, policy=Relative()), torch.randn(8, 512)
    g[3] = 0
    with pytest.raises(ValueError, match=rf"Relative\.share must return.*8 samples, got.*{got}"):
        layer(torch.randn(8, 512)).backward(g)
