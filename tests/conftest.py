import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(scope="session")
def recordings():
    """The folder of recordings that are not part of this repository."""
    if not os.environ.get("SAMEBITS_HARDWARE"):
        pytest.skip("SAMEBITS_HARDWARE does not name a folder of further hardware recordings")
    return Path(os.environ["SAMEBITS_HARDWARE"])


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def hopper(torch):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
