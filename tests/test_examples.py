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
