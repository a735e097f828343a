import pytest
from torch.utils.data import Subset

import sparsegrad_lab as sg
from sparsegrad_lab.labs import blocks, per_sample_cost, speed


@pytest.fixture(scope="session")
def mnist():
    return sg.load_dataset("mnist")


@pytest.fixture
def few_images(mnist):
    return Subset(mnist[0], range(70)), Subset(mnist[1], range(20))


@pytest.fixture
def short_sweeps(monkeypatch):
    """The timing labs stop after their first point."""
    monkeypatch.setattr(speed.experiment, "SHARES", speed.experiment.SHARES[:1])
    monkeypatch.setattr(blocks.experiment, "DENSITIES", blocks.experiment.DENSITIES[:1])
    monkeypatch.setattr(per_sample_cost.experiment, "BATCH_SIZES", (4,))
