"""What a program may say, and how it is told when it may not."""

import functools
import math

import numpy as np
import pytest

import samebits as sb
from samebits import tile
from samebits.base.errors import BadType, BadValue
from samebits.tile.language import ir
from samebits.tile.language.elementwise import FUNCTIONS
from samebits.tile.language.program import Misuse
from samebits.tile.launches import interpreter
from tests.helpers import assert_same_bits, normal, seeded
from tests.kernels import training_calls
from tests.tile import programs

A = normal(seeded("a"), (40, 64), "fp16")
K = tile.block(0, 64)


def run(body):
    @tile.kernel
    def program(a, out):
        rows, columns = tile.grid(rows=40, columns=64)
        result = body(a, out, rows, columns)
        tile.store(out[rows, columns], tile.zeros(rows, columns) if result is None else result)

    program(A, out := np.zeros((40, 64), np.float32), gpu="h100")
    return out


MISUSES = {
    "cannot branch": lambda a, out, r, c: 1 if tile.load(a[r, c]) > 0 else 2,
    "compares with a tile": lambda a, out, r, c: a.shape[0] == 40,
    "loop with tile.range": lambda a, out, r, c: range(a.shape[0]),
    "use the tile module's maths": lambda a, out, r, c: math.exp(tile.zeros(r, c)),
    "NumPy cannot": lambda a, out, r, c: np.asarray(tile.zeros(r, c)),
    "has 2 dimensions": lambda a, out, r, c: a[r],
    "in place of a slice": lambda a, out, r, c: a[r, :],
    "last two axes": lambda a, out, r, c: a[r, 0],
    "from the end": lambda a, out, r, c: a[-1, c],
    "fits 31 bits": lambda a, out, r, c: a[0.5, c],
    "multiple of 16": lambda a, out, r, c: tile.block(0, 24),
    "divides by zero": lambda a, out, r, c: a.shape[0] // 0,
    "by a multiple of 64": lambda a, out, r, c: r // 100,
    "one grid": lambda a, out, r, c: tile.grid(rows=1),
    "rows first": lambda a, out, r, c: tile.load(a[c, r]),
    "do not broadcast": lambda a, out, r, c: tile.zeros(r, c) + tile.zeros(r, K),
    "tile.load brings it": lambda a, out, r, c: tile.zeros(r, c) + a[r, c],
    "brings it into registers": lambda a, out, r, c: tile.stage(a[r, K]) * 2,
    "schedule chooses how many columns": lambda a, out, r, c: tile.zeros(r, c).sum(),
    "along each row": lambda a, out, r, c: tile.zeros(r, K).amax(0),
    "cannot take int32 and fp32": lambda a, out, r, c: tile.arange(r) * 0.5,
    "must be a mask": lambda a, out, r, c: tile.where(tile.zeros(r, c), 1, 2),
    "not e4m3": lambda a, out, r, c: tile.zeros(r, c).to("e4m3"),
    "unknown format": lambda a, out, r, c: tile.zeros(r, c).to("fp17"),
    "as products": lambda a, out, r, c: tile.zeros(r, c) ** 2,
    "has no attribute 'tanh'": lambda a, out, r, c: tile.zeros(r, c).tanh(),
    "one of them a block": lambda a, out, r, c: tile.stage(a[r, c]),
    "from tile.stage": lambda a, out, r, c: tile.mma(a[r, K], a[K, c]),
    "not rows x 64 by columns x 64": lambda a, out, r, c: tile.mma(tile.stage(a[r, K]), tile.stage(a[c, K])),
    "multiply fp32 by fp16": lambda a, out, r, c: tile.mma(tile.zeros(r, K), tile.stage(a[K, c])),
    "c must be": lambda a, out, r, c: tile.mma(tile.stage(a[r, K]), tile.stage(a[K, c]), tile.zeros(r)),
    "round it with": lambda a, out, r, c: tile.store(out[r, c], tile.load(a[r, c])),
    "must include the columns": lambda a, out, r, c: tile.store(out[r, K], tile.zeros(r, K)),
    "loop's counter, unmodified": lambda a, out, r, c: [tile.store(out[r, c], tile.zeros(r)) for _ in tile.range(2)],
    "either reads an array or writes it": lambda a, out, r, c: tile.store(out[r, c], tile.load(out[r, c])),
    "cannot nest": lambda a, out, r, c: [j for i in tile.range(2) for j in tile.range(i)],
    "no value outside": lambda a, out, r, c: tile.load(a[[*tile.range(2)][1], c]),
    "does not carry": lambda a, out, r, c: [tile.zeros(r, c) for _ in tile.range(2)][1] + 1,
    "each step must do the same": lambda a, out, r, c: [tile.full(r, value=n) for n, _ in enumerate(tile.range(5))],
    "no attribute 'exp'": lambda a, out, r, c: tile.exp(tile.zeros(r, c)),
    "unexpected keyword argument 'axis'": lambda a, out, r, c: tile.zeros(r, K).sum(axis=1),
    "count from the end": lambda a, out, r, c: a[np.int64(-1), c],
    "could be 17,179,869,184": lambda a, out, r, c: tile.load(a[r, tile.block(a.shape[1] * 2**24, 16)]).sum(),
    "2,000 operations": lambda a, out, r, c: [tile.zeros(r) for _ in range(10**9)],
    "64 terms": lambda a, out, r, c: functools.reduce(lambda x, _: x + x, range(100), a.shape[0]),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_names_its_line(words):
    with pytest.raises(Misuse, match=words) as caught:
        run(body := MISUSES[words])
    lines = {line for *_, line in body.__code__.co_lines()}
    assert any(str(caught.value).startswith(f"{__file__}:{line}: ") for line in lines)


def left_early(a, out, rows, columns):
    for _ in tile.range(3):
        break


def delayed(a, out, rows, columns):
    x, y = tile.zeros(rows, columns), tile.zeros(rows, columns)
    for _ in tile.range(3):
        x, y = y, x + 1
    return x


def from_a_number(a, out, rows, columns):
    total = 0.0
    for _ in tile.range(3):
        total = total + tile.load(a[rows, columns])
    return total


def counted(a, out, rows, columns):
    total, place = tile.zeros(rows, columns), 0
    for step in tile.range(3):
        total, place = total + tile.load(a[place, columns]), place + step
    return total


def stored_twice(a, out, rows, columns):
    tile.store(out[rows, columns], tile.zeros(rows))


def fibonacci(a, out, rows, columns):
    pair = [tile.load(a[rows, columns]) * 1] * 2
    for _ in tile.range(6):
        pair = [pair[1], pair[0] + pair[1]]
    return pair[1]


def tallied(a, out, rows, columns):
    total, count = tile.zeros(rows, columns), 0
    for _ in tile.range(6):
        total, count = total + 1, count + 1
    return total / count


def two_starts(a, out, rows, columns):
    total, last = tile.zeros(rows, columns), tile.full(rows, columns, value=7)
    for _ in tile.range(0):
        last = total = total + 1
    return last


@pytest.mark.parametrize(
    "body", [left_early, delayed, from_a_number, counted, stored_twice, fibonacci, tallied, two_starts]
)
def test_what_a_trace_would_get_wrong_is_refused(body):
    with pytest.raises(Misuse, match=r"left early|each step must|could write where|loop's counter|cannot follow"):
        run(body)


@pytest.mark.parametrize("steps", [-1, 0, 1, 2, 5])
def test_a_loop_means_what_it_does_in_python(steps):
    def body(load, loop):
        first = x = y = load(0) * 1
        for step in loop(steps):
            x, y = y * 0.5 + load(step), x - y
            x += first
        return x * 3 + y + first

    got = run(lambda a, out, rows, columns: body(lambda n: tile.load(a[n, columns]), tile.range))
    assert_same_bits(got, np.broadcast_to(body(lambda n: A[n].astype(np.float32), range), got.shape))


def test_a_size_joins_floats():
    got = run(lambda a, out, r, c: tile.load(a[r, c]) / a.shape[1] + 1 / a.shape[0] - a.shape[0] * 0.5)
    assert_same_bits(got, A.astype(np.float32) / 64 + np.float32(1) / 40 - 20)


def test_a_dtype_equals_its_names_and_a_layout_is_the_callers(torch):
    seen = []

    @tile.kernel
    def program(a, out):
        rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
        total = tile.mma(tile.stage(a[rows, K]), tile.stage(a[columns, K]).T)
        seen.append(
            (a.layout, a.dtype == "e4m3", total.dtype == torch.float32, out.dtype != np.float16, a.dtype == "x")
        )
        tile.store(out[rows, columns], total)

    program(np.asfortranarray(sb.cast(A, "e4m3")), np.empty((40, 40), np.float32), gpu="h100")
    assert seen == [("column_major", True, True, True, False)]


def test_an_output_larger_than_the_grid_is_refused():
    with pytest.raises(Misuse, match="has 48 rows and the grid 40"):
        programs.softmax(A, np.zeros((48, 64), np.float16), np.zeros(40, np.float32), gpu="h100")


def test_autograd_learns_that_an_output_was_written(torch):
    x, out = torch.from_numpy(A), torch.zeros(40, 40, dtype=torch.float16)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    programs.gemm(x, x.T, out, gpu="h100")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_integers_follow_python():
    got = run(lambda a, out, r, c: (tile.arange(c) * 0 + (5 - a.shape[0]) // 8 * 100 + -a.shape[1] % 7).to("fp32"))
    assert (got == -35 // 8 * 100 + -64 % 7).all()


@pytest.mark.parametrize("name", programs.calls())
def test_the_interpreters_own_tiles_change_nothing(name, monkeypatch):
    call = programs.calls()[name]
    before = call.interpreted()
    monkeypatch.setattr(interpreter, "_ROWS", 7)
    monkeypatch.setattr(interpreter, "_COLUMNS", 17)
    for got, expected in zip(call.interpreted(), before, strict=True):
        assert_same_bits(got, expected)


def test_the_sample_programs_use_every_operation():
    """They run in the interpreter and on every target, so an operation that one of those lacks is then found."""
    calls = [*programs.calls().values(), training_calls.calls()["add norm"]]
    ops = [op for kernel, arguments, _ in calls for op in kernel._program(kernel._bind(arguments, {}))[0].ops]
    records = {x for x in vars(ir).values() if isinstance(x, type) and issubclass(x, ir.TileOp)}
    assert set(map(type, ops)) == {x for x in records if not x.__subclasses__()}
    assert {op.function for op in ops if isinstance(op, ir.ElementwiseOp)} == set(FUNCTIONS)


SLOPE = 2.0


def test_a_kernel_is_traced_again_only_when_what_it_sees_changes(monkeypatch):
    class Count:
        traces = 0

    @tile.kernel
    def scale(a, out, function, offset=0.0):
        Count.traces += 1
        rows, columns = tile.grid(rows=a.shape[0], columns=a.shape[1])
        tile.store(out[rows, columns], function(tile.load(a[rows, columns]) * SLOPE) * offset)

    def call(factor, offset, size=8):
        scale(
            np.ones((size, 8), np.float32),
            out := np.empty((size, 8), np.float32),
            lambda t: t * factor,
            offset,
            gpu="h100",
        )
        return repr(out[0, 0].item()), Count.traces

    assert [call(3, 1.0), call(3, 1.0, 24), call(5, 1.0), call(3, 0.0), call(3, -0.0)] == [
        ("6.0", 1),
        ("6.0", 1),
        ("10.0", 2),
        ("0.0", 3),
        ("-0.0", 4),
    ]
    monkeypatch.setitem(globals(), "SLOPE", 7.0)
    assert call(3, 1.0) == ("21.0", 5)


def test_bad_calls():
    gemm, out = programs.gemm, np.zeros((40, 40), np.float16)
    frozen, square = np.broadcast_to(out, out.shape), A[:, :40]
    for call, error, words in [
        (lambda: gemm(A, A.T, out), BadValue, "gpu='h100'"),
        (lambda: gemm(A, A.T, gpu="h100"), BadType, "missing a required argument"),
        (lambda: gemm(A, A.T, frozen, gpu="h100"), BadValue, "must be writeable"),
        (lambda: gemm(A, A.T, out.astype(">f2"), gpu="h100"), BadValue, "byte order"),
        (lambda: gemm(square, square, A[:, 24:], gpu="h100"), BadValue, "must not overlap a"),
        (lambda: gemm(A, A.T, np.lib.stride_tricks.as_strided(out, strides=(2, 2)), gpu="h100"), BadValue, "itself"),
        (lambda: gemm(A.astype(float), A.T, out, gpu="h100"), BadType, "a is float64"),
        (lambda: gemm(A[(None,) * 4], A.T, out, gpu="h100"), BadValue, "5 dimensions"),
        (lambda: gemm(A, A.T, out, activation={1}, gpu="h100"), BadType, "can be hashed"),
        (lambda: gemm(A, A.T, out, gpu="h100", schedule=(128, 128)), BadType, "tile.Schedule"),
        (lambda: gemm(A, A.T, out, gpu="h1000"), BadValue, "unknown GPU"),
        (lambda: tile.zeros(K), Misuse, "only inside"),
        (lambda: tile.kernel(lambda *arrays: None), Misuse, "plain names"),
        (lambda: tile.kernel(lambda a: None)(A, gpu="h100"), Misuse, "must call tile.grid and tile.store"),
        (lambda: tile.kernel(lambda a: a)(A, gpu="h100"), Misuse, "returns nothing"),
        (lambda: tile.kernel(3), BadType, "takes a function"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not out.any()


def test_torch_compile_leaves_a_kernel_to_run_as_it_is(torch):
    def layer(x):
        programs.gemm(x * 2, x.T, out := x.new_empty(40, 40), gpu="h100")
        return out + 1

    x = torch.from_numpy(A)
    sb.testing.assert_bits_equal(torch.compile(layer, backend="eager")(x), layer(x))
