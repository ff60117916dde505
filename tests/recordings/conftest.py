import pytest

from tests.cli.conftest import run  # noqa: F401
from tests.recordings.runs import emulated


@pytest.fixture(scope="session")
def made(torch, tmp_path_factory):
    """The path of a recording of the small model, made once for each GPU and batch."""
    folder = tmp_path_factory.mktemp("recordings")

    def made(gpu="h100", batch=1):
        if not (path := folder / f"{gpu}-{batch}.safetensors").exists():
            emulated(path, gpu, batch)
        return path

    return made
