"""Convolutions and whole vision models under `reproduce`, against what an H100 gave."""

import json
import os
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import samebits as sb

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

from samebits.ops.base.operator import Target  # noqa: E402
from samebits.ops.convolution import cancelling, computing, input_gradient, weight_gradient  # noqa: E402
from samebits.ops.convolution.backward import ConvolutionGradient, GradientRecipe  # noqa: E402
from samebits.ops.convolution.geometry import Geometry  # noqa: E402
from samebits.ops.convolution.input_gradient import InputRecipe  # noqa: E402
from samebits.ops.convolution.weight_gradient import WeightRecipe  # noqa: E402
from tests.hardware import convolutions  # noqa: E402
from tests.hardware.operators import digest  # noqa: E402
from tests.hardware.training import deterministic  # noqa: E402
from tests.helpers import seeded  # noqa: E402
from tests.torch.models import randn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
RECORDED = json.loads(convolutions.RECORDED.read_text())


@pytest.mark.filterwarnings("ignore::samebits.torch.NotEmulatedWarning")
@pytest.mark.parametrize(("gpu", "least"), [(convolutions.CAPTURED, 200), ("h100", 163)], ids=["captured", "predicted"])
def test_random_convolutions_are_right_or_in_doubt(gpu, least):
    found, gpu = Counter(), gpu if gpu == "h100" else sb.torch.Capture.load(gpu)
    for seed, expected in enumerate(RECORDED["hashes"]):
        call, text = convolutions.random_call(seed)
        with sb.torch.reproduce(gpu) as run:
            is_right = digest(call()) == expected
        assert is_right or not run.is_certain, text
        found[is_right] += 1
    assert found[True] >= least


@pytest.mark.filterwarnings("ignore::samebits.torch.NotEmulatedWarning")
@pytest.mark.parametrize(("gpu", "least"), [(convolutions.CAPTURED, 187), ("h100", 103)], ids=["captured", "predicted"])
def test_their_gradients_are_right_or_in_doubt(gpu, least):
    found, gpu = Counter(), gpu if gpu == "h100" else sb.torch.Capture.load(gpu)
    for seed, expected in enumerate(RECORDED["gradients"]):
        call, text = convolutions.random_call(seed)
        with sb.torch.reproduce(gpu) as run, deterministic():
            is_right = digest(call(with_gradients=True)) == expected
        assert is_right or not run.is_certain, text
        found[is_right] += 1
    assert found[True] >= least


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_trial_tells_a_depthwise_kernels_two_directions_apart(dtype, stride):
    sizes, target = Geometry(1, 32, 32, 32, (1, 40), (1, 7), (1, stride), (0, 3), (1, 1)), Target("h100")
    upstream, weight = (sb.cast(x, dtype) for x in cancelling.for_input_gradient(sizes, seeded("trial"))[:2])
    out, usual = np.empty(sizes.input_shape, weight.dtype), input_gradient.DEPTHWISE
    input_gradient.compute(upstream, weight, out, sizes, turned := replace(usual, is_reversed=True), target)
    fits = input_gradient.tester(upstream, weight, out, sizes, target)
    assert (fits(usual), fits(turned)) == (False, True)


def test_a_gradient_that_races_is_named_with_its_remedy():
    x, weight = torch.ones(8, 3, 224, 224), torch.ones(64, 3, 7, 7, requires_grad=True)
    for is_deterministic in (False, True):
        with (
            sb.torch.reproduce("h100") as run,
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=is_deterministic),
        ):
            F.conv2d(x, weight, stride=2, padding=3).sum().backward()
        assert ("convolution_backward adds" in str(run), run.is_certain) == (not is_deterministic, is_deterministic)


@pytest.mark.parametrize("name", ["pretrained ResNet-18 in float32", "ResNet-50", "ViT-B/16", "Whisper base"])
def test_whole_models_with_their_capture(name):
    pytest.importorskip("transformers")
    if not (name == "ResNet-50" or os.environ.get("SAMEBITS_WHOLE")):
        pytest.skip("SAMEBITS_WHOLE is not set")
    from tests.hardware import vision

    forward = vision.build(name)
    with sb.torch.reproduce(vision.CAPTURED, strict=True) as run:
        assert forward() == json.loads(vision.RECORDED.read_text())["hashes"][name]
    assert run.is_certain


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_gives_pytorchs_values_and_strides_in_small_parts(seed, monkeypatch):
    """Small whole numbers sum exactly in any order."""
    monkeypatch.setattr(computing, "MOST_TERMS", 300)
    rng = seeded("geometry", seed)
    groups, depth, filters, batch = rng.integers(1, [4, 40 if seed % 3 else 2, 4, 4]).tolist()
    window, stride, dilation = (rng.integers(1, 4, 2).tolist() for _ in range(3))
    x = torch.from_numpy(rng.integers(-2, 3, (batch, groups * depth, *rng.integers(7, 12, 2)))).float()
    weight = torch.from_numpy(rng.integers(-2, 3, (groups * filters, depth, *window))).float()
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
    arguments = x, weight, weight.sum((1, 2, 3)), stride, rng.integers(0, 9, 2).tolist(), dilation, groups
    with sb.torch.reproduce("h100", strict=True):
        found = F.conv2d(*arguments)
    assert torch.equal(found, F.conv2d(*arguments))
    assert found.is_contiguous(
        memory_format=torch.channels_last if seed % 2 and x.shape[1] > 1 else torch.contiguous_format
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_geometry_gives_pytorchs_gradients_by_each_kind_of_recipe(seed, monkeypatch):
    """Small whole numbers sum exactly in any order."""
    rng, chain = seeded("gradients", seed), sb.Plan(instruction="fma")
    of_input = [{"channels": 8, "plan": sb.Plan()}, {"channels": 1, "plan": chain, "is_reversed": True}]
    of_input += [{"channels": 1, "plan": chain}, {"channels": 1, "plan": chain, "scattered": 16}]
    of_weight = [WeightRecipe(plan=sb.Plan()), WeightRecipe(plan=chain, images="apart"), weight_gradient.DEPTHWISE]
    recipe = GradientRecipe(of_input=InputRecipe(**of_input[seed % 4]), of_weight=of_weight[seed % 3])
    monkeypatch.setattr(ConvolutionGradient, "choose", lambda *_: recipe)
    monkeypatch.setattr(weight_gradient, "MOST_TERMS", 3000)
    groups, depth, filters, batch = rng.integers(1, [4, 6 if seed % 5 else 2, 20, 11]).tolist()
    axes = 2 if seed % 7 else 1
    window, stride, dilation = (rng.integers(1, 5, axes).tolist() for _ in range(3))
    shapes = (batch, groups * depth, *rng.integers(13, 17, axes)), (groups * filters, depth, *window), groups * filters
    leaves = [torch.from_numpy(rng.integers(-2, 3, shape)).float().requires_grad_() for shape in shapes]
    x = leaves[0].contiguous(memory_format=torch.channels_last) if seed % 2 and axes == 2 else leaves[0]
    out = (F.conv1d, F.conv2d)[axes - 1](x, *leaves[1:], stride, rng.integers(0, 7, axes).tolist(), dilation, groups)
    upstream = torch.from_numpy(rng.integers(-2, 3, out.shape)).float()
    with sb.torch.reproduce("h100", strict=True) as run:
        found = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
    assert run.operators == {"convolution_backward": 1}
    assert all(map(torch.equal, found, torch.autograd.grad(out, leaves, upstream)))


def test_memory_does_not_hold_every_window():
    x, weight = randn(8, 64, 112, 112, dtype=torch.bfloat16), randn(8, 64, 5, 5, dtype=torch.bfloat16)
    tracemalloc.start()
    with sb.torch.reproduce("h100", strict=True):
        F.conv2d(x, weight, padding=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * x.nbytes / 5


def test_tf32_is_the_default_and_can_be_switched_off():
    x, weight = torch.full((8, 64, 56, 56), 2077.0), torch.eye(64)[:, :, None, None]
    with sb.torch.reproduce("h100"):
        rounded = F.conv2d(x, weight)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = F.conv2d(x, weight)
    assert rounded.unique().tolist() in ([2076], [2078])
    assert exact.unique().tolist() == [2077]


def test_what_is_not_modelled_is_named():
    x, weight = torch.ones(1, 4, 8, 8), torch.ones(4, 4, 3, 3)
    with pytest.warns(sb.torch.NotEmulatedWarning, match="it is transposed"), sb.torch.reproduce("h100"):
        F.conv_transpose2d(x, weight)
    with sb.torch.reproduce("h100") as run, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        F.conv2d(x, weight)
    assert ("by timing them" in str(run), run.is_certain) == (True, False)
    with pytest.raises(RuntimeError, match="channels"), sb.torch.reproduce("h100"):
        F.conv2d(x[:, :3], weight)


def test_a_trial_finds_the_kernel_that_a_device_follows(monkeypatch):
    """The device is the emulator, made to take channels 16 at a time, which the table would not."""
    from samebits import ops
    from samebits.ops.base.live import LiveCall
    from samebits.ops.convolution import Convolution
    from samebits.ops.convolution.kernels import Kernel
    from samebits.torch.calls import Arguments

    given = randn(2, 96, 9, 9, dtype=torch.bfloat16), randn(8, 96, 3, 3, dtype=torch.bfloat16), None
    arguments = Arguments.of(torch.ops.aten.convolution.default, (*given, [1], [1], [1], False, [0], 1), {})
    operator = ops.bind(arguments.call({}, as_on_gpu=True))
    recipe = Kernel("nearest_even", 16).recipe(operator.sizes, operator.format)
    assert operator.choose(Target("h100")) != recipe
    monkeypatch.setattr(Convolution, "choose", lambda *_: recipe)
    with sb.torch.reproduce("h100"):
        assert operator.identify(LiveCall(operator, "cpu"), [], Target("h100")) == recipe
