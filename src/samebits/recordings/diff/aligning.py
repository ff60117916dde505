"""Decide which operator of one run stands for which of the other, where one runs some that the other does not."""

import difflib
from collections import defaultdict
from collections.abc import Sequence

from samebits.recordings.format.entries import Entry, Key

_LONGEST = 2000  # aligning takes quadratic time, so longer sequences pair by their turns


def keys_in_first(first: Sequence[Entry], second: Sequence[Entry]) -> dict[Key, Key]:
    """Map the keys of the second run's operators to those of their partners. One with no partner gets a new key.

    Within one module, and between two calls of an outermost one, the operators' names are matched as `diff` matches
    lines. So an operator that only a padded batch needs does not shift all the later ones of its name.
    """
    ours, theirs = _sequences(first), _sequences(second)
    if max(map(len, (*ours.values(), *theirs.values())), default=0) > _LONGEST:
        return {}
    partners: dict[Key, Key] = {}
    for place, own in theirs.items():
        other = ours.get(place, [])
        partners |= {y.key: (*y.key, "unpaired") for y in own}
        names = [x.family for x in other], [y.family for y in own]
        blocks: Sequence[tuple[int, int, int]] = [(0, 0, len(own))]
        if names[0] != names[1]:
            blocks = difflib.SequenceMatcher(None, *names, autojunk=False).get_matching_blocks()
        for i, j, count in blocks:
            partners |= {own[j + step].key: other[i + step].key for step in range(count)}
    return partners


def _sequences(entries: Sequence[Entry]) -> dict[object, list[Entry]]:
    sequences, calls, follows_input = defaultdict[object, list[Entry]](list), 0, False
    for x in entries:
        if x.kind == "input" and not follows_input:
            calls += 1
        follows_input = x.kind == "input"
        if x.kind == "operator":
            sequences[calls, x.module, x.backward].append(x)
    return sequences
