import re
import subprocess
import sys

import pytest

from tests import fuzz


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are set in Linux's way")
def test_every_parser_answers_or_refuses_within_the_caps():
    line = [sys.executable, "-m", "tests.fuzz", "--count", "60"]
    done = subprocess.run(line, cwd=fuzz.TESTS.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\w+): \d+ answered, [1-9]\d* refused", done.stdout) == list(fuzz.parsers())
