"""The report, as text and in a real browser."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from samebits import cli
from samebits.report.page import page
from tests.helpers import seeded

ROOT = Path(__file__).parents[2]
H100, SAMPLES = ROOT / "benchmarks" / "h100", Path(__file__).parent
EVERYTHING = [
    *sorted(H100.glob("*.json")),
    *sorted(SAMPLES.glob("*.json")),
    ROOT / "tests/hardware/data/h100-card.toml",
]
ATTACK = "</title></style></svg><script>document.title='owned'</script><img src=x onerror=\"alert(1)\">&amp;'"
FREE_TEXT = {
    "device",
    "library",
    "problem",
    "detail",
    "reason",
    "caveat",
    "source",
    "title",
    "cause",
    "gpu",
    "input",
    "out",
    "verdict",
    "access",
    "kernels",
    "notes",
    "paths",
    "suite",
    "contender",
}


def small(document):
    """With few of what there are many of."""
    if document["kind"] == "probe":
        document["forms"] = [
            x | {"probe": x["probe"] | {"findings": []}} for x in document["forms"] if not x["problem"]
        ][::20]
    if document.get("measurements"):
        document["measurements"] = [x | {"timings": x["timings"][:6]} for x in document["measurements"][:1]]
    return document


def hostile(x, key=""):
    if isinstance(x, dict):
        return {name: hostile(value, name) for name, value in x.items()} | (
            {ATTACK: ATTACK} if key == "provenance" else {}
        )
    if isinstance(x, list):
        return [hostile(each, key) for each in x]
    return f"{ATTACK} {x}" if isinstance(x, str) and key in FREE_TEXT and x not in ("pipeline", "order") else x


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "whole.html").write_text(page(EVERYTHING), "utf-8")
    for path in EVERYTHING[:-1]:
        (folder / f"<b>{path.name}").write_text(json.dumps(hostile(small(json.loads(path.read_text())))))
    assert cli.run(["report", str(folder), "-o", str(folder / "hostile.html"), "--title", ATTACK]) == 0
    return folder


def test_strings_from_files_stay_text(pages):
    class Tags(HTMLParser):
        seen, text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.seen |= {tag, *(name for name, _ in attributes)}

        def handle_data(self, data):
            self.text += data

    (parser := Tags()).feed((pages / "hostile.html").read_text("utf-8"))
    assert not parser.seen & {"script", "img", "onerror", "src"}
    assert parser.text.count(ATTACK) > 40


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("probe", "aligned sum of 16, 25 bits, toward zero"),
        ("selftest", "aligned sum of 32, 13 bits"),
        ("diff", "slices of 1536"),
        ("pipeline", "CUTLASS 256x128, 6 stages"),
        ("order", "grouped:12"),
        ("banks", "32 banks, 4 phases; the profiler agrees on 41 of 41"),
    ],
)
def test_version_1_of_each_result_opens(name, words):
    assert words in page([SAMPLES / "version1" / f"{name}.json"])


def test_the_page_in_the_docs_is_todays():
    """But for its digits, since a fit's last ones depend on the machine."""
    stored, made = (ROOT / "docs/h100.html").read_text("utf-8"), page(sorted(H100.glob("*.json")))
    assert re.sub(r"\d+", "0", stored).split("<") == re.sub(r"\d+", "0", made).split("<")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with api.sync_playwright() as playwright:
        yield (started := playwright.chromium.launch(executable_path=program, args=quiet))
        started.close()


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["whole", "hostile"])
def test_in_chromium_it_fits_loads_nothing_and_runs_nothing(browser, pages, name, width):
    tab, events = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True), []
    for event in ("request", "dialog", "pageerror", "console"):
        tab.on(event, lambda what, event=event: events.append(event))
    tab.goto((pages / f"{name}.html").as_uri())
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert (events, tab.evaluate("document.documentElement.scrollWidth")) == (["request"], width)
    assert tab.locator("h2").all_inner_texts() == tab.locator("nav a").all_inner_texts()
    assert tab.locator("h2").count() == 11
    spilt = """[...document.querySelectorAll('figure > svg')].flatMap(svg =>
      [...svg.querySelectorAll('text, circle')].filter(x => {
        const [a, b] = [x.getBoundingClientRect(), svg.getBoundingClientRect()];
        return !a.width || a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
    })).map(x => x.outerHTML)"""
    assert tab.evaluate(spilt) == []
    assert tab.locator("h1").inner_text() == (ATTACK if name == "hostile" else "NVIDIA H100 80GB HBM3")
    if name == "whole":
        assert tab.locator("#model-against-measurement .scatter circle").count() == 3 * 196
        assert tab.locator("#layouts figure").first.locator("tr").nth(1).inner_text().split() == list("45674567")
        tab.click("nav >> text=Differences")
        assert "slices of 1536" in tab.locator("#differences").inner_text()
        assert tab.evaluate("scrollY") > 1000
    tab.close()


def test_orders_are_held_against_the_first_that_passed(tmp_path):
    document = json.loads((H100 / "order.json").read_text())
    first, second, *_ = (measurement := document["measurements"][1])["timings"]
    measurement["timings"] = [second | {"check": "failed", "seconds": [], "detail": "wrong"}, second, first]
    (tmp_path / "x.json").write_text(json.dumps(document | {"measurements": [measurement]}))
    made = page([tmp_path / "x.json"])
    assert [round(float(x), 1) for x in re.findall(r"<b>([\d.]+)</b>", made)] == [1, 0.7]
    assert ": wrong</p>" in made


def mutated(x, rng):
    """With one value, at any depth, replaced or dropped."""
    if isinstance(x, dict | list) and x and rng.random() < 0.9:
        key, x = list(x)[rng.integers(len(x))] if isinstance(x, dict) else int(rng.integers(len(x))), x.copy()
        if rng.random() < 0.1:
            del x[key]
        else:
            x[key] = mutated(x[key], rng)
        return x
    others = [0, 1, -1, 3, 2**61, 1e308, 1e-308, float("nan"), "", "x", None, [], {}, True, "lane * 99999"]
    return others[rng.integers(len(others))]


@pytest.mark.parametrize("path", EVERYTHING[:-1], ids=lambda path: path.name)
def test_a_damaged_result_gives_a_page_or_one_line(path, tmp_path, capsys):
    rng, document, statuses = seeded(path.name), small(json.loads(path.read_text())), set()
    for _ in range(40):
        (tmp_path / "x.json").write_text(json.dumps(mutated(document, rng)))
        statuses.add(status := cli.run(["report", str(tmp_path / "x.json"), "-o", str(tmp_path / "x.html")]))
        assert status == 0 or re.fullmatch(r"samebits: .*x\.json: .+\n", capsys.readouterr().err)
    assert statuses == {0, 2}


def test_what_cannot_be_read_or_written_leaves_the_old_page(tmp_path, capsys):
    (old := tmp_path / "old.html").write_text("old")
    (tmp_path / "empty").mkdir()
    for arguments, words in [
        ([ROOT / "tests/hardware/data/h100-plans.json"], "none of those"),
        ([ROOT / "README.md"], "not valid JSON"),
        ([tmp_path / "absent.json"], "No such file"),
        ([tmp_path / "empty"], "no .json or .toml"),
        ([tmp_path / f"{n}.json" for n in range(65)], "up to 64 files"),
        ([H100, "-o", tmp_path / "result.json"], "must end in .html"),
    ]:
        assert cli.run(["report", "-o", str(old), *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err
    assert old.read_text() == "old"
