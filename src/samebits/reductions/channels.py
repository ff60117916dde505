"""The mean and variance of each channel, as PyTorch's two kernels for batch norm take them by Welford's method.

The values come as an array of (channels, batch, pixels). One kernel gives each channel a thread block. The other is for
channels that lie innermost in memory, and takes the batch's pixels as the rows of a matrix.
"""

from typing import NamedTuple

import numpy as np

from samebits.formats.arrays import Array
from samebits.reductions.launch import power_of_two_in
from samebits.reductions.tree import WARP
from samebits.scalar.formulas import Real, evaluate, fma

THREADS, ACCUMULATORS = 512, 4
_ROWS_PER_THREAD, _LEAST_BLOCKS, _MOST_BLOCKS = 16, 8, 128


def threads_across(pixels: int) -> int:
    """Return how many threads of a channel's block share an image."""
    return min(max(1 << (pixels - 1).bit_length(), WARP), THREADS)


def threads_by_rows(channels: int, rows: int) -> tuple[int, int]:
    """Return how many blocks share a channel's rows, and how many threads of each do."""
    down = min(power_of_two_in(-(-rows // _ROWS_PER_THREAD)), THREADS // min(power_of_two_in(channels), WARP))
    blocks = min(-(-rows // (down * _ROWS_PER_THREAD)), _MOST_BLOCKS)
    return blocks if blocks >= _LEAST_BLOCKS else 1, down


def _new_mean(x: Real, mean: Real, count: Real, by_rows: bool) -> Real:
    return fma(x - mean, 1 / count, mean) if by_rows else mean + (x - mean) / count


def _new_squares(x: Real, before: Real, mean: Real, squares: Real, by_rows: bool) -> Real:
    return squares + (x - before) * (x - mean) if by_rows else fma(x - before, x - mean, squares)


def _merged_mean(mean: Real, count: Real, other: Real, others: Real, factor: Real) -> Real:
    return fma(count, mean, others * other) * factor


def _merged_squares(own: Real, theirs: Real, apart: Real, first: Real, second: Real, factor: Real) -> Real:
    return own + fma(apart * apart * first * second, factor, theirs)


class _Threads(NamedTuple):
    """Each thread's running values. The first axis is the channels."""

    means: Array
    squares: Array
    counts: Array

    @staticmethod
    def empty(*shape: int) -> "_Threads":
        return _Threads(*(np.zeros(shape, np.float32) for _ in range(3)))

    def reshaped(self, *shape: int) -> "_Threads":
        return _Threads(*(each.reshape(len(each), *shape) for each in self))

    def at(self, *index: slice | int) -> "_Threads":
        """Return a view of some threads. The index is for the axes after the channels."""
        return _Threads(*(each[:, *index] for each in self))

    def take(self, x: Array, by_rows: bool) -> None:
        """Give each of the first threads one value."""
        means, squares, counts = self.at(*map(slice, x.shape[1:]))
        counts += 1
        new = evaluate(_new_mean, x, means, counts, by_rows=by_rows)
        squares[...], means[...] = evaluate(_new_squares, x, means, new, squares, by_rows=by_rows), new

    def merge(self, other: "_Threads", by_rows: bool, fuses_other: bool = False) -> None:
        """Take in other threads. Of the two products in the new mean, the compiler fused one or the other."""
        means, squares, counts = self
        factor = 1 / np.maximum(counts + other.counts, 1)
        order = (other.counts, counts) if by_rows else (counts, other.counts)
        fused, rounded = (other, self) if fuses_other else (self, other)
        squares[...] = evaluate(_merged_squares, squares, other.squares, means - other.means, *order, factor)
        means[...] = evaluate(_merged_mean, fused.means, fused.counts, rounded.means, rounded.counts, factor)
        counts += other.counts

    def by_halves(self) -> "_Threads":
        """Merge the last of three axes, as the kernel for rows does."""
        half = self.means.shape[2]
        while half := half // 2:
            self.at(slice(None), slice(half)).merge(self.at(slice(None), slice(half, 2 * half)), by_rows=True)
        return self.at(slice(None), 0)

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the biased variance that the first thread has."""
        means, squares, counts = self.at(0)
        return means, squares / counts


def moments_by_planes(x: Array) -> tuple[Array, Array]:
    """Neighbours merge in pairs, in each warp and then across a warp's worth of warps, of which half are empty."""
    (channels, batch, pixels), across = x.shape, threads_across(x.shape[2])
    threads = _Threads.empty(channels, WARP * WARP // across, across)
    for image in range(0, batch, THREADS // across):
        for pixel in range(0, pixels, across):
            threads.take(x[:, image : image + THREADS // across, pixel : pixel + across], by_rows=False)
    threads = threads.reshaped(-1)
    while threads.means.shape[1] > 1:
        threads, odd = threads.at(slice(0, None, 2)), threads.at(slice(1, None, 2))
        threads.merge(odd, by_rows=False)
    return threads.moments()


def moments_by_rows(x: Array) -> tuple[Array, Array]:
    """Each thread merges its accumulators, each block its threads, and the last block to finish all the blocks."""
    x = x.reshape(len(x), -1)
    blocks, down = threads_by_rows(*x.shape)
    threads = _Threads.empty(len(x), at_once := ACCUMULATORS * blocks * down)
    for row in range(0, x.shape[1], at_once):
        threads.take(x[:, row : row + at_once], by_rows=True)
    idle = threads.means[:, x.shape[1] % at_once or at_once :]
    idle[np.isinf(idle)] = np.nan  # in the last round, each moves its mean toward 0 by a factor of 0
    threads = threads.reshaped(ACCUMULATORS, blocks, down)
    for accumulator in range(1, ACCUMULATORS):
        threads.at(0).merge(threads.at(accumulator), by_rows=True, fuses_other=True)
    by_block = threads.at(0).by_halves()
    if blocks == 1:
        return by_block.moments()
    last = _Threads.empty(len(x), 1, down)
    for first in range(0, blocks, down):
        last.at(0, slice(blocks - first)).merge(by_block.at(slice(first, first + down)), by_rows=True)
    return last.by_halves().moments()
