"""The reference arithmetic as an engine."""

import numpy as np

from samebits.engines.product import Coded, Product
from samebits.formats.format import FP32
from samebits.reference.dot import dot
from samebits.reference.numbers import ZERO, Number, decode, encode, round_into, total


def run(product: Product, threads: int) -> None:
    a, b, d = product.a, product.b, product.d
    for item in np.ndindex(d.words.shape[:-2]):
        columns = [[decode(word, b.format) for word in column] for column in b.words[item].T.tolist()]
        for i, words in enumerate(a.words[item]):
            row = [decode(word, a.format) for word in words.tolist()]
            for j, column in enumerate(columns):
                at = (*item, i, j)
                x = dot(row, column, _number(product.c, at) if product.c else ZERO, product.unit)
                if product.bias:
                    x = round_into(total([x, _number(product.bias, at)]), FP32, "nearest_even")
                d.words[at] = encode(round_into(x, d.format, "nearest_even"), d.format, product.saturates)


def _number(x: Coded, at: tuple[int, ...]) -> Number:
    return decode(int(x.words[at]), x.format)
