"""The random calls of `operators` and `training`, with operands that their own draws seldom or never give.

On an H100, `python -m tests.hardware.unusual FOLDER` records the calls of h100-unusual.json again.
"""

import json
import math
import random
import sys
from pathlib import Path

import torch

from tests.hardware import operators, training
from tests.hardware.operators import Draw

RECORDED = Path(__file__).parent / "data" / "h100-unusual.json"


class Strided(Draw):
    """Images that are deep, large or not dense, and views with axes of length 1, broadcasts and overlaps."""

    def image(self):
        if self.random() < 0.6:
            x = self.normal([self.size(1, 4), self.size(1, 300), self.size(6, 16), self.size(6, 16)])
        else:
            x = self.normal([self.size(1, 2), self.size(1, 6), self.size(6, 200), self.size(6, 200)])
        if self.random() < 0.6:
            x = x.contiguous(memory_format=torch.channels_last)
        lot = self.random()
        if lot < 0.1 and x.shape[1] > 1:
            return x[:, 1:]
        return x.mT if lot < 0.15 else x[:1].expand(x.shape) if lot < 0.2 else x

    def view(self, most=1 << 17, **how):
        x = super().view(most >> 3, **how)
        for _ in range(self.randint(1, 2)):
            lot, axis, may_grow = self.random(), self.randrange(x.ndim), x.ndim < 5
            if lot < 0.3:
                x = x.narrow(axis, x.shape[axis] - 1, 1)
            elif lot < 0.45 and may_grow:
                x = x.unsqueeze(axis)
            elif lot < 0.6 and may_grow:
                x = x.unsqueeze(axis).expand(*x.shape[:axis], self.randint(2, 5), *x.shape[axis:])
            elif lot < 0.7 and may_grow and x.shape[axis] > 4:
                x = x.unfold(axis, 3, self.randint(1, 3))
            else:
                x = x.permute(self.sample(range(x.ndim), x.ndim))
        return x


class Thin(Draw):
    """Images with axes of length 1, whose memory format is then ambiguous."""

    def image(self):
        batch = self.choice([1, self.size(1, 40)])
        channels = self.choice([1, *(self.size(1, 100) for _ in range(3))])
        x = self.normal([batch, channels, *(self.choice([1, self.size(1, 20)]) for _ in range(2))])
        if self.random() < 0.7:
            return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        return x


class Extreme(Draw):
    """Zeros of either sign, an infinity, or values that are large, small or subnormal."""

    def normal(self, *args, **kwargs):
        x = super().normal(*args, **kwargs)
        if not (x.is_floating_point() and x.numel()):
            return x
        own = random.Random(self.random())
        lot = own.random()
        if lot < 0.3:
            zero = own.choice([0.0, -0.0])
            x.view(-1)[own.randrange(3) :: own.randint(1, 3)] = zero
        elif lot < 0.45:
            infinity = own.choice([math.inf, -math.inf])
            x.view(-1)[own.randrange(x.numel())] = infinity
        elif lot < 0.55:
            x = (x.float() * 2.0 ** own.choice([-14, -64, -126, 6])).to(x.dtype)
        return x


class Underflowing(Draw):
    """No fp16, and operands so small that their sums are subnormal, or so large that a softmax's weights are."""

    def normal(self, shape, dtype=None, *args, **kwargs):
        x = super().normal(shape, dtype or (torch.bfloat16 if self.dtype == torch.float16 else None), *args, **kwargs)
        exponent = self.choice([0, 0, 0, -126, -126, -122, 5]) if x.is_floating_point() else 0
        return (x.float() * 2.0**exponent).to(x.dtype) if exponent else x


class Aligned(Draw):
    """Sizes at powers of two and next to them, where kernels change."""

    def size(self, least, most):
        size, lot = super().size(least, most), self.random()
        if lot < 0.08:
            return least
        power = 1 << max(size, 1).bit_length() - 1 + (lot < 0.5)
        return min(max(power + self.choice([-1, 0, 0, 1]), least), most)


DRAWS = {"plain": Draw} | {each.__name__.lower(): each for each in (Strided, Thin, Extreme, Underflowing, Aligned)}
SUITES = {"forward": operators, "backward": training}


def real_digest(group, seed):
    """A group names a draw, a suite and a family, as in "thin forward resampling"."""
    draw, suite, family = group.split()
    return SUITES[suite].real_digest(family, int(seed), draw=DRAWS[draw])


if __name__ == "__main__":
    groups = json.loads(RECORDED.read_text())["hashes"]
    hashes = {group: {seed: real_digest(group, seed) for seed in seeds} for group, seeds in groups.items()}
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "hashes": hashes}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about) + "\n")
