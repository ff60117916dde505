import os
import sys
from pathlib import Path

import pytest

# pytest-xdist's workers inherit these. Otherwise their idle threads spin, on the cores that the others need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(autouse=True)
def _no_earlier_draws():
    """`reproduce` warns of a seed that an earlier context drew with, so no test may leave its seeds to the next."""
    if generators := sys.modules.get("samebits.torch.generators"):
        generators._used_seeds.clear()


@pytest.fixture(scope="session")
def recordings():
    """The folder of recordings that are not part of this repository."""
    if not os.environ.get("SAMEBITS_HARDWARE"):
        pytest.skip("SAMEBITS_HARDWARE does not name a folder of further hardware recordings")
    return Path(os.environ["SAMEBITS_HARDWARE"])


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def set_matmul(torch):
    """Changes one of torch.backends.cuda.matmul's settings for this test alone."""
    settings, before = torch.backends.cuda.matmul, {}

    def set_matmul(name, value):
        before.setdefault(name, getattr(settings, name))
        setattr(settings, name, value)

    yield set_matmul
    for name, value in before.items():
        setattr(settings, name, value)


@pytest.fixture(scope="session")
def hopper(torch):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
