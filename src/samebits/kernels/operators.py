"""The kernels as PyTorch operators, `torch.ops.samebits`, which autograd, `torch.compile` and recordings can see."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from samebits.base.once import once
from samebits.kernels import calls
from samebits.kernels.gradients import calls as backward_calls
from samebits.kernels.gradients.formulas import FORMULAS, no_derivative

_FORWARD = {
    "gemm": "(Tensor a, Tensor b, Tensor? bias, str? activation, str? out_dtype, bool fused, str? gpu) -> Tensor",
    "attention": "(Tensor q, Tensor k, Tensor v, bool causal, str? gpu) -> Tensor",
    "attention_forward": "(Tensor q, Tensor k, Tensor v, bool causal, str? gpu) -> (Tensor, Tensor)",
    "rotary": "(Tensor x, Tensor cos, Tensor sin, bool is_backward, str? gpu) -> Tensor",
    "dropout_add_layer_norm": "(Tensor x, Tensor residual, Tensor weight, Tensor? bias, Tensor? seed, float p, "
    "float eps, str? gpu) -> (Tensor, Tensor)",
}
SCHEMAS = _FORWARD | {
    "attention_backward": "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor log_sums, Tensor d_out, bool causal, "
    "str? gpu) -> (Tensor, Tensor, Tensor)",
    "activation_backward": "(Tensor? sums, Tensor d_out, str? activation, str dtype, str? gpu) -> Tensor",
    "column_sums": "(Tensor terms, str dtype, str? gpu) -> Tensor",
    "dropout_add_layer_norm_backward": "(Tensor sums, Tensor weight, Tensor? seed, Tensor d_out, Tensor d_sums, "
    "float p, float eps, str? gpu) -> (Tensor, Tensor, Tensor, Tensor)",
}


def argument_names(operator: str) -> list[str]:
    return re.findall(r" (\w+)[,)]", SCHEMAS[operator].partition("->")[0])


def implementation(operator: str) -> Callable[..., Any]:
    """Return the function that checks an operator's arguments and launches its kernels."""
    return getattr(calls if operator in _FORWARD else backward_calls, operator)  # type: ignore[no-any-return]


@once
def register() -> Any:
    """Register the operators. The cache keeps the library alive, which keeps them registered."""
    torch = sys.modules["torch"]
    library = torch.library.Library("samebits", "DEF")
    for name, schema in SCHEMAS.items():
        library.define(name + schema)
        library.impl(name, run := implementation(name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"samebits::{name}", functools.partial(run, dry=True), lib=library)
        backward, keep = FORMULAS.get(name, (no_derivative, None))
        torch.library.register_autograd(f"samebits::{name}", backward, setup_context=keep, lib=library)
    return library
