"""What programs may rely on. public.txt only ever gains lines, or parameters that have a default.

`python -m tests.test_public > tests/public.txt` writes it again.
"""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
import typer.main

import samebits as sb
from samebits import cli

MODULES = ("", ".compat", ".kernels", ".testing", ".tile", ".torch", ".units.arithmetic")
RETURNED = {  # what is reached through a result, and has no name in a module
    "explaining.report": ("Fit", "Outlier"),
    "probes.result": ("Example", "Finding"),
    "probes.validation": ("Tally",),
    "recordings.diff.result": ("Divergence", "Run", "Tensors"),
    "formats.compare": ("Gap",),
    "recordings.replay.relaunch": ("Relaunch",),
    "recordings.replay.result": ("Mismatch",),
    "recordings.flow.origins": ("Origins",),
    "recordings.replay.spots": ("SpotCheck",),
}
RESULTS = (sb.Check, sb.Difference, sb.Explanation, sb.Format, sb.Probe, sb.Replay, sb.Shrunk, sb.ShrunkCall, sb.Trace)
ONLY = {
    "Format": ("name", "dtype", "exponent_bits", "fraction_bits", "bias", "largest"),
    "Capture": ("device", "gpu", "libraries", "checks", "is_complete", "save", "load"),
}
MADE_BY_TRACING = ("Global", "GlobalTile", "Index", "SharedTile", "Span", "Tile", "Emulation", "Capture")


def signature(function):
    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"]))


def described(name, x, constructed=True):
    if inspect.isfunction(x):
        yield name + signature(x)
    elif inspect.isclass(x) and not issubclass(x, BaseException):
        yield name + (signature(x) if constructed else "")
        fields = [each.name for each in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
        for member in sorted(ONLY.get(x.__name__, {*vars(x), *fields})):
            if not member.startswith("_") or member in ("__call__", "__bool__"):
                yield from described(f"{name}.{member}", getattr(x, member, None))
    else:
        yield name


def python_names():
    for suffix in MODULES:
        module = importlib.import_module(f"samebits{suffix}")
        for name in sorted(module.__all__):
            x = getattr(module, name)
            yield from described(f"sb{suffix}.{name}", x, x not in RESULTS and name not in MADE_BY_TRACING)
    for module, names in RETURNED.items():
        for name in names:
            yield from described(f"({name})", getattr(importlib.import_module(f"samebits.{module}"), name), False)


def commands(name="samebits", command=None):
    command = command or typer.main.get_command(cli.app)
    words = ("/".join(x.opts + x.secondary_opts) if x.opts[0][0] == "-" else x.name.upper() for x in command.params)
    yield " ".join([name, *words])
    for word, each in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", each)


def test_public_names_signatures_and_flags_are_as_promised(torch):
    assert [*python_names(), *commands()] == Path(__file__).with_name("public.txt").read_text("utf-8").splitlines()


def test_every_command_has_json_and_every_function_a_docstring(torch):
    assert [line for line in commands() if "--json" not in line and len(line.split()) > 2] == []
    modules = [importlib.import_module(f"samebits{suffix}") for suffix in MODULES]
    found = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert [name for name, x in found.items() if callable(x) and not x.__doc__] == []


def test_the_package_lists_what_it_has():
    assert set(dir(sb)) == {*sb.__all__, "kernels", "testing", "tile", "__version__"}
    assert typing.get_type_hints(sb.diff)["return"] is sb.Difference


UNIT = sb.unit("h100", "fp16")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: UNIT.save(3), "given by its path"),
        (lambda: UNIT.save("a\0.toml"), "zero byte"),
        (lambda: sb.Plans().save(None), "given by its path"),
        (lambda: sb.Plans() | 3, "maps each sb.Call"),
        (lambda: sb.cast(1, "fp16", saturate="no"), "saturate must be"),
        (lambda: sb.probe(UNIT, k=-5), "takes only a seed"),
        (lambda: sb.validate("v100", "x.npz", dtype="bf16"), "nothing for dtype bf16"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(call, words):
    with pytest.raises(sb.SamebitsError, match=re.escape(words)):
        call()


def test_a_name_means_the_same_everywhere():
    assert sb.Unit("fp16", "float16", "fp32", 16, UNIT.arithmetic) == UNIT
    assert sb.unit("h100", "e4m3").replace(b_dtype="e5m2") == sb.unit("h100", "e4m3", b_dtype="e5m2")
    assert sb.Plan(instruction="mma.sync") == sb.Plan(instruction="mma") == sb.Plan.from_json('{"instruction": "mma"}')
    assert sb.trace([1], [1], None, unit=UNIT, scale_a=None, scale_b=None).result == 1


if __name__ == "__main__":
    print(*python_names(), *commands(), sep="\n")
