import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_distilgpt2_parts_in_its_first_product():
    pytest.importorskip("torch")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    script = Path(__file__).parents[1] / "examples" / "distilgpt2.py"
    out = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"37 products emulated as (\w+)", out) == ["h100", "a100", "mi300x"]
    assert out.count("they part in transformer.h.0.attn.c_attn") == 2


def test_swiglu_runs_and_is_the_one_in_the_docs():
    pytest.importorskip("torch")
    root = Path(__file__).parents[1]
    script = root / "examples" / "swiglu.py"
    assert "an H100 gives tensor([" in subprocess.check_output([sys.executable, script], text=True)
    assert len(script.read_text().splitlines()) < 40
    assert script.read_text() in (root / "docs" / "tiles.md").read_text()
