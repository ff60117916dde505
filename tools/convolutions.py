"""Record which kernels cuDNN takes for many convolutions, as the two files in src/samebits/ops/convolution/data/.

    python -m tools.convolutions forward h100.csv
    python -m tools.convolutions gradients h100-gradients.json

Each needs the GPU and 16 cores for a minute or two. The calls are the layers of well-known networks, and random ones.
"""

import csv
import itertools
import json
import multiprocessing
import sys
from pathlib import Path

import torch

from samebits.base.schema import to_data
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import OpCall
from samebits.ops.base.live import LiveCall
from samebits.ops.base.operator import Target
from samebits.ops.convolution import Convolution, ConvolutionGradient
from samebits.ops.convolution.kernels import kernels_for
from samebits.ops.convolution.library import COLUMNS, GradientTable
from tests.hardware.convolutions import HELD_OUT, random_sizes
from tests.hardware.operators import Draw

FORMATS = [("float32", {}), ("float32", {"cudnn.conv.fp32_precision": "ieee"}), ("float16", {}), ("bfloat16", {})]
BATCHES, AT_ONCE = (1, 2, 4, 8, 16, 32), 40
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


def operators(random_calls):
    for layer, batch, format in itertools.product(layers(), BATCHES, FORMATS):
        channels, filters, size, window, stride, padding, groups = layer
        shape, weight = (batch, channels, *size), (filters, channels // groups, *[window] * len(size))
        options = {"stride": stride, "padding": padding, "dilation": 1, "groups": groups}
        for is_channels_last in (False, True)[: len(size)]:
            operator = operator_for(shape, weight, options, format, is_channels_last)
            if max(x.extent for x in (operator.call.tensors["input"], operator.results["out"])) <= MOST_VALUES:
                yield operator
    for seed in range(HELD_OUT, HELD_OUT + random_calls):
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


def gradient_of(forward, name, is_deterministic):
    call = forward.call
    tensors = {"grad_output": forward.results["out"], "input": call.tensor("input"), "weight": call.tensor("weight")}
    scalars = call.scalars | {"bias_sizes": [0], "output_mask": [name == "of_input", name == "of_weight", False]}
    settings = call.settings | {"cudnn.deterministic": is_deterministic}
    return ConvolutionGradient(OpCall("convolution_backward", tensors=tensors, scalars=scalars, settings=settings))


def gradients_for(group):
    """Return for each call its row, and its recipes as JSON text. A launch that was just tried is not tried again."""
    target, entries, found = Target("h100", threads=1), GradientTable.ENTRIES, []
    calls = [LiveCall(gradient_of(each, *entry), "cuda") for each in group for entry in entries]
    earlier, recipe = None, None
    for live, launches in zip(calls, calls[0].profiled([each.issue_marked for each in calls]), strict=True):
        if (tried := (live.operator.forward.problem(target), live.operator.parts, launches)) != earlier:
            earlier, recipe = tried, live.operator.identified(*live.operator.parts, live, launches, target)
        found.append(recipe and json.dumps(to_data(recipe)))
    rows = (each.problem(target).as_row() for each in group)
    return [(row, found[len(entries) * place :][: len(entries)]) for place, row in enumerate(rows)]


def write_forward(found, stream):
    csv.writer(stream, lineterminator="\n").writerows([COLUMNS, *found])
    print(f"{len(found)} calls follow a known order")


def write_gradients(found, stream):
    numbers, calls = {"of_input": {}, "of_weight": {}}, []
    for row, texts in found:
        own = zip((numbers[name] for name, _ in GradientTable.ENTRIES), texts, strict=True)
        calls.append(row + [known.setdefault(text, len(known)) if text else -1 for known, text in own])
    recipes = {name: list(map(json.loads, known)) for name, known in numbers.items()}
    print(json.dumps({"recipes": recipes, "calls": calls}, separators=(",", ":")).replace("],[", "],\n["), file=stream)
    for place, (name, is_deterministic) in enumerate(GradientTable.ENTRIES):
        print(f"{name}, {is_deterministic=}: {sum(bool(texts[place]) for _, texts in found)} follow a known order")


if __name__ == "__main__":
    identify, write, random_calls = {
        "forward": (rows_for, write_forward, 5000),
        "gradients": (gradients_for, write_gradients, 2000),
    }[sys.argv[1]]
    torch.set_num_threads(1)
    distinct = list({each.problem(Target("h100")): each for each in operators(random_calls)}.values())
    groups = [distinct[first :: len(distinct) // AT_ONCE] for first in range(len(distinct) // AT_ONCE)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = sorted(itertools.chain(*pool.imap_unordered(identify, groups)))
    print(f"of {len(distinct)} calls:")
    with Path(sys.argv[2]).open("w", newline="") as stream:
        write(found, stream)
