"""The reference arithmetic as an engine."""

import numpy as np

from samebits.engines.product import Coded, Product, bias_format
from samebits.formats.format import FP32
from samebits.reference.dot import dot, operands
from samebits.reference.numbers import ZERO, Number, decode, encode, round_into, total


def run(product: Product, threads: int) -> None:
    p, unit, d = product, product.unit, product.d
    for item in np.ndindex(d.words.shape[:-2]):
        columns = [
            operands(words.tolist(), p.b_scales.words[item][:, j].tolist() if p.b_scales else (), unit.b, unit)
            for j, words in enumerate(p.b.words[item].T)
        ]
        for i, words in enumerate(p.a.words[item]):
            row = operands(words.tolist(), p.a_scales.words[item][i].tolist() if p.a_scales else (), unit.a, unit)
            for j, column in enumerate(columns):
                at = (*item, i, j)
                x = dot(row, column, _number(p.c, at) if p.c else ZERO, unit)
                if p.bias:
                    x = round_into(total([x, _number(p.bias, at)]), bias_format(unit), "nearest_even")
                    x = decode(unit.edges.nan, FP32) if x.kind == "nan" else x
                d.words[at] = encode(round_into(x, d.format, "nearest_even"), d.format, p.saturates)


def _number(x: Coded, at: tuple[int, ...]) -> Number:
    return decode(int(x.words[at]), x.format)
