"""CUDA's random draws. Each is a function of the generator's seed and offset, and of the number of threads."""

from samebits.ops.random.choices import Multinomial, Permutation
from samebits.ops.random.fills import Bernoulli, Continuous, Dropout, Integers

__all__ = ["Bernoulli", "Continuous", "Dropout", "Integers", "Multinomial", "Permutation"]
