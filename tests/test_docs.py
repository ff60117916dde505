"""Every block of code in the README and the docs runs, and prints what it says that it prints.

A fence such as ```sh gpu marks a block that needs a GPU. ```text is output.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import samebits as sb
from samebits import cli
from samebits.units.architecture import Architecture

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(kind):
    """A page's blocks of one kind are one program. .ci/run itself runs those that make an environment."""
    for page, text in PAGES.items():
        if found := [code for own, code in FENCE.findall(text) if own == kind and "python3 -m venv" not in code]:
            yield pytest.param("\n".join(found), id=page.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_block_is_of_a_known_kind():
    kinds = {kind for text in PAGES.values() for kind, _ in FENCE.findall(text)}
    assert kinds == {"pycon", "python", "console", "sh", "toml", "text", "python gpu", "sh gpu"}


@pytest.mark.parametrize("text", list(blocks("pycon")))
def test_python_sessions(text):
    if "import torch" in text:
        pytest.importorskip("torch")
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "example", None, 0))
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


def run_program(text, folder):
    if "import torch" in text:
        pytest.importorskip("torch")
    (folder / "program.py").write_text(text, "utf-8")
    line = [sys.executable, *["-m", "pytest"] * ("def test_" in text), "program.py"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("text", list(blocks("python")))
def test_programs(text, folder):
    run_program(text, folder)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("text", list(blocks("python gpu")))
def test_programs_for_a_gpu(text, folder):
    run_program(text, folder)


@pytest.mark.parametrize("text", list(blocks("console")))
def test_commands_and_their_output(text, folder, capsys):
    for example in text.split("$ samebits ")[1:]:
        line, _, expected = example.partition("\n")
        assert cli.run(shlex.split(line)) == 0
        assert capsys.readouterr().out.strip() == expected.strip()


@pytest.mark.parametrize("text", list(blocks("sh")))
def test_commands(text, folder):
    for line in filter(None, text.splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        assert (program, cli.run(arguments)) == ("samebits", 0)


@pytest.mark.parametrize("text", list(blocks("toml")))
def test_an_architectures_file(text):
    assert Architecture("volta", **tomllib.loads(text)).units == (sb.unit("v100", "fp16"),)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page])):
        path = Path(os.path.normpath(page.parent / target)) if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", PAGES[ROOT / "README.md"], re.MULTILINE)) == {
        page.name for page in PAGES if page.name != "README.md"
    }


def test_the_evidence_page_is_made_from_the_data():
    made = subprocess.check_output([sys.executable, "-m", "tools.evidence"], cwd=ROOT, text=True)
    assert made == PAGES[ROOT / "docs" / "evidence.md"]
