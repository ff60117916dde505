"""Read the facts of a live GPU that no call shows: its SMs, its attention back ends and its tables."""

import base64
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.base.errors import BadValue
from samebits.capture.live import Live
from samebits.ops.base.captured import AttentionBackends, Capture
from samebits.runtime import provenance
from samebits.scalar import approximate

_INSTRUCTIONS = {"exp2": "ex2", "rcp": "rcp", "rsqrt": "rsqrt", "lg2": "lg2", "lg2_below_one": "lg2", "sin": "sin"}
_KERNEL = """template <typename T> T samebits_NAME(T x) {
  float y;
  asm("NAME.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(float(x)));
  return y;
}"""
_HEAD_SIZES = (64, 128, 192, 256)
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def described(live: Live, gpu: str) -> Capture:
    """Return a capture that has no plans or findings yet."""
    if not (live.on_gpu and torch.version.cuda):
        raise BadValue(f"expected an NVIDIA GPU, found {live.name}")
    card = torch.cuda.get_device_properties(live.device)
    files = {name: approximate.file_of(name, _table(name, live.device)) for name in approximate.TABLES}
    return Capture(
        live.name,
        gpu,
        provenance.torch_libraries(torch),
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        attention=_attention(live.device),
        tables={name: base64.b64encode(file).decode() for name, file in files.items() if file},
    )


def _table(name: str, device: Any) -> Any:
    """Return an instruction's bit patterns at the points that `scalar.approximate` stores."""
    steps = torch.arange(approximate.TABLES[name].entries, dtype=torch.int32, device=device)
    if name == "exp2":
        points = steps.float() * 2.0**-23
    elif name == "sin":
        points = ((steps.double() + 0.5) / (approximate.TURNS_PER_RADIAN * 2**25)).float()
    else:
        points = (steps + approximate.ONE - (len(steps) if name == "lg2_below_one" else 0)).view(torch.float32)
    instruction = torch.cuda.jiterator._create_jit_fn(_KERNEL.replace("NAME", _INSTRUCTIONS[name]))
    return instruction(points).view(torch.int32).cpu().numpy()


def _attention(device: Any) -> AttentionBackends:
    cuda: Any = torch.backends.cuda
    inputs: dict[int, Any] = {
        size: [torch.zeros(1, 2, 16, size, dtype=torch.float16, device=device)] * 3 for size in _HEAD_SIZES
    }

    def largest_head(takes: Any) -> int:
        return max(
            (size for size, x in inputs.items() if takes(cuda.SDPAParams(*x, None, 0.0, False, False))), default=0
        )

    with torch.cuda.device(device), sdpa_kernel(_BACKENDS):
        first = SDPBackend(torch._fused_sdp_choice(*inputs[_HEAD_SIZES[0]]))
        heads = largest_head(cuda.can_use_cudnn_attention), largest_head(cuda.can_use_flash_attention)
    return AttentionBackends(*heads, prefers_cudnn=first == SDPBackend.CUDNN_ATTENTION)
