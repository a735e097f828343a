import gc
import os

import driver
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and matplotlib imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def unavailable():
    """Skip a test whose system package is missing, except in CI, which installs them all."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="module")
def browser(unavailable):
    if driver.CHROMIUM is None:
        unavailable("needs chromium on PATH, or its path in $CHROMIUM")
    with driver.chromium() as browser:
        yield browser


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)
