"""Ordinary programs for CUDA, which know nothing of samebits, and what they printed on an H100.

On an H100, `python -m tests.hardware.scripts FOLDER` records h100-scripts.json again.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECORDED = Path(__file__).parent / "data" / "h100-scripts.json"
SCRIPTS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "scripts").glob("*.py"))}


def printed(script):
    return subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=False).stdout.splitlines()


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as pool:
        outputs = dict(zip(SCRIPTS, pool.map(printed, SCRIPTS.values()), strict=True))
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(outputs, indent=1) + "\n")
