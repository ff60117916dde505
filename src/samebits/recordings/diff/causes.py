"""Put into words why two paired entries differ. Each function returns a clause that follows "Why:"."""

from collections.abc import Mapping, Sequence

from samebits.base.wording import amount, listed
from samebits.recordings.diff.result import Run
from samebits.recordings.format.entries import Entry, KernelLaunch, Setup
from samebits.recordings.models import emulator_for, operator_of

_SAME_OPERANDS = "the operands are the same, and"


def _those_that_hold(conditions: Mapping[str, bool]) -> str:
    return listed((name for name, holds in conditions.items() if holds), "and")


def of_hashes(x: Entry, y: Entry, setups: Sequence[Setup | None], is_unsteady: bool) -> str:
    """For calls that are not of an operator that samebits has."""
    ours, theirs = (listed((each.dtype for each in entry.digests), "and") for entry in (x, y))
    if ours != theirs:
        return f"its results are {ours} against {theirs}"
    shapes = [[each.shape for each in entry.digests] for entry in (x, y)]
    if len(x.digests) != len(y.digests):
        return f"it has {amount(len(x.digests), 'result')} against {len(y.digests):,}"
    if [shape[-1:] for shape in shapes[0]] != [shape[-1:] for shape in shapes[1]]:
        return f"its results have the shapes {listed(shapes[0], 'and')} against {listed(shapes[1], 'and')}"
    one, two = setups
    if one and two and one.is_exact and two.is_exact:
        if arguments := _other_arguments(one.call.scalars, two.call.scalars):
            return f"it rounds nothing, and {arguments} differs"
        return f"it rounds nothing, and {_earlier(x, y)}"
    if is_unsteady:
        return "its kernel does not repeat"
    if not (one or two):
        return "only hashes of its results were kept, as for any call that samebits cannot compute"
    return "only its hashes can be compared, since a recording lacks its arrays or is from a later release"


def of_names(x: Entry, y: Entry, setups: Sequence[Setup], runs: Sequence[Run], is_unsteady: bool, reason: str) -> str:
    """For calls whose arrays cannot be had, so that only their hashes can be compared."""
    if x.inputs == y.inputs:
        return f"{of_rounding(setups, runs, is_unsteady)}. No values can be shown, since {reason}"
    if [each.shape for each in x.reads] == [each.shape for each in y.reads]:
        return _earlier(x, y)
    return f"every earlier result agrees, and its operands have other shapes. No values can be shown, since {reason}"


def _other_arguments(ours: Mapping[str, object], theirs: Mapping[str, object], ignored: Sequence[str] = ()) -> str:
    return listed(name for name in {**ours, **theirs} if name not in ignored and ours.get(name) != theirs.get(name))


def _earlier(x: Entry, y: Entry) -> str:
    names = [name for name in x.inputs | y.inputs if x.inputs.get(name) != y.inputs.get(name)]
    if names == ["generator"]:
        return "it draws from another seed or offset"
    if changed := [name for name in names if name in x.changed + y.changed]:
        return f"{listed(changed, 'and')} was changed before it, by something that was not recorded"
    return f"its operands differ already ({listed(names, 'and')}), so the cause lies before it"


def of_rounding(setups: Sequence[Setup], runs: Sequence[Run], is_unsteady: bool) -> str:
    """For calls that gave different outputs from the same inputs."""
    one, two = setups
    ours, theirs = map(operator_of, setups)
    if arguments := _other_arguments(ours.parameters, theirs.parameters, ours.shape_arguments):
        return f"{arguments} differs"
    if is_unsteady and one == two and not one.emulated:
        return f"{_SAME_OPERANDS} its kernel does not repeat"
    if any(run.explanation and run.explanation.verdict == "impossible" for run in runs):
        return f"{_SAME_OPERANDS} one result is not a rounding of their product"
    if ours.grid and theirs.grid and (padding := abs(ours.grid.terms - theirs.grid.terms)):
        zeros = amount(padding, "zero term")
        return f"the operands are the same but for {zeros}, as padding adds, and that changes how the others are summed"
    if padding := abs(ours.trial_length - theirs.trial_length):
        keys = amount(padding, "more key")
        return f"the operands are the same but for {keys}, as padding adds, and that changes how the others are summed"
    if ours.kind != "product" and ours.name != theirs.name:
        return f"{_SAME_OPERANDS} PyTorch chose other kernels"
    if not all(run.plan_holds for run in runs):
        settings = one.call.settings.keys() & two.call.settings.keys()
        others = _those_that_hold(
            {
                "devices": one.device != two.device,
                "shapes": str(ours) != str(theirs),
                "settings": any(one.call.settings[name] != two.call.settings[name] for name in settings),
            }
        )
        cause = "the sums are rounded differently" if ours.kind == "product" else "the kernels compute differently"
        return f"{_SAME_OPERANDS} {cause}" + (f"; the {others} differ" if others else "")

    first, second = map(emulator_for, setups)
    units = [(x.a, x.b, x.accumulator, x.k, x.sum, x.edges) if x else None for x in (first.unit, second.unit)]
    parts = _those_that_hold(
        {
            "matrix units": units[0] != units[1] and first.gpu != second.gpu,
            "GPUs": first.gpu != second.gpu and not first.unit and first.recipe == second.recipe,
            f"{ours.recipe_noun}s": first.recipe != second.recipe,
        }
    )
    return f"{_SAME_OPERANDS} the {parts or ('matrix units' if first.unit else 'shapes or alignments')} differ"


def of_inputs(x: Entry, y: Entry, setups: Sequence[Setup], share_inputs: bool) -> str:
    """For calls in which no output that has the same inputs in both runs differs."""
    one, two = setups
    if share_inputs and (x.selection or y.selection):
        recipes = ""
        if one.recipe and two.recipe and one.recipe != two.recipe:
            recipes = f", and the {operator_of(one).recipe_noun}s differ"
        return f"the sampled operands are the same{recipes}; none of the sampled outputs differs, so record it whole"
    if x.selection or y.selection:
        return "no sampled output has the same operands in both runs, so record it whole"
    ours, theirs = map(operator_of, setups)
    if x.inputs == y.inputs:
        return f"{_SAME_OPERANDS} {_other_arguments(ours.parameters, theirs.parameters) or 'another argument'} differs"
    if (
        ours.draws
        and x.inputs["generator"] == y.inputs.get("generator")
        and ours.output_types() != theirs.output_types()
    ):
        return "the numbers that a GPU draws depend on the tensor's shape"
    grids = ours.grid, theirs.grid
    if grids[0] and grids[1] and grids[0].terms != grids[1].terms:
        return f"it sums {grids[0].terms:,} terms against {grids[1].terms:,}, and the operands could not be lined up"
    return _earlier(x, y)


def of_launches(x: KernelLaunch, y: KernelLaunch) -> str:
    parts = _those_that_hold(
        {
            "code": x.image != y.image,
            "launch shape": (x.grid, x.block, x.shared) != (y.grid, y.block, y.shared),
            "arguments": x.arguments != y.arguments,
            "input": [each.before for each in x.buffers] != [each.before for each in y.buffers],
        }
    )
    if parts:
        return f"the launches differ in {parts}"
    return "the launches are the same, so the device or a race is at fault"
