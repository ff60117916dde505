"""Fitting a unit to evidence, by changing a field or two at a time while that gets more results right."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.random import Generator

from samebits.probes import space
from samebits.probes.evidence import Evidence
from samebits.units.arithmetic import AlignedSum
from samebits.units.unit import Unit

_SAMPLE_PRODUCTS = 1 << 16
_CALL_COST = 1 << 14  # in products, as all costs here are: they make the search stop alike on every machine
_BUDGET = 1_200_000_000
_NEW_MISSES = 32


class Search:
    """Units are scored on a sample of the evidence, which grows by whatever a promising unit gets wrong."""

    def __init__(self, evidence: Evidence, rng: Generator) -> None:
        self.evidence, self.rng = evidence, rng
        self.sample = evidence[: min(1024, max(192, _SAMPLE_PRODUCTS // evidence.dots.k))]
        self.nans: Sequence[int] = ()
        self.spent = 0
        self._scores: dict[Unit, int] = {}

    @property
    def exhausted(self) -> bool:
        return self.spent > _BUDGET

    def learn(self, more: Evidence) -> None:
        self.evidence += more
        self._attend(more)

    def _attend(self, more: Evidence) -> None:
        if more:
            self.sample += more
            self._scores.clear()

    def score(self, unit: Unit) -> int:
        if unit not in self._scores:
            self._scores[unit] = self._misses(self.sample, unit)
        return self._scores[unit]

    def fits(self, unit: Unit) -> bool:
        """Whether a unit gives every result so far."""
        if self.score(unit):
            return False
        self.spent += self.evidence.size
        self._attend(wrong := self.evidence.against(unit, _NEW_MISSES))
        return not wrong

    def fit(self, unit: Unit, hopeless: int | None = None) -> Unit:
        """The nearest unit that fits, or else that no change of one field improves. The search ends early
        if it stays above `hopeless` misses."""
        self.nans = self.evidence.nans(unit.accumulator)
        while not self.score(unit := self._descend(unit, "", hopeless)) and not self.fits(unit):
            pass
        return unit

    def escape(self, unit: Unit) -> Unit:
        """A fit after the first change of two fields, or of the blocks' order, that is better, if there is one."""
        wrong, best = self.sample.against(unit, 48), self.score(unit)
        pairs = itertools.chain((two for _, two in self._pairs(unit)), self._variants(unit, "order", False))
        return next((self.fit(other) for other in self._mending(pairs, wrong) if self.score(other) < best), unit)

    def sweep(self, unit: Unit) -> Unit:
        """A fit after the best of every width, with every cut. In a very wide adder only the true one gains."""
        wrong = self.sample.against(unit, 8)
        if not isinstance(unit.sum, AlignedSum) or self.score(unit) > _NEW_MISSES * 4:
            return unit
        cuts = [unit, *self._variants(unit, "alignment_rounding", False)]
        widths = space.all_numbers(unit, "alignment_bits")
        others = filter(None, (space.changed(each, "alignment_bits", bits) for each in cuts for bits in widths))
        misses = {other: self._misses(wrong, other) for other in others}
        return self.fit(min([unit, *sorted(misses, key=misses.__getitem__)[:24]], key=self.score))

    def kicks(self, unit: Unit) -> Iterator[Unit]:
        """Fits with one field held elsewhere while the others adapt to it."""
        plain = dict(space.plainest(unit))
        for name in space.fields(unit):
            far = [
                plain.get(name, 24),
                *self.rng.choice(np.array(space.choices(unit, name, self.nans) or [0], object), 1),
            ]
            for new in far if name in (*space.RANGES, "order") else space.choices(unit, name, self.nans):
                if (other := space.changed(unit, name, new)) and other != unit:
                    other = self._descend(other, name, 2 * self.score(unit) + 8)
                    yield self.fit(other, self.score(unit) + 1)

    def _descend(self, unit: Unit, held: str = "", hopeless: int | None = None) -> Unit:
        """Each field's best change is found from one place, and the largest gain is taken first: a field that
        moves too early makes up for another, and stays wrong."""
        for turn in itertools.count():
            wrong, before = self.sample.against(unit), unit
            if not wrong or self.exhausted or (turn > 1 and hopeless and len(wrong) > hopeless):
                break
            names = [name for name in space.fields(unit) if name != held]
            moves = {name: self._best(unit, name, wrong) for name in names}
            gaining = sorted((name for name in names if moves[name] != unit), key=lambda name: self.score(moves[name]))
            for name in gaining[:4]:
                unit = moves[name] if unit == before else self._best(unit, name, self.sample.against(unit))
            if unit == before:
                break
        return unit

    def _best(self, unit: Unit, name: str, wrong: Evidence) -> Unit:
        while True:
            others = itertools.chain(self._variants(unit, name, name == "order"), space.same_least_bit(unit, name))
            best = min([unit, *self._mending(others, wrong)], key=self.score)
            if best == unit or name != "order" or self.exhausted:
                return best
            unit, wrong = best, self.sample.against(best)

    def neighbours(self, unit: Unit) -> Iterator[Unit]:
        return (other for name in space.fields(unit) for other in self._variants(unit, name, True))

    def _pairs(self, unit: Unit) -> Iterator[tuple[Unit, Unit]]:
        """A neighbour, and a neighbour of that in another field."""
        for first, second in itertools.combinations([name for name in space.fields(unit) if name != "order"], 2):
            if ("nan" in first) == ("nan" in second):
                for one in self._variants(unit, first, True):
                    yield from ((one, two) for two in self._variants(one, second, True))

    def _variants(self, unit: Unit, name: str, near: bool) -> Iterator[Unit]:
        return filter(None, (space.changed(unit, name, new) for new in space.choices(unit, name, self.nans, near=near)))

    def _mending(self, units: Iterable[Unit], wrong: Evidence) -> Iterable[Unit]:
        """Only a unit that gets one of the wrong results right can be better, and that is quick to see."""
        if 3 * wrong.size > self.sample.size:
            return units
        return (unit for unit in units if self._misses(wrong, unit) < len(wrong))

    def _misses(self, evidence: Evidence, unit: Unit) -> int:
        self.spent += evidence.size + _CALL_COST
        return evidence.misses(unit)

    def rivals(self, unit: Unit) -> Iterator[Unit]:
        """Other fits: those that differ in one field, of numbers only the farthest each way; and those in which
        one field makes up for another."""
        for name in space.fields(unit):
            if name in space.RANGES:
                yield from {self._farthest(unit, name, way) for way in (-1, 1)} - {unit}
            else:
                yield from itertools.islice(filter(self.fits, self._variants(unit, name, True)), 6)
        for one, twos in itertools.groupby(self._pairs(unit), lambda pair: pair[0]):
            if wrong := self.score(one) and self.sample.against(one, 16):
                yield from filter(self.fits, (two for _, two in twos if not self._misses(wrong, two)))

    def span(self, unit: Unit, name: str) -> tuple[int | None, ...]:
        """The least and the largest value of a number that fit."""
        return tuple(space.value(self._farthest(unit, name, way), name) for way in (-1, 1))

    def _farthest(self, unit: Unit, name: str, way: int) -> Unit:
        """By bisection: a value that fits has only such values between it and the unit's."""
        values = space.all_numbers(unit, name)
        good, bad = values.index(space.value(unit, name)), len(values) if way > 0 else -1
        found, trial = unit, good + way
        while abs(bad - good) > 1:
            other = space.changed(unit, name, values[trial])
            if other and self.fits(other):
                good, found = trial, other
            else:
                bad = trial
            trial = (good + bad) // 2
        return found

    def simplest(self, unit: Unit) -> Unit:
        if (exact := space.with_exact_sum(unit)) and self.fits(exact):
            unit = exact
        for name, plain in space.plainest(unit):
            other = space.changed(unit, name, plain)
            unit = other if other and other != unit and self.fits(other) else unit
        return unit
