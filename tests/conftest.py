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
