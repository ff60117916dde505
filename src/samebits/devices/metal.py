"""An Apple GPU's `simdgroup_matrix` and `matmul2d`, through MLX. Never compiled by Apple's tools or run on hardware."""

import re

import numpy as np

from samebits.devices.forms import Form
from samebits.devices.machine import Machine
from samebits.errors import Refused, Unavailable, optional
from samebits.formats.arrays import Array

_TYPES = {"fp16": "half", "bf16": "bfloat", "fp32": "float"}

# Arrays travel as words, so that MLX converts nothing. `x`, `y` and `z` are this lane's shares of A, B and D.
_BODY = """\
const uint lane = threadgroup_position_in_grid.x * 32 + thread_index_in_simdgroup;
{declare}
for (int e = 0; e < {in_a}; ++e) x{elements}[e] = as_type<{ta}>(a[lane * {in_a} + e]);
for (int e = 0; e < {in_b}; ++e) y{elements}[e] = as_type<{tb}>(b[lane * {in_b} + e]);
for (int e = 0; e < {in_d}; ++e) z{elements}[e] = as_type<{td}>(c[lane * {in_d} + e]);
{issue}
for (int e = 0; e < {in_d}; ++e) d[lane * {in_d} + e] = as_type<{word}>({td}(z{elements}[e]));
"""
_INSTRUCTIONS = {
    "simdgroup_matrix": {
        "header": "#include <metal_simdgroup_matrix>\n",
        "declare": "simdgroup_matrix<{ta}, 8, 8> x;\nsimdgroup_matrix<{tb}, 8, 8> y;\nsimdgroup_matrix<{td}, 8, 8> z;",
        "elements": ".thread_elements()",
        "issue": "simdgroup_multiply_accumulate(z, x, y, z);",
    },
    "matmul2d": {
        "header": "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>\n",
        "declare": """\
using namespace mpp::tensor_ops;
constexpr auto shape = matmul2d_descriptor({m}, {n}, {k}, false, false, true,
                                           matmul2d_descriptor::mode::multiply_accumulate);
matmul2d<shape, execution_simdgroup> product;
auto x = product.template get_left_input_cooperative_tensor<{ta}, {tb}, {td}>();
auto y = product.template get_right_input_cooperative_tensor<{ta}, {tb}, {td}>();
auto z = product.template get_destination_cooperative_tensor<
    metal::remove_addrspace_t<decltype(x)>, metal::remove_addrspace_t<decltype(y)>, {td}>();""",
        "elements": "",
        "issue": "product.run(x, y, z);",
    },
}


def source(form: Form) -> tuple[str, str]:
    """A kernel's header and body."""
    names: dict[str, object] = {"m": form.m, "n": form.n, "k": form.k}
    for operand, format in zip("abd", form.formats, strict=True):
        names |= {f"t{operand}": _TYPES[format.name], f"in_{operand}": form.slots(operand)[1]}
    parts = {part: text.format(**names) for part, text in _INSTRUCTIONS[form.instruction].items()}
    word = "ushort" if form.formats.accumulator.word.itemsize == 2 else "uint"
    return parts["header"], _BODY.format(**names, **parts, word=word)


class Metal(Machine):
    back_end = "metal"
    caveat = "the Metal back end was never compiled by Apple's tools or run on hardware by its authors"

    def __init__(self, index: int = 0) -> None:
        self._mx = mx = optional("mlx.core", "metal")
        if index or not mx.metal.is_available():
            raise Unavailable("MLX found no Metal GPU" + f" with index {index}" * bool(index))
        about = (getattr(mx, "device_info", None) or mx.metal.device_info)()
        self.name, self.architecture = str(about["device_name"]), str(about["architecture"])
        self.versions = {"MLX": mx.__version__}

    def issue(self, form: Form, a: Array, b: Array, c: Array) -> Array:
        mx, (header, body) = self._mx, source(form)
        inputs = [mx.array(x.reshape(-1)) for x in (a, b, c)]
        kernel = mx.fast.metal_kernel(re.sub(r"\W+", "_", form.name), ["a", "b", "c"], ["d"], body, header)
        try:
            (d,) = kernel(
                inputs=inputs,
                output_shapes=[(c.size,)],
                output_dtypes=[inputs[2].dtype],
                grid=(32 * len(c), 1, 1),
                threadgroup=(32, 1, 1),
            )
            mx.eval(d)  # which is when it is compiled
        except RuntimeError as error:
            raise Refused(str(error)) from None
        return np.array(d).reshape(c.shape)
