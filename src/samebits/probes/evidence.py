"""What a device has answered, and how far a unit is from it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.devices.device import Dots, Formats, is_nan, values
from samebits.devices.simulated import predict
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, Format
from samebits.units.unit import Unit


@dataclass(frozen=True, eq=False)
class Evidence:
    """Dot products, and the words of their results."""

    dots: Dots
    d: Array

    def __len__(self) -> int:
        return len(self.d)

    def __getitem__(self, which: Any) -> "Evidence":
        return Evidence(self.dots[which], self.d[which])

    def __add__(self, more: "Evidence") -> "Evidence":
        return Evidence(Dots.joined([self.dots, more.dots]), np.concatenate([self.d, more.d]))

    @property
    def size(self) -> int:
        """In products."""
        return self.dots.a.size

    def misses(self, unit: Unit) -> int:
        return int(np.count_nonzero(predict(unit, self.dots) != self.d))

    def against(self, unit: Unit, most: int | None = None) -> "Evidence":
        """The first of those that a unit gets wrong."""
        return self[np.flatnonzero(predict(unit, self.dots) != self.d)[:most]]

    def plainest(self, count: int, formats: Formats) -> "Evidence":
        """Those with the fewest terms, first among those whose results are neither zero, Inf nor NaN."""
        d = values(self.d, formats.accumulator)
        return self[np.lexsort((np.count_nonzero(self.dots.a, 1), d == 0, ~np.isfinite(d)))[:count]]

    def nans(self, format: Format) -> list[int]:
        """The commonest NaNs among the results, as quiet float32 words. One of all ones stays that."""
        counts = Counter(self.d[is_nan(self.d, format)].tolist())
        found = np.array([word for word, _ in counts.most_common(4)], format.word)
        wide = round_to(found.view(format.dtype), FP32).view(np.uint32) | 0x400000
        return [int(word) for word in np.where(~found & (format.sign_bit - 1) == 0, wide | 0x3FFFFF, wide)]
