import pytest


@pytest.fixture(scope="session")
def hopper(torch):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
