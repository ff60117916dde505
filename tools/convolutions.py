"""Record which kernel cuDNN takes for many convolutions, as src/samebits/ops/convolution/data/h100.csv.

    python -m tools.convolutions FILE

It needs the GPU and 16 cores for about a minute. The calls are the layers of well-known networks, and random ones.
"""

import csv
import itertools
import multiprocessing
import sys
from pathlib import Path

import torch

from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import OpCall
from samebits.ops.base.live import LiveCall
from samebits.ops.base.operator import Target
from samebits.ops.convolution import Convolution
from samebits.ops.convolution.kernels import kernels_for
from samebits.ops.convolution.library import COLUMNS
from tests.hardware.convolutions import HELD_OUT, random_sizes
from tests.hardware.operators import Draw

FORMATS = [("float32", {}), ("float32", {"cudnn.conv.fp32_precision": "ieee"}), ("float16", {}), ("bfloat16", {})]
BATCHES, RANDOM_CALLS, AT_ONCE = (1, 2, 4, 8, 16, 32), 5000, 100
MOST_VALUES = 1 << 23  # of an input or a result


def layers():
    """Yield the channels, filters, image size, window, stride, padding and groups of each layer."""
    yield 3, 64, (224, 224), 7, 2, 3, 1  # ResNet
    yield 64, 64, (56, 56), 1, 1, 0, 1
    for width, side in zip((64, 128, 256, 512), (56, 28, 14, 7), strict=True):
        size, before = (side, side), (2 * side, 2 * side)
        yield from ((width, width, size, 3, 1, 1, 1), (width, 4 * width, size, 1, 1, 0, 1))
        yield 4 * width, width, size, 1, 1, 0, 1
        if side < 56:
            yield from ((width // 2, width, before, window, 2, window // 2, 1) for window in (1, 3))
            yield from ((2 * width, width, before, 1, 1, 0, 1), (width, width, before, 3, 2, 1, 1))
            yield 2 * width, 4 * width, before, 1, 2, 0, 1
    for width, patch in itertools.product((384, 768, 1024), (14, 16, 32)):  # vision transformers
        yield 3, width, (224, 224), patch, patch, 0, 1
    yield 3, 96, (224, 224), 4, 4, 0, 1  # ConvNeXt and Swin
    for width, side in zip((96, 192, 384, 768), (56, 28, 14, 7), strict=True):
        yield from ((width, width, (side, side), 7, 1, 3, width), (width, 2 * width, (side, side), 2, 2, 0, 1))
    for width, bands in ((384, 80), (512, 80), (768, 80), (1024, 80), (1280, 128)):  # Whisper
        yield from ((bands, width, (3000,), 3, 1, 1, 1), (width, width, (3000,), 3, 2, 1, 1))


def operator_for(shape, weight, options, format, is_channels_last):
    (dtype, settings), layout = format, TensorLayout.channels_last if is_channels_last else TensorLayout.dense
    tensors = {"input": layout(dtype, tuple(shape)), "weight": layout(dtype, tuple(weight))}
    tensors["bias"] = TensorLayout.dense(dtype, (weight[0],))
    scalars = {name: [options[name]] * (len(shape) - 2) for name in ("stride", "padding", "dilation")}
    scalars |= {"transposed": False, "output_padding": [0] * (len(shape) - 2), "groups": options["groups"]}
    return Convolution(OpCall("convolution", tensors=tensors, scalars=scalars, settings=settings))


def operators():
    for layer, batch, format in itertools.product(layers(), BATCHES, FORMATS):
        channels, filters, size, window, stride, padding, groups = layer
        shape, weight = (batch, channels, *size), (filters, channels // groups, *[window] * len(size))
        options = {"stride": stride, "padding": padding, "dilation": 1, "groups": groups}
        for is_channels_last in (False, True)[: len(size)]:
            operator = operator_for(shape, weight, options, format, is_channels_last)
            if max(x.extent for x in (operator.call.tensors["input"], operator.results["out"])) <= MOST_VALUES:
                yield operator
    for seed in range(HELD_OUT, HELD_OUT + RANDOM_CALLS):
        shape, weight, options = random_sizes(draw := Draw("convolution", seed, "cpu"))
        yield operator_for(shape, weight, options, draw.choice(FORMATS), len(shape) == 4 and draw.random() < 0.35)


def rows_for(group):
    """Return a row for each call that some kernel explains."""
    target, calls, rows = Target("h100", threads=1), [LiveCall(each, "cuda") for each in group], []
    for live, launches in zip(calls, calls[0].profiled([each.issue_marked for each in calls]), strict=True):
        operator = live.operator
        fits, kernels = operator.tester(live, target), kernels_for(launches, operator.format)
        if kernel := next((each for each in kernels if fits(each.recipe(operator.sizes, operator.format))), None):
            rows.append((*operator.problem(target).as_row(), *kernel))
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    distinct = list({each.problem(Target("h100")): each for each in operators()}.values())
    groups = [distinct[first :: len(distinct) // AT_ONCE] for first in range(len(distinct) // AT_ONCE)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = sorted(itertools.chain(*pool.imap_unordered(rows_for, groups)))
    with Path(sys.argv[1]).open("w", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([COLUMNS, *found])
    print(f"{len(found)} of {len(distinct)} calls follow a known order")
