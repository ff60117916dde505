"""The examples in the README and the docs print what they say they print."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from samebits import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)) for page in PAGES]
    return [pytest.param("\n".join(each), id=page.name) for page, each in found if each]


@pytest.mark.parametrize("text", blocks("pycon"))
def test_python_examples(text):
    if "import torch" in text:
        pytest.importorskip("torch")
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "example", None, 0))
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


@pytest.mark.parametrize("text", blocks("console"))
def test_command_examples(text, tmp_path, monkeypatch, capsys):
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    for example in text.split("$ samebits ")[1:]:
        line, _, expected = example.partition("\n")
        assert cli.run(shlex.split(line)) == 0
        assert capsys.readouterr().out.strip() == expected.strip()
