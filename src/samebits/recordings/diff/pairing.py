"""Pair the entries of two runs, up to the first operator whose results differ.

Two entries pair when they have the same `key`: the same kind, name, module and occurrence index. Where both runs are
whole, operators that only one of them has are first passed over.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from samebits.base.errors import BadValue
from samebits.formats.compare import joined
from samebits.formats.tensors import Shape
from samebits.ops.base.pieces import Piece
from samebits.recordings.diff.aligning import keys_in_first
from samebits.recordings.diff.result import Tensors
from samebits.recordings.diff.rows import Match, matched
from samebits.recordings.flow.values import Missing, Pieces
from samebits.recordings.format.entries import Entry, Key

UNLIKE_INPUTS = "the inputs cannot be compared, so the runs are not shown to be the same; pad both to one length"

_ByKey: TypeAlias = dict[Key, Entry]


class Pairing(NamedTuple):
    """How two runs line up.

    Attributes:
        diverging: The first pair of operators whose results differ, if there is one.
        agreeing: How many pairs before that have the same bits.
        incomparable: The operators before that whose results cannot be compared.
        unpaired: For each run, the operators before that which the other run lacks.
        early: Operators before the first module that differ, though the weights and inputs do not.
        same: Whether nothing differs, every result that rounds was compared, and neither run lacks anything that its
            filters would have kept.
    """

    weights: Tensors
    inputs: Tensors
    diverging: tuple[Entry, Entry, Match] | None
    agreeing: int
    incomparable: list[Entry]
    unpaired: tuple[tuple[str, ...], tuple[str, ...]]
    early: list[str]
    same: bool


def pair(one: Pieces, two: Pieces) -> Pairing:
    """Compare two runs' weights and inputs, and then their operators in the first run's order."""
    files = one.recording, two.recording
    for each in files:
        each.verify()
    is_first_format = min(each.file.version for each in files) == 1
    entries = [[x for x in run.entries if not (x.view or (is_first_format and _is_newer(x)))] for run in (one, two)]
    judge = _Judge(one, two)
    weights, inputs = judge.tensors("weight", *entries), judge.tensors("input", *entries)
    if inputs.included:
        # If the inputs still agree when the larger batch may have no rows of its own, it only repeats the smaller.
        strict = _Judge(one, two, batches_differ=True, only_repeats=True)
        has_own_rows = bool(strict.tensors("input", *entries).differing)
        judge = _Judge(one, two, batches_differ=True, only_repeats=not (has_own_rows or inputs.unknown))

    ours, theirs = ({x.key: x for x in each if x.kind not in ("weight", "input")} for each in entries)
    early = []
    if inputs.compared and not (inputs.differing or weights.differing):
        before_ours, before_theirs = map(_before_modules, entries)
        early = [str(x) for x, _, match in judge.pairs(before_ours, before_theirs) if match and not match.same]
        ours = {key: x for key, x in ours.items() if key not in before_ours}
        theirs = {key: x for key, x in theirs.items() if key not in before_theirs}

    is_filtered = [each.head.drops_entries for each in files]
    if not any(is_filtered):
        partners = keys_in_first(*entries)
        theirs = {partners.get(key, key): y for key, y in theirs.items()}

    has_same_inputs = inputs.identical and not (inputs.included or inputs.differing or inputs.unknown)
    diverging, agreeing, incomparable = None, 0, []
    for x, y, match in judge.pairs(ours, theirs):
        if has_same_inputs and not judge.batches_differ and shapes_of(x) != shapes_of(y):
            match = Match(False)
        elif match and not match.same and _only_writes_over(one, x, y):
            match = None
        if match is None:
            incomparable.append(x)
        elif match.same:
            agreeing += 1
            if match.rows:  # they agree only row by row, so the later pairs are judged as of different batches
                judge.batches_differ = True
        else:
            diverging = x, y, match
            break
    if not (diverging or agreeing or weights.differing or inputs.differing):
        raise BadValue(f"{files[0].path} and {files[1].path} have no operator in common that can be compared")

    last = diverging[0].key if diverging else None
    unpaired = _unpaired(ours, theirs, last), _unpaired(theirs, ours, last)
    lacks_operators = (unpaired[0] and not is_filtered[1]) or (unpaired[1] and not is_filtered[0])
    lacks_tensors = (weights.unpaired or inputs.unpaired) and not any(is_filtered)
    is_unchecked = any(map(depends_on_the_device, incomparable)) or any(each.head.unhashed for each in files)
    same = weights.same and inputs.same and not (diverging or lacks_operators or lacks_tensors or is_unchecked)
    return Pairing(weights, inputs, diverging, agreeing, incomparable, unpaired, early, same)


def _is_newer(x: Entry) -> bool:
    """Whether a recording of version 1 would not have had this entry."""
    return bool(x.inside) or "copy" in x.name or x.name in ("silu_backward", "mish_backward", "native_channel_shuffle")


def shapes_of(x: Entry) -> list[Shape]:
    return [each.shape for each in x.digests]


def depends_on_the_device(x: Entry) -> bool:
    """Whether its results are rounded or random. The others are indices and masks, which follow from those."""
    has_floats = any("int" not in each.dtype and each.dtype != "bool" for each in x.digests)
    return has_floats or any(word in x.name for word in ("rand", "multinomial", "bernoulli", "geometric"))


def _only_writes_over(run: Pieces, x: Entry, y: Entry) -> bool:
    """Whether two calls move the same values into tensors that differ, as those from `torch.empty` do."""
    setup = run.recording.setup(x)
    is_writer = setup is not None and setup.is_exact and x.name.startswith(("index_", "_index_put", "scatter"))
    return (
        is_writer
        and x.name.endswith("_")
        and [name for name in x.inputs if x.inputs[name] != y.inputs.get(name)] == ["self"]
    )


def shared(one: Pieces, x: Entry, two: Pieces, y: Entry) -> Iterator[tuple[Piece, Piece]]:
    """Yield the outputs of two calls that come from the same inputs, if the arrays of both can be had."""
    ours, theirs = (setup.operator if setup else None for setup in (one.recording.setup(x), two.recording.setup(y)))
    if ours and theirs and ours.is_like(theirs):
        with contextlib.suppress(Missing):
            yield from ours.shared(one.piece(x), theirs, two.piece(y))


class _Judge:
    """Compares paired entries, given what is known so far about the two runs' batches.

    Attributes:
        batches_differ: Whether one run's batch is known to contain the other's.
        only_repeats: Whether the larger batch only repeats rows of the smaller, so that its results must too.
    """

    def __init__(self, one: Pieces, two: Pieces, batches_differ: bool = False, only_repeats: bool = False):
        self.one, self.two, self.batches_differ, self.only_repeats = one, two, batches_differ, only_repeats

    def pairs(self, ours: _ByKey, theirs: _ByKey) -> Iterator[tuple[Entry, Entry, Match | None]]:
        return ((x, theirs[key], self.compare(x, theirs[key])) for key, x in ours.items() if key in theirs)

    def compare(self, x: Entry, y: Entry) -> Match | None:
        """Return whether two entries agree, or None if that cannot be known."""
        if x.name == y.name and len(x.digests) != len(y.digests):
            return Match(False)
        matches = []
        for ours, theirs in zip(x.digests, y.digests, strict=False):
            # Integer results may be indices into the batch, which differ even between copies of one row.
            must_repeat = self.only_repeats and (x.kind == "input" or "float" in ours.dtype)
            if match := matched(self.one.recording, ours, self.two.recording, theirs, no_others=must_repeat):
                matches.append(match)
        disagreeing = [match for match in matches if not match.same]

        # A gradient, or a result whose shape ignores the batch, such as a loss, may be a sum over the batch.
        has_same_shapes = shapes_of(x) == shapes_of(y)
        if disagreeing and not (self.batches_differ and (x.backward or has_same_shapes)):
            return disagreeing[0]
        if matches and not disagreeing:
            return matches[0]
        return self._compare_shared(x, y)

    def _compare_shared(self, x: Entry, y: Entry) -> Match | None:
        """Compare the outputs that have the same inputs in both runs, when the hashes could not decide."""
        gap = joined(ours.compare(theirs.outputs) for ours, theirs in shared(self.one, x, self.two, y))
        if gap.differing:
            return Match(False)
        # Of a sampled product, any overlap counts. Otherwise the smaller call's outputs must all be shared, and a
        # longer row has others that no batch accounts for.
        fewest = min(sum(each.size for each in entry.outputs.values()) for entry in (x, y))
        is_whole = gap.compared >= fewest or x.selection or y.selection
        are_as_wide = x.kind != "product" or shapes_of(x)[0][-1:] == shapes_of(y)[0][-1:] or self.batches_differ
        return Match(True) if gap.compared and is_whole and are_as_wide else None

    def tensors(self, kind: str, *entries: Sequence[Entry]) -> Tensors:
        """Compare the weights, or the inputs."""
        ours, theirs = ({x.key: x for x in each if x.kind == kind} for each in entries)
        groups: dict[str, list[str]] = {name: [] for name in ("same", "included", "differing", "unknown", "unpaired")}
        for key, x in (theirs | ours).items():
            if key not in ours or key not in theirs:
                group = "unpaired"
            elif (match := self.compare(x, theirs[key])) is None:
                group = "differing" if kind == "weight" else "unknown"
            elif not match.same:
                group = "differing"
            else:
                group = "included" if match.rows else "same"
            groups[group].append(f"{x.name} (turn {x.turn})" if x.turn else x.name)
        return Tensors(len(groups.pop("same")), **{group: tuple(names) for group, names in groups.items()})


def _before_modules(entries: Sequence[Entry]) -> _ByKey:
    """Return the operators that make the weights and inputs, often from random numbers that a checkpoint replaces."""
    first = next(index for index, x in enumerate(entries) if x.kind in ("weight", "input"))
    return {x.key: x for x in entries[:first] if x.kind == "operator"}


def _unpaired(ours: _ByKey, theirs: _ByKey, last: Key | None) -> tuple[str, ...]:
    keys = list(ours)
    return tuple(str(ours[key]) for key in keys[: keys.index(last) if last else None] if key not in theirs)
